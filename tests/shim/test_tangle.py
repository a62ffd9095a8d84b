"""Contexts, pools, graphs and shared handles that come and go among each other, at the limit."""

import pytest
from harness import MiB

LIMIT, CONTEXT, STEP = 384 * MiB, 24 * MiB, 32 * MiB


@pytest.mark.parametrize("seed", range(12))
def test_no_order_of_calls_leaves_a_wrong_charge_or_a_false_refusal(simulate, seed):
    node = simulate(context_cost=CONTEXT)
    member = node.member(LIMIT, context=False)
    member("from shim.tangle import Tangle; tangle = Tangle(seed)", seed=seed)
    held = node.simulator.used(0)
    for _ in range(1500):
        move, refused = member("tangle.step()")
        before, held = held, node.simulator.used(0)
        assert member.used() >= held, move
        if refused is None:
            assert held <= max(LIMIT, before) or move == "create_context", move
            continue
        assert member.used() == held <= max(LIMIT, before) + 2 * STEP, move
        member("tangle.empty_caches()")
        held = node.simulator.used(0)
        assert held + refused > LIMIT, move
    member("cu.cuCtxSetLimit(0, 1024)")  # after which the shim measures
    assert member.used() == held
