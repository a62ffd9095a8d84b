"""Stream-ordered pools and graphs are charged for what they reserve from the card."""

import pytest
from harness import OOM, GiB, MiB

PRELUDE = """
    def new_pool(location=(1, 0), kind=1):
        return cu.get("cuMemPoolCreate", struct(kind, 0, *location))
    def keep_everything(pool):
        cu.cuMemPoolSetAttribute(pool, 4, byref(c_uint64(2**64 - 1)))
    def take(size, pool=None, stream=None):
        if pool:
            return cu.get("cuMemAllocFromPoolAsync", size, pool, stream)
        return cu.get("cuMemAllocAsync", size, stream)
    def capture(body, mode=0):
        cu.cuStreamBeginCapture_v2(stream, mode)
        result, graph = body(), c_uint64()
        cu.cuStreamEndCapture(stream, byref(graph))
        return graph, result
    def instantiate(body, flags=0):
        return cu.get("cuGraphInstantiateWithFlags", capture(body)[0], flags)
    def scratch(size):
        cu.cuMemFreeAsync(take(size, stream=stream), stream)
    default = cu.get("cuDeviceGetDefaultMemPool", 0)
    stream = cu.get("cuStreamCreate", 1)
"""


@pytest.fixture
def node(simulate):
    return simulate()


@pytest.fixture
def member(node):
    member = node.member()
    member(PRELUDE)
    yield member
    assert [member.used(i) for i in (0, 1)] == [node.simulator.used(i) for i in (0, 1)]
    assert node.simulator.peak(0) <= 4 * GiB


def test_a_created_pool_is_limited_and_an_unknown_free_reaches_the_driver(member):
    member("pool = new_pool(); take(3 * GiB, pool)")
    assert member("code(take, 3 * GiB, pool)") == OOM
    assert member("code(cu.cuMemFreeAsync, 0x1234000, None)") == 1


@pytest.mark.parametrize("keep", [False, True])
def test_cycling_never_drifts(member, keep):
    member(
        """
        if keep:
            keep_everything(default)
        for _ in range(1000):
            scratch(GiB)
            cu.cuStreamSynchronize(stream)
        """,
        keep=keep,
    )
    assert (member.used(), member.card()["refusals"]) == (keep * GiB, 0)


def test_a_full_quota_may_reuse_its_pools_cache(member):
    member("keep_everything(default); scratch(4 * GiB); cu.cuStreamSynchronize(stream)")
    assert member("[code(take, GiB) for _ in range(5)]") == [0, 0, 0, 0, OOM]


def test_a_pools_cache_is_trimmed_before_anything_is_refused(member):
    member("keep_everything(default); scratch(3 * GiB); cu.cuStreamSynchronize(stream)")
    assert member("code(cu.plain, 5 * GiB)") == OOM
    assert member.used() == 3 * GiB
    member("cu.plain(2 * GiB)")
    assert member.used() == 2 * GiB


@pytest.mark.parametrize(
    "synchronise",
    [
        "cu.cuStreamSynchronize(stream)",
        "cu.cuStreamSynchronize_ptsz(stream)",
        "cu.cuCtxSynchronize()",
        "cu.cuCtxSynchronize_v2(None)",
        "e = cu.get('cuEventCreate', 0); cu.cuEventRecord(e, stream); cu.cuEventSynchronize(e)",
    ],
)
def test_what_a_pool_gives_back_is_there_for_other_members(node, member, synchronise):
    other = node.join(member)
    member("scratch(3 * GiB)")
    assert other("code(cu.plain, 3 * GiB)") == OOM
    member(synchronise)
    assert other("code(cu.plain, 3 * GiB)") == 0


def test_the_pool_or_else_the_stream_decides_which_card_pays(member):
    member("take(GiB, new_pool((1, 1))); take(GiB, cu.get('cuDeviceGetDefaultMemPool', 1))")
    assert (member.used(0), member.used(1)) == (0, 2 * GiB)
    member("cu.use(1); take(GiB, stream=stream)")
    assert (member.used(0), member.used(1)) == (1 * GiB, 2 * GiB)
    member("take(GiB, cu.get('cuMemGetDefaultMemPool', struct(1, 0), 1))")
    assert (member.used(0), member.used(1)) == (2 * GiB, 2 * GiB)


def test_a_host_pool_costs_no_card(member):
    member("cu.plain(4 * GiB); take(64 * MiB, new_pool((3, 0)))")
    assert member.card()["refusals"] == 0


def test_a_destroyed_pool_is_charged_until_its_last_allocation_goes(member):
    member("pool = new_pool(); address = take(GiB, pool); cu.cuMemPoolDestroy(pool)")
    assert member.used() == 1 * GiB
    member("cu.cuMemFreeAsync(address, None); cu.cuStreamSynchronize(None)")
    assert member.used() == 0


def test_a_pool_that_grows_in_small_steps_can_fill_the_quota(simulate):
    member = simulate(pool_step=2 * MiB).member(50 * MiB)
    member(PRELUDE)
    assert member("[code(take, 10 * MiB) for _ in range(6)]") == [0] * 5 + [OOM]


FRAGMENT = """
    keep_everything(default)
    for address in [take(16 * MiB) for _ in range(256)][::2]:
        cu.cuMemFreeAsync(address, None)
    cu.cuCtxSynchronize()
"""


def test_a_fragmented_pools_gaps_serve_small_requests_but_not_large_ones(member):
    member(FRAGMENT)
    assert member("code(take, GiB), code(take, 16 * MiB)") == (OOM, 0)


def test_a_pool_that_grows_against_expectation_hands_out_nothing_and_shrinks_again(node):
    member = node.member()
    member(PRELUDE)
    member(FRAGMENT)
    assert member("code(take, 20 * MiB), code(take, 20 * MiB)") == (OOM, OOM)
    assert member.used() == node.simulator.used(0) <= node.simulator.peak(0) <= 4 * GiB + 32 * MiB
    member("cu.cuCtxSynchronize()")
    assert member.used() == node.simulator.used(0) == 4 * GiB
    assert member("code(take, 16 * MiB)") == 0


def test_a_gap_that_is_of_no_use_refuses_nothing_that_another_pools_cache_would_fit(simulate):
    member = simulate().member(5 * GiB)
    member(PRELUDE)
    member("cu.cuMemFreeAsync(take(GiB, other := new_pool()), None); keep_everything(other)")
    member(FRAGMENT)
    assert member("code(take, 20 * MiB)") == 0
    assert (member.used(), member.card()["refusals"]) == (4 * GiB + 32 * MiB, 0)


def test_a_gap_in_a_page_is_tried_only_once_the_caches_are_trimmed(member):
    member("keep_everything(default); scratch(GiB); cu.cuStreamSynchronize(stream)")
    member("held = [cu.plain(512 * KiB) for _ in range(4)]; cu.plain(3 * GiB - 2 * MiB)")
    member("held[0](); held[2]()")
    assert member("code(cu.plain, MiB)") == 0


def test_a_pools_cache_is_trimmed_before_a_context_is_refused(simulate):
    member = simulate(context_cost=512 * MiB).member()
    member(PRELUDE)
    member("keep_everything(default); scratch(3 * GiB + 256 * MiB); cu.cuCtxSynchronize()")
    assert member("[code(cu.get, 'cuCtxCreate_v2', 0, 0) for _ in range(2)]") == [0, 0]
    assert member.used() == 3 * 512 * MiB


@pytest.mark.parametrize("call", ["cuGraphLaunch", "cuGraphLaunch_ptsz", "cuGraphUpload"])
def test_a_graph_too_large_is_refused_at_launch_and_leaves_no_charge(member, call):
    member("graph = instantiate(lambda: [take(GiB, stream=stream) for _ in range(5)])")
    assert member("code(getattr(cu, call), graph, stream)", call=call) == OOM
    assert member.used() == 0


def test_instantiating_with_an_upload_is_admitted_too(member):
    upload = """
        graph = capture(lambda: scratch(size))[0]
        parameters = (c_uint64 * 4)(2, stream)
        code(cu.get, "cuGraphInstantiateWithParams", graph, parameters), parameters[0]
    """
    assert member(upload, size=5 * GiB) == (OOM, 2)
    assert member(upload, size=3 * GiB) == (0, 2)
    assert member.used() == 3 * GiB


def test_allocations_that_take_turns_in_a_graph_count_once(member):
    member("cu.cuGraphLaunch(instantiate(lambda: [scratch(3 * GiB) for _ in range(4)]), stream)")
    assert member.used() == 3 * GiB


def test_graphs_share_memory_and_relaunch_in_a_full_quota(member):
    member("""
        graphs = [instantiate(lambda: scratch(4 * GiB)) for _ in range(2)]
        for graph in graphs * 3:
            cu.cuGraphLaunch(graph, stream)
    """)
    assert member.used() == 4 * GiB
    member("cu.cuStreamSynchronize(stream); cu.plain(GiB)")
    assert member.used() == 1 * GiB


def test_a_graph_that_frees_on_relaunch_can_fill_the_quota(member):
    member("graph = instantiate(lambda: take(4 * GiB, stream=stream), flags=1)")
    assert member("[code(cu.cuGraphLaunch, graph, stream) for _ in range(3)]") == [0, 0, 0]


def test_allocating_and_being_refused_during_a_capture_leave_it_valid(member):
    member("keep_everything(default); scratch(GiB); cu.cuStreamSynchronize(stream)")
    body = "lambda: (scratch(GiB), code(cu.plain, 4 * GiB), code(cu.plain, GiB), cu.memory())"
    assert member(f"capture({body}, mode=2)[1]") == (None, 0, OOM, (0, 4 * GiB))
