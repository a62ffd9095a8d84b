"""The Simulator class and its options."""

import ctypes
import os
import subprocess
import threading
import time
import uuid

import pynvml
import pytest
from cuda.bindings import driver as cu
from driver.calls import SIZE, GiB, MiB, free_memory, ok, start, supports
from driver.child import Child, run

from rayquota.errors import RayquotaError
from rayquota.simulator import Simulator


@pytest.mark.parametrize(
    ("text", "capacities"),
    [
        ("2x48GiB", [48 * GiB] * 2),
        ("24GiB, 48 gib,2 X 80Gi", [24 * GiB, 48 * GiB, 80 * GiB, 80 * GiB]),
        ("1x47622258688B", [47622258688]),
    ],
)
def test_cards_are_read_as_people_write_them(cards, text, capacities):
    assert cards(text).capacities == capacities


@pytest.mark.parametrize(
    "text",
    ["", "2x", "two", "48GiB,", "0x48GiB", "33x1GiB", "999999999x1GiB", "2x48G", "1x2000GiB"],
)
def test_bad_cards_are_refused(text):
    with pytest.raises(RayquotaError):
        Simulator(text)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("cuda_order", [0, 0]),
        ("nvml_pids", "x"),
        ("driver_version", 1),
        ("page_size", 3 * MiB),
        ("alloc_delay", -1),
    ],
)
def test_a_bad_option_is_named(cards, option, value):
    with pytest.raises(RayquotaError, match=option):
        cards(**{option: value})


def test_an_environment_replaces_an_outer_simulation_and_keeps_the_rest(cards):
    outer, inner = cards(), cards()
    base = {"LD_PRELOAD": "libm.so.6", "LD_LIBRARY_PATH": "/my libs", "CUDA_VISIBLE_DEVICES": "7"}
    environment = inner.environment(outer.environment(base))
    assert environment == inner.environment(base)
    assert environment["LD_PRELOAD"].endswith(":libm.so.6")
    assert environment["LD_LIBRARY_PATH"].endswith(":/my libs")
    assert "CUDA_VISIBLE_DEVICES" not in environment
    assert not set(outer.uuids) & set(inner.uuids)


def test_other_programs_are_undisturbed_and_closing_leaves_nothing(cards):
    sim = cards()
    done = subprocess.run(["sh", "-c", "echo hi"], env=sim.environment(), capture_output=True)
    assert (done.stdout, done.stderr, sim.initialized_pids()) == (b"hi\n", b"", [])
    sim.close()
    assert not sim.directory.exists()
    with pytest.raises(RayquotaError, match="closed"):
        sim.used(0)


def sizes_in_cuda_order():
    ok(cu.cuInit(0))
    return [ok(cu.cuDeviceTotalMem(device)) // GiB for device in range(ok(cu.cuDeviceGetCount()))]


def test_cuda_numbers_cards_in_its_own_order(cards):
    sim = cards("1GiB,2GiB,3GiB", cuda_order=[2, 0, 1])

    def seen(**variables):
        return run(sim.environment() | variables, sizes_in_cuda_order)

    assert seen() == [3, 1, 2]
    assert seen(CUDA_VISIBLE_DEVICES="2,0") == [2, 3]
    assert seen(CUDA_VISIBLE_DEVICES="2,0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [3, 1]
    assert seen(CUDA_VISIBLE_DEVICES=f"{sim.uuids[1]},{sim.uuids[0][:12]}") == [2, 1]


def nvml_card(index=0):
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByIndex(index)


def describe_cards():
    from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager as Ray

    return [
        (
            pynvml.nvmlDeviceGetUUID(card),
            pynvml.nvmlDeviceGetMemoryInfo(card).total,
            Ray._gpu_name_to_accelerator_type(pynvml.nvmlDeviceGetName(card)),
        )
        for card in map(nvml_card, range(Ray.get_current_node_num_accelerators()))
    ]


def test_nvml_adds_the_reserve_and_ray_tells_sizes_apart(cards):
    sim = cards("24GiB,48GiB", reserve=GiB)
    assert run(sim.environment(), describe_cards) == [
        (sim.uuids[0], 25 * GiB, "SIM24G"),
        (sim.uuids[1], 49 * GiB, "SIM48G"),
    ]
    assert (sim.initialized_pids(), sim.contexts_created()) == ([], 0)


def hold_and_list(size):
    """This process's PID, and what the first and the newest NVML calls list."""
    start()
    ok(cu.cuMemAlloc(size))
    count, entries = ctypes.c_uint(8), (ctypes.c_uint64 * 16)()
    first = ctypes.CDLL("libnvidia-ml.so.1").nvmlDeviceGetComputeRunningProcesses
    assert first(nvml_card(), ctypes.byref(count), entries) == 0
    newest = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_card())
    yield (
        os.getpid(),
        {entries[2 * i] & 0xFFFFFFFF: entries[2 * i + 1] for i in range(count.value)},
        {process.pid: process.usedGpuMemory for process in newest},
    )


@pytest.mark.parametrize(
    ("view", "own_pid_shown"),
    [("local", [True, True]), ("host", [False, False]), ("mixed", [True, False])],
)
def test_nvml_shows_local_or_host_pids(cards, view, own_pid_shown):
    sim = cards(nvml_pids=view, context_cost=5)
    sim.add_stranger(0, GiB, pid=1)
    with Child(sim.environment(), hold_and_list, SIZE) as child:
        pid, *lists = child.step()
        assert sim.processes(0) == {1: GiB, pid: SIZE + 5}
    assert [pid in listed for listed in lists] == own_pid_shown
    assert all(sorted(listed.values()) == [SIZE + 5, GiB] and 1 in listed for listed in lists)
    sim.remove_strangers()
    assert (sim.used(0), sim.initialized_pids(), sim.contexts_created()) == (0, [pid], 1)


def test_pids_are_translated_into_a_real_namespace(cards):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("PID namespaces are not allowed here")
    sim = cards()
    with (
        Child(sim.environment(), hold_and_list, GiB) as outside,
        Child(sim.environment(), hold_and_list, SIZE, prefix=unshare) as inside,
    ):
        outside.step()
        assert inside.step() == (1, {1: SIZE}, {1: SIZE})
        held = sim.processes(0)
        assert held.pop(outside.pid) == GiB
        [(pid, size)] = held.items()
        assert pid > 1 and size == SIZE


def time_overlapping_calls():
    def work():
        start()
        ok(cu.cuMemAlloc(MiB))

    threads = [threading.Thread(target=work) for _ in range(200)]
    began = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return time.monotonic() - began


def test_delays_overlap(cards):
    sim = cards(alloc_delay=0.25, context_delay=0.25)
    assert 0.5 <= run(sim.environment(), time_overlapping_calls) < 200 * 0.25
    assert (sim.peak(0), sim.contexts_created()) == (200 * MiB, 1)


def newer_calls():
    library = ctypes.CDLL("libcuda.so.1")
    names = "cuMemAllocAsync", "cuCtxCreate_v3", "cuCtxCreate_v4", "cuStreamGetDevice_ptsz"
    return (
        ok(cu.cuDriverGetVersion()),
        [hasattr(library, name) for name in names],
        bool(ok(cu.cuGetProcAddress(b"cuStreamGetDevice", 12020, 0))[0]),
        ctypes.CDLL("libcudart.so.13").cudaSetDevice(0),
    )


def test_the_older_driver_lacks_newer_calls(cards):
    old = cards(driver_version=12020).environment()
    insufficient_driver = 35
    assert run(old, newer_calls) == (12020, [True, True, False, False], False, insufficient_driver)
    assert run(cards().environment(), newer_calls) == (13000, [True] * 4, False, 0)


def check_mig():
    start()
    piece = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(nvml_card(), 0)
    assert (
        pynvml.nvmlDeviceGetUUID(piece) == f"MIG-{uuid.UUID(bytes=ok(cu.cuDeviceGetUuid(0)).bytes)}"
    )
    assert pynvml.nvmlDeviceGetMemoryInfo(piece).free == free_memory()
    with pytest.raises(pynvml.NVMLError_NoPermission):
        pynvml.nvmlDeviceGetMemoryInfo(nvml_card())


def check_integrated():
    start()
    assert supports("INTEGRATED") and free_memory() == 16 * GiB
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetMemoryInfo(nvml_card())


def test_mig_and_integrated_cards_withhold_nvml_memory(cards):
    run(cards(mig=True).environment(), check_mig)
    run(cards(integrated=True).environment(), check_integrated)
