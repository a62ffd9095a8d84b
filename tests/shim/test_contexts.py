"""Contexts: what they cost, what dies with them, and what the driver takes unasked."""

import pytest
from harness import OOM, GiB, MiB

COST = 300 * MiB
ESTIMATE = 512 * MiB
CREATE = {
    "cuCtxCreate_v2": "0, 1",
    "cuCtxCreate_v3": "None, 0, 0, 1",
    "cuCtxCreate_v4": "None, 0, 1",
}
FILL = "cu.plain(GiB); cu.managed(GiB); cu.array(256 * MiB); cu.plain(1); cu.vmm(64 * MiB)"
SURVIVES = "cu.pool(32 * MiB)"


def share(member):
    return member.record()["members"][0]["cards"][0]


@pytest.mark.one_card
def test_a_context_is_charged(node):
    member = node.member()
    assert 0 < member.used() == share(member)["overhead"] < 2 * GiB
    assert member("cu.memory()") == (4 * GiB - member.used(), 4 * GiB)


@pytest.mark.parametrize("create", CREATE)
@pytest.mark.parametrize("end", ["cuCtxDestroy_v2", "cuCtxDestroy", "cuCtxDetach"])
def test_a_created_context_takes_only_its_own_memory_with_it(simulate, create, end):
    node = simulate(context_cost=COST)
    member = node.member(context=False)
    member("cu.use(1); cu.plain(128 * MiB)")
    member(f"context = cu.get('{create}', {CREATE[create]}); {FILL}; {SURVIVES}")
    assert member.used(1) == node.simulator.used(1) > 2 * COST + 2 * GiB
    member(f"cu.{end}(context)")
    assert member.used(1) == node.simulator.used(1) == COST + (128 + 64 + 32) * MiB


def test_a_context_is_refunded_while_managed_memory_blurs_nvmls_figure(simulate):
    node = simulate(context_cost=COST)
    member = node.member()
    member("cu.managed(GiB); cu.cuCtxDestroy_v2(cu.get('cuCtxCreate_v2', 0, 0))")
    assert member.used() == node.simulator.used(0) == COST + GiB


@pytest.mark.parametrize("version", ["", "_v2"])
@pytest.mark.parametrize("end", ["Release", "Reset"])
def test_the_primary_context_ends_at_a_reset_or_its_last_release(simulate, end, version):
    node = simulate(context_cost=COST)
    member = node.member()
    member(f"{FILL}; {SURVIVES}; cu.use(); cu.cuDevicePrimaryCtxRelease{version}(0)")
    assert member.used() == node.simulator.used(0) > 2 * GiB
    member(f"cu.cuDevicePrimaryCtx{end}{version}(0)")
    assert member.used() == node.simulator.used(0) == (64 + 32) * MiB
    member("cu.use(); cu.plain(3 * GiB)")
    assert member.used() == node.simulator.used(0)


def test_a_green_context_is_charged_like_the_primary_that_it_retains(simulate):
    node = simulate(context_cost=COST)
    member = node.member(context=False)
    member("""
        from cuda.bindings import driver as d
        d.cuInit(0)
        resource = d.cuDeviceGetDevResource(0, d.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)[1]
        green = d.cuGreenCtxCreate(d.cuDevResourceGenerateDesc([resource], 1)[1], 0, 1)[1]
        d.cuCtxSetCurrent(d.cuCtxFromGreenCtx(green)[1])
        cu.plain(GiB)
        None
    """)
    assert member.used() == node.simulator.used(0) >= COST + 1 * GiB
    member("d.cuCtxSetCurrent(0); d.cuGreenCtxDestroy(green); None")
    assert member.used() == node.simulator.used(0) == 0


def test_a_quota_smaller_than_a_context_has_nothing_free_and_gets_no_more(simulate):
    member = simulate(context_cost=350 * MiB).member(300 * MiB)
    assert member("cu.memory()") == (0, 300 * MiB)
    assert member("code(cu.plain, 1), code(cu.get, 'cuCtxCreate_v2', 0, 0)") == (OOM, OOM)
    assert member.used() == 350 * MiB


def test_local_memory_is_charged_when_it_is_reserved_and_refunded_when_it_shrinks(simulate):
    node = simulate(context_cost=COST)
    member = node.member()
    member("cu.cuCtxSetLimit(0, 8192)")
    assert member.used() == node.simulator.used(0) > COST
    member("cu.cuCtxSetLimit(0, 1024)")
    assert member.used() == node.simulator.used(0)


def test_a_module_is_charged_by_the_next_reading(simulate):
    node = simulate(context_cost=COST)
    member = node.member()
    member("cu.memory(); module = cu.get('cuModuleLoadData', b'.version 8.0')")
    assert member("cu.memory()[0]") == 4 * GiB - node.simulator.used(0) < 4 * GiB - COST
    member("cu.cuModuleUnload(module)")
    assert member("code(cu.plain, 4 * GiB - cost)", cost=COST) == 0


@pytest.mark.parametrize("pids", ["local", "host", "mixed"])
def test_the_limit_holds_whichever_pids_nvml_shows(simulate, pids):
    node = simulate(context_cost=COST, nvml_pids=pids)
    member = node.member(context=False)
    if pids != "local":
        node.simulator.add_stranger(0, 5 * GiB, pid=member.pid)
    member("cu.use(); cu.plain(3 * GiB)")
    assert member("code(cu.plain, GiB)") == OOM
    expected = (COST, False) if pids == "local" else (ESTIMATE, True)
    assert (share(member)["overhead"], share(member)["estimated"]) == expected
    assert member.used() == 3 * GiB + expected[0]


def test_a_stranger_who_arrives_later_under_our_pid_is_not_charged_to_us(simulate):
    node = simulate(context_cost=COST, nvml_pids="host")
    member = node.member(RAYQUOTA_CONTEXT_ESTIMATE="300MiB")
    node.simulator.add_stranger(0, 5 * GiB, pid=member.pid)
    assert member("cu.memory()[0]") == 4 * GiB - COST
    member("cu.cuDevicePrimaryCtxReset_v2(0)")
    assert member.used() == 0
