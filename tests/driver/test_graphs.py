"""Stream capture and graph memory, as NVIDIA documents them."""

import ctypes

import pytest
from cuda.bindings import driver as cu
from driver.calls import (
    NON_BLOCKING,
    SIZE,
    Error,
    MiB,
    add_allocation,
    begin_capture,
    error_of,
    export,
    ok,
    pool_figure,
    start,
    takes,
)
from driver.child import on_the_card

pytestmark = pytest.mark.one_card


def graph_reserved():
    attribute = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    return int(ok(cu.cuDeviceGetGraphMemAttribute(0, attribute)))


def node_types(graph):
    nodes, _ = ok(cu.cuGraphGetNodes(graph, ok(cu.cuGraphGetNodes(graph))[1]))
    names = (ok(cu.cuGraphNodeGetType(node)).name for node in nodes)
    return sorted(name.removeprefix("CU_GRAPH_NODE_TYPE_") for name in names)


def run_graph(executable):
    ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuCtxSynchronize())


@on_the_card
def test_illegal_calls_invalidate_a_capture():
    start()
    address = ok(cu.cuMemAlloc(MiB))
    for illegal in (
        cu.cuStreamSynchronize,
        cu.cuStreamQuery,
        lambda _: cu.cuCtxSynchronize(),
        lambda _: cu.cuMemAlloc(MiB),
        lambda _: cu.cuMemsetD8Async(address, 0, 1, 0),
    ):
        stream = begin_capture()
        assert error_of(illegal(stream)).startswith("STREAM_CAPTURE_")
        assert error_of(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_INVALIDATED"


@on_the_card
def test_a_relaxed_capture_allows_plain_allocation():
    start()
    stream = begin_capture("RELAXED")
    ok(cu.cuMemAlloc(MiB))
    assert node_types(ok(cu.cuStreamEndCapture(stream))) == []


@on_the_card
def test_a_forked_stream_must_rejoin():
    start()
    address, other = ok(cu.cuMemAlloc(MiB)), ok(cu.cuStreamCreate(NON_BLOCKING))

    def follow(follower, leader):
        event = ok(cu.cuEventCreate(0))
        ok(cu.cuEventRecord(event, leader))
        ok(cu.cuStreamWaitEvent(follower, event, 0))

    for rejoin, outcome in (True, "CUDA_SUCCESS"), (False, "STREAM_CAPTURE_UNJOINED"):
        stream = begin_capture()
        follow(other, stream)
        ok(cu.cuMemsetD8Async(address, 0, 1, other))
        if rejoin:
            follow(stream, other)
        assert error_of(cu.cuStreamEndCapture(stream)) == outcome


@on_the_card
def test_only_the_per_thread_twin_reaches_the_threads_own_stream():
    start()
    stream = begin_capture(stream=cu.CUstream(cu.CU_STREAM_PER_THREAD))
    arguments = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    address = ctypes.byref(ctypes.c_uint64())
    assert export("cuMemAllocAsync_ptsz", *arguments)(address, MiB, None) == 0
    assert node_types(ok(cu.cuStreamEndCapture(stream))) == ["MEM_ALLOC"]
    begin_capture(stream=stream)
    implicit = Error.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    assert export("cuMemAllocAsync", *arguments)(address, MiB, None) == implicit


@pytest.mark.parametrize("submit", ["cuGraphLaunch", "cuGraphUpload"])
@on_the_card
def test_captured_memory_is_taken_on_submission_and_kept_until_a_trim(submit):
    start()
    with takes(0):
        stream = begin_capture()
        ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(SIZE, stream)), stream))
        graph = ok(cu.cuStreamEndCapture(stream))
        executable = ok(cu.cuGraphInstantiate(graph, 0))
    assert node_types(graph) == ["MEM_ALLOC", "MEM_FREE"]
    with takes(SIZE):
        ok(getattr(cu, submit)(executable, stream))
        ok(cu.cuCtxSynchronize())
        ok(cu.cuGraphExecDestroy(executable))
        ok(cu.cuGraphDestroy(graph))
    assert graph_reserved() >= SIZE
    assert pool_figure(ok(cu.cuDeviceGetDefaultMemPool(0)), "RESERVED_MEM_CURRENT") == 0
    with takes(-SIZE):
        ok(cu.cuDeviceGraphMemTrim(0))


@on_the_card
def test_a_live_allocation_outlasts_its_graph_and_a_trim():
    start()
    graph = ok(cu.cuGraphCreate(0))
    node, address = add_allocation(graph)
    assert ok(cu.cuGraphMemAllocNodeGetParams(node)).bytesize == SIZE
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    assert error_of(cu.cuGraphInstantiate(graph, 0)) != "CUDA_SUCCESS"
    with takes(SIZE):
        run_graph(executable)
        assert error_of(cu.cuGraphLaunch(executable, 0)) != "CUDA_SUCCESS"
        ok(cu.cuGraphExecDestroy(executable))
        ok(cu.cuGraphDestroy(graph))
        ok(cu.cuDeviceGraphMemTrim(0))
    with takes(-SIZE):
        ok(cu.cuMemFree(address))
        ok(cu.cuDeviceGraphMemTrim(0))


@on_the_card
def test_auto_free_lets_a_graph_relaunch_without_growing():
    start()
    graph = ok(cu.cuGraphCreate(0))
    add_allocation(graph)
    flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH
    executable = ok(cu.cuGraphInstantiate(graph, flags))
    with takes(SIZE):
        for _ in range(3):
            run_graph(executable)


@on_the_card
def test_another_graph_can_free_an_allocation_once():
    start()
    maker, freer = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    node, address = add_allocation(maker)
    free = ok(cu.cuGraphAddMemFreeNode(freer, [], 0, address))
    assert int(ok(cu.cuGraphMemFreeNodeGetParams(free))) == address
    assert error_of(cu.cuGraphAddMemFreeNode(maker, [node], 1, address)) == "INVALID_VALUE"
    with takes(0):
        run_graph(ok(cu.cuGraphInstantiate(maker, 0)))
        run_graph(ok(cu.cuGraphInstantiate(freer, 0)))
        ok(cu.cuDeviceGraphMemTrim(0))


@on_the_card
def test_a_child_is_cloned_unless_it_has_memory_nodes():
    start()
    parent, child = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    ok(cu.cuGraphAddEmptyNode(child, [], 0))
    node = ok(cu.cuGraphAddChildGraphNode(parent, [], 0, child))
    add_allocation(child)
    assert node_types(ok(cu.cuGraphChildGraphNodeGetGraph(node))) == ["EMPTY"]
    assert error_of(cu.cuGraphAddChildGraphNode(parent, [], 0, child)) != "CUDA_SUCCESS"
