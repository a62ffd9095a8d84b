"""The exact figures that the simulator gives where NVIDIA documents none."""

import ctypes
import random

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    NON_BLOCKING,
    SIZE,
    Error,
    GiB,
    KiB,
    Location,
    MiB,
    add_allocation,
    array_shape,
    create_pool,
    error_of,
    export,
    free_memory,
    launch,
    ok,
    physical_properties,
    pool_figure,
    ptx,
    start,
)
from driver.child import run


def taken(action, *args):
    before = free_memory()
    ok(action(*args))
    return before - free_memory()


def check_pages(page):
    start()
    small = [int(ok(cu.cuMemAlloc(size))) for size in (1, 1000, page // 4, page // 2)]
    assert {address // page for address in small} == {small[0] // page}
    assert free_memory() == 16 * GiB - page
    assert taken(cu.cuMemAlloc, page // 2) == page
    assert taken(cu.cuMemAlloc, page + 1) == 2 * page
    assert [taken(cu.cuMemFree, address) for address in small] == [0, 0, 0, -page]


@pytest.mark.parametrize("page", [64 * KiB, 2 * MiB])
def test_small_allocations_share_aligned_pages(cards, page):
    run(cards(page_size=page).environment(), check_pages, page)


def check_random_allocations():
    start()
    page, live, chance = 2 * MiB, {}, random.Random(1)
    for _ in range(200):
        for _ in range(30):
            size = chance.randrange(1, 2 ** chance.randrange(1, 24))
            live[int(ok(cu.cuMemAlloc(size)))] = size
        for address in chance.sample(sorted(live), len(live) // 5):
            ok(cu.cuMemFree(address))
            del live[address]
        end = 0
        for address in sorted(live):
            assert address >= end
            end = address + live[address]
        pages = {
            p for a, size in live.items() for p in range(a // page, (a + size - 1) // page + 1)
        }
        assert free_memory() == 16 * GiB - len(pages) * page


def test_the_books_equal_the_pages_that_live_addresses_touch(cards):
    run(cards().environment(), check_random_allocations)


def check_pool(step):
    start()
    pool, stream = create_pool(), ok(cu.cuStreamCreate(NON_BLOCKING))
    assert taken(cu.cuMemAllocFromPoolAsync, 1, pool, stream) == step
    address = ok(cu.cuMemAllocFromPoolAsync(3 * step, pool, stream))
    assert pool_figure(pool, "RESERVED_MEM_CURRENT") == 4 * step
    assert taken(cu.cuMemFreeAsync, address, stream) == 0
    assert taken(cu.cuMemPoolTrimTo, pool, 0) == 0
    assert taken(cu.cuStreamSynchronize, 0) == 0
    assert taken(cu.cuStreamQuery, stream) == 0
    assert taken(cu.cuMemPoolTrimTo, pool, 0) == -3 * step


def test_pools_grow_in_steps_and_trim_only_frees_seen_complete(cards):
    run(cards(pool_step=8 * MiB).environment(), check_pool, 8 * MiB)


def take_on_the_other_card():
    start(0)
    ok(cu.cuMemAllocFromPoolAsync(GiB, create_pool(1), 0))
    ok(cu.cuMemCreate(2 * GiB, physical_properties(Location.CU_MEM_LOCATION_TYPE_DEVICE, 1), 0))
    locality_domain = physical_properties(Location(6), 257)
    ok(cu.cuMemCreate(4 * GiB, locality_domain, 0))
    ok(cu.cuMemCreate(8 * GiB, physical_properties(Location.CU_MEM_LOCATION_TYPE_HOST_NUMA, 3), 0))


def test_a_location_decides_which_card_pays(cards):
    sim = cards()
    run(sim.environment(), take_on_the_other_card)
    assert (sim.peak(0), sim.peak(1)) == (0, 7 * GiB)


def check_arrays_and_managed():
    start()
    shape, deferred = array_shape(), array_shape(cu.CUDA_ARRAY3D_DEFERRED_MAPPING)
    shape.Width = deferred.Width = 777
    twin = ok(cu.cuMipmappedArrayCreate(deferred, 3))
    needed = ok(cu.cuMipmappedArrayGetMemoryRequirements(twin, 0)).size
    assert taken(cu.cuMipmappedArrayCreate, shape, 3) == needed
    assert taken(cu.cuMemAllocManaged, GiB, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL) == GiB
    assert error_of(cu.cuMemAlloc(2**64 - 1)) == "OUT_OF_MEMORY"


def test_arrays_take_their_requirements_and_managed_memory_its_size(cards):
    run(cards().environment(), check_arrays_and_managed)


def check_graph_reuse():
    start()
    graph = ok(cu.cuGraphCreate(0))
    node, first = add_allocation(graph, 6 * GiB)
    free = ok(cu.cuGraphAddMemFreeNode(graph, [node], 1, first))
    assert add_allocation(graph, 6 * GiB)[1] != first
    assert add_allocation(graph, 5 * GiB, after=[free])[1] == first
    executable, blocker = ok(cu.cuGraphInstantiate(graph, 0)), ok(cu.cuMemAlloc(5 * GiB))
    assert error_of(cu.cuGraphLaunch(executable, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemFree(blocker))
    assert taken(cu.cuGraphLaunch, executable, 0) == 12 * GiB


def test_a_graph_reuses_addresses_freed_before_a_node(cards):
    run(cards().environment(), check_graph_reuse)


def check_moved_child():
    start()
    parent, child = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    add_allocation(child)
    node = cu.CUgraphNodeParams()
    node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH
    node.graph.graph = child
    node.graph.ownership = cu.CUgraphChildGraphNodeOwnership.CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE
    ok(cu.cuGraphAddNode(parent, [], None, 0, node))
    params = cu.CUDA_GRAPH_INSTANTIATE_PARAMS()
    params.flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD
    assert taken(cu.cuGraphInstantiateWithParams, parent, params) == SIZE


def test_instantiating_with_upload_backs_a_moved_child(cards):
    run(cards().environment(), check_moved_child)


def check_lazy_library():
    start()
    library = ok(cu.cuLibraryLoadData(ptx(local_bytes=2 * KiB), [], [], 0, [], [], 0))
    kernel = ok(cu.cuLibraryGetKernel(library, b"touch"))
    assert free_memory() == 16 * GiB
    stacks = 108 * 2048 * KiB
    assert taken(launch, int(kernel)) == 2 * MiB + stacks
    assert taken(cu.cuLibraryUnload, library) == -2 * MiB


def test_a_library_takes_code_and_stacks_at_its_first_launch(cards):
    run(cards().environment(), check_lazy_library)


def check_unmodelled_calls():
    start()
    assert (
        export("cuMemAlloc")()
        == export("cuImportExternalMemory")()
        == Error.CUDA_ERROR_NOT_SUPPORTED
    )
    assert ctypes.CDLL("libcudart.so.13").cudaMalloc3D() == Error.CUDA_ERROR_NOT_SUPPORTED


def test_an_unmodelled_call_says_so(cards):
    run(cards().environment(), check_unmodelled_calls)
