"""Stream-ordered pools, as NVIDIA documents them."""

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    SIZE,
    GiB,
    MiB,
    create_pool,
    error_of,
    keep_everything,
    ok,
    pool_figure,
    start,
    takes,
)
from driver.child import on_the_card

pytestmark = pytest.mark.one_card


def reserved(pool):
    return pool_figure(pool, "RESERVED_MEM_CURRENT")


@pytest.mark.parametrize("scope", ["stream", "event", "context"])
@on_the_card
def test_synchronising_releases_what_is_above_the_threshold(scope):
    start()
    pool, stream = ok(cu.cuDeviceGetDefaultMemPool(0)), ok(cu.cuStreamCreate(0))
    event = ok(cu.cuEventCreate(0))
    with takes(SIZE):
        address = ok(cu.cuMemAllocAsync(SIZE, stream))
    assert reserved(pool) >= pool_figure(pool, "USED_MEM_CURRENT") == SIZE
    with takes(-SIZE):
        ok(cu.cuMemFreeAsync(address, stream))
        ok(cu.cuEventRecord(event, stream))
        if scope == "stream":
            ok(cu.cuStreamSynchronize(stream))
        elif scope == "event":
            ok(cu.cuEventSynchronize(event))
        else:
            ok(cu.cuCtxSynchronize())
    assert (reserved(pool), pool_figure(pool, "USED_MEM_HIGH")) == (0, SIZE)


@on_the_card
def test_a_high_threshold_keeps_backing_for_reuse_until_a_trim():
    start()
    pool = create_pool()
    keep_everything(pool)
    with takes(SIZE):
        for _ in range(5):
            ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocFromPoolAsync(SIZE, pool, 0)), 0))
        ok(cu.cuCtxSynchronize())
    assert pool_figure(pool, "USED_MEM_CURRENT") == 0
    ok(cu.cuMemPoolTrimTo(pool, SIZE // 2))
    assert reserved(pool) >= SIZE // 2
    ok(cu.cuMemPoolTrimTo(pool, 0))
    assert reserved(pool) == 0


@on_the_card
def test_the_current_pool_serves_until_it_is_destroyed():
    start()
    pool, default = create_pool(), ok(cu.cuDeviceGetDefaultMemPool(0))
    ok(cu.cuDeviceSetMemPool(0, pool))
    address = ok(cu.cuMemAllocAsync(SIZE, 0))
    assert (pool_figure(pool, "USED_MEM_CURRENT"), reserved(default)) == (SIZE, 0)
    assert error_of(cu.cuMemPoolDestroy(default)) == "INVALID_VALUE"
    with takes(0):
        ok(cu.cuMemPoolDestroy(pool))
    assert int(ok(cu.cuDeviceGetMemPool(0))) == int(default)
    with takes(-SIZE):
        ok(cu.cuMemFreeAsync(address, 0))
        ok(cu.cuCtxSynchronize())


@on_the_card
def test_a_plain_free_accepts_a_pool_pointer():
    start()
    pool = create_pool()
    address = ok(cu.cuMemAllocFromPoolAsync(SIZE, pool, 0))
    ok(cu.cuCtxSynchronize())
    ok(cu.cuMemFree(address))
    assert pool_figure(pool, "USED_MEM_CURRENT") == 0


@on_the_card
def test_more_than_the_card_is_out_of_memory():
    start()
    assert error_of(cu.cuMemAllocAsync(ok(cu.cuDeviceTotalMem(0)) + GiB, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemAllocAsync(MiB, 0))
