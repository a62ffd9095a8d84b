"""Start-up, identity, cuGetProcAddress and NVML, as NVIDIA documents them."""

import ctypes
import uuid

import pynvml
import pytest
from cuda.bindings import driver as cu
from driver.calls import SIZE, SLACK, error_of, ok, start
from driver.child import on_the_card, run

pytestmark = pytest.mark.one_card


def visible_uuids():
    if (error := error_of(cu.cuInit(0))) != "CUDA_SUCCESS":
        return error
    devices = range(ok(cu.cuDeviceGetCount()))
    return [f"GPU-{uuid.UUID(bytes=ok(cu.cuDeviceGetUuid(device)).bytes)}" for device in devices]


def test_visible_devices_are_named_by_index_or_uuid_and_end_at_a_bad_index(node):
    def seen(names):
        return run(node.environ | {"CUDA_VISIBLE_DEVICES": names}, visible_uuids)

    [card] = seen("0")
    assert seen(card) == seen(card[:12]) == seen("0,99") == [card]
    assert seen("") == seen("99,0") == "NO_DEVICE"


@on_the_card
def test_calls_fail_before_init():
    assert error_of(cu.cuDeviceGetCount()) == "NOT_INITIALIZED"
    assert ok(cu.cuDriverGetVersion()) >= 12000


def resolve(name, version, flags=0):
    address, status = ok(cu.cuGetProcAddress(name.encode(), version, flags))
    return int(address or 0), status.name.removeprefix("CU_GET_PROC_ADDRESS_")


@on_the_card
def test_the_resolver_picks_by_version_and_flags():
    assert resolve("cuNoSuchCall", 12000) == (0, "SYMBOL_NOT_FOUND")
    assert resolve("cuMemAllocAsync", 11000) == (0, "VERSION_NOT_SUFFICIENT")
    assert resolve("cuMemAllocAsync", 11020) == resolve("cuMemAllocAsync", 12000, 1)
    assert resolve("cuMemAllocAsync", 11020) != resolve("cuMemAllocAsync", 11020, 2)
    assert resolve("cuMemAlloc", 12000) == resolve("cuMemAlloc", 12000, 2)
    assert resolve("cuCtxCreate", 3020) != resolve("cuCtxCreate", 11040)
    assert resolve("cuGetProcAddress", 11030) != resolve("cuGetProcAddress", 12000)
    too_new = ok(cu.cuDriverGetVersion()) + 1000
    assert error_of(cu.cuGetProcAddress(b"cuInit", too_new, 0)) == "INVALID_VALUE"


def nvml_card():
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(visible_uuids()[0])


@on_the_card
def test_nvml_memory_adds_up_and_follows_cuda():
    start()
    card = nvml_card()
    before = pynvml.nvmlDeviceGetMemoryInfo(card)
    assert before.total == before.used + before.free >= ok(cu.cuDeviceTotalMem(0))
    assert pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).total == before.total
    ok(cu.cuMemAlloc(SIZE))
    assert abs(pynvml.nvmlDeviceGetMemoryInfo(card).used - before.used - SIZE) <= SLACK


@on_the_card
def test_a_process_list_without_room_says_how_much_it_needs():
    start()
    count = ctypes.c_uint(0)
    processes = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetComputeRunningProcesses_v3
    result = processes(nvml_card(), ctypes.byref(count), None)
    # In a container, a real driver may list no one.
    assert result == (pynvml.NVML_ERROR_INSUFFICIENT_SIZE if count.value else pynvml.NVML_SUCCESS)
