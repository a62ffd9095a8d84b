"""What the tests run in Ray's workers. It reaches the driver through ctypes, which starts fast."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
import time
import uuid

import pynvml

import rayquota

MiB, GiB = 1 << 20, 1 << 30
OUT_OF_MEMORY = 2


def context(ordinal=0):
    """The driver, with this card's primary context current. None if there is no room for it."""
    cuda, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    result = cuda.cuDevicePrimaryCtxRetain(ctypes.byref(handle), ordinal)
    if result == OUT_OF_MEMORY:
        return None
    assert result == 0 and cuda.cuCtxSetCurrent(handle) == 0
    return cuda


def take(size, ordinal=0):
    """Allocate and keep some memory. Returns whether it fitted."""
    cuda = context(ordinal)
    if cuda is None:
        return False
    result = cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
    assert result in (0, OUT_OF_MEMORY)
    return result == 0


def total(ordinal=0):
    """The card's size, as CUDA reports it."""
    size = ctypes.c_size_t()
    assert (
        context(ordinal).cuMemGetInfo_v2(ctypes.byref(ctypes.c_size_t()), ctypes.byref(size)) == 0
    )
    return size.value


def nvml_total(card_uuid):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(card_uuid)).total


def card(ordinal=0):
    """The UUID of the card that CUDA gives this number."""
    cuda, raw = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
    assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetUuid(raw, ordinal) == 0
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"


def limits():
    """This process's limit on each card, or None outside any quota."""
    quota = rayquota.usage()
    return quota and {entry["uuid"]: entry["limit"] for entry in quota["cards"]}


def _take_and_stay(size, pipe):
    pipe.send(take(size))
    time.sleep(600)


def take_in_child(size, method):
    """Start a subprocess that keeps some memory. Returns its pid, and whether that fitted."""
    if method == "exec":
        code = f"from {__name__} import *; print(take({size}), flush=True); time.sleep(600)"
        child = subprocess.Popen(
            [sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True
        )
        return child.pid, child.stdout.readline() == b"True\n"
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context(method).Process(target=_take_and_stay, args=(size, theirs))
    child.start()
    return child.pid, ours.recv()


def setup_hook():
    os.environ["HOOK_RUNS"] = os.environ.get("HOOK_RUNS", "") + "x"


class Tenant:
    """Runs whatever it is sent."""

    def run(self, function, *args):
        return function(*args)
