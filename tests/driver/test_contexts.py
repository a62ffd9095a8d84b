"""Contexts and the memory that comes with them, as NVIDIA documents them."""

import ctypes
import threading

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    SIZE,
    SLACK,
    KiB,
    MiB,
    array_shape,
    create_physical,
    error_of,
    export,
    free_memory,
    launch,
    ok,
    ptx,
    start,
    takes,
)
from driver.child import on_the_card

pytestmark = pytest.mark.one_card


def primary_is_active():
    return bool(ok(cu.cuDevicePrimaryCtxGetState(0))[1])


def create_context():
    handle = ctypes.c_void_p()
    assert (
        export("cuCtxCreate_v2", ctypes.c_void_p, ctypes.c_uint, ctypes.c_int)(
            ctypes.byref(handle), 0, 0
        )
        == 0
    )
    return cu.CUcontext(handle.value)


@on_the_card
def test_memory_calls_need_a_context():
    ok(cu.cuInit(0))
    assert not primary_is_active()
    assert error_of(cu.cuMemAlloc(MiB)) == error_of(cu.cuMemGetInfo()) == "INVALID_CONTEXT"


@on_the_card
def test_the_last_release_resets_the_primary_context():
    start()
    ok(cu.cuDevicePrimaryCtxRetain(0))
    before = free_memory()
    ok(cu.cuMemAlloc(SIZE))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert primary_is_active()
    ok(cu.cuDevicePrimaryCtxRelease(0))
    assert not primary_is_active()
    start()
    assert abs(free_memory() - before) <= SLACK


@on_the_card
def test_a_reset_frees_memory_and_keeps_the_retain_count():
    start()
    before = free_memory()
    ok(cu.cuMemAlloc(SIZE))
    ok(cu.cuDevicePrimaryCtxReset(0))
    ok(cu.cuDevicePrimaryCtxRelease(0))
    start()
    assert abs(free_memory() - before) <= SLACK


@pytest.mark.parametrize("destroy", ["cuCtxDestroy_v2", "cuCtxDetach"])
@on_the_card
def test_destroying_a_context_frees_its_own_memory_and_pops_it(destroy):
    primary = start()
    with takes(0):
        context = create_context()
        ok(cu.cuMemAlloc(SIZE))
        ok(cu.cuArray3DCreate(array_shape()))
        assert export(destroy, ctypes.c_void_p)(int(context)) == 0
        assert int(ok(cu.cuCtxGetCurrent())) == int(primary)


@on_the_card
def test_virtual_and_pool_memory_outlive_their_context():
    start()
    with takes(2 * SIZE):
        context = create_context()
        create_physical()
        ok(cu.cuMemAllocAsync(SIZE, 0))
        ok(cu.cuCtxSynchronize())
        ok(cu.cuCtxDestroy(context))


@on_the_card
def test_each_thread_has_its_own_current_context():
    context, seen = start(), []
    thread = threading.Thread(target=lambda: seen.append(int(ok(cu.cuCtxGetCurrent()))))
    thread.start()
    thread.join()
    assert seen == [0]
    assert int(ok(cu.cuStreamGetCtx(ok(cu.cuStreamCreate(0))))) == int(context)


@on_the_card
def test_a_green_context_retains_the_primary_one():
    ok(cu.cuInit(0))
    whole = ok(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    groups, _, _ = ok(cu.cuDevSmResourceSplitByCount(1, whole, 0, 8))
    description = ok(cu.cuDevResourceGenerateDesc(groups[:1], 1))
    green = ok(
        cu.cuGreenCtxCreate(description, 0, cu.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    assert primary_is_active()
    ok(cu.cuCtxSetCurrent(ok(cu.cuCtxFromGreenCtx(green))))
    with takes(SIZE):
        ok(cu.cuMemAlloc(SIZE))
    ok(cu.cuCtxSetCurrent(0))
    ok(cu.cuGreenCtxDestroy(green))
    assert not primary_is_active()


@on_the_card
def test_a_larger_stack_takes_memory_at_once():
    start()
    before = free_memory()
    ok(cu.cuCtxSetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE, 8 * KiB))
    assert free_memory() < before


@on_the_card
def test_a_launch_enlarges_the_stack_for_good():
    start()
    module = ok(cu.cuModuleLoadData(ptx(local_bytes=8 * KiB)))
    ok(launch(ok(cu.cuModuleGetFunction(module, b"touch"))))
    ok(cu.cuCtxSynchronize())
    assert ok(cu.cuCtxGetLimit(cu.CUlimit.CU_LIMIT_STACK_SIZE)) >= 8 * KiB


@on_the_card
def test_a_module_holds_its_variables_until_it_is_unloaded():
    start()
    with takes(SIZE):
        module = ok(cu.cuModuleLoadData(ptx(global_bytes=SIZE)))
        ok(launch(ok(cu.cuModuleGetFunction(module, b"touch"))))
        ok(cu.cuCtxSynchronize())
    with takes(-SIZE):
        ok(cu.cuModuleUnload(module))
