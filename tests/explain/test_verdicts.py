"""Each verdict that the ledger can give alone, provoked through the real shim."""

import os
import signal

import pytest
from explain.answers import HOSTILE_NAME, HOSTILE_SHOWN, explain, python
from harness import OOM, GiB, MiB, eventually


def refuse(member, size):
    assert member("code(cu.plain, size)", size=size) == OOM


def test_the_quota_was_full(simulate):
    node = simulate()
    first = node.member(4 * GiB, name="server")
    second = node.join(first)
    first("cu.plain(3 * GiB); None")
    second("cu.plain(1000 * MiB); None")
    refuse(second, 64 * MiB)
    first.kill()
    second.kill()

    answer = explain(node)
    assert 'Quota "server" (ended) on GPU 0' in answer
    assert "The quota was full." in answer
    assert "Free 24 MiB of the quota's 4 GiB Short by 40 MiB" in answer
    assert f"Held by 3 GiB pid {first.pid} (python" in answer
    assert f"1000 MiB pid {second.pid} (python" in answer
    assert "raise the quota to at least 4.25GiB" in answer


def test_one_request_was_larger_than_all_that_was_free(simulate):
    node = simulate()
    member = node.member(8 * GiB)
    member("cu.plain(2 * GiB); None")
    refuse(member, 7 * GiB)
    answer = explain(node)
    assert "One request was larger than all that was free." in answer
    assert "shrink that request by at least 1 GiB" in answer
    assert "raise the quota to at least 9GiB" in answer
    assert "Nothing here shows its cache" in answer

    refuse(member, 15 * GiB)
    answer = explain(node)
    assert "not fragmentation: the request is larger than all of the quota" in answer
    assert "move to a larger card, with a quota of at least 17GiB" in answer


def test_unmanaged_processes_took_the_card(simulate):
    node = simulate()
    member, outsider = node.member(8 * GiB), node.process()
    outsider("cu.use(); cu.plain(13 * GiB); None")
    refuse(member, 4 * GiB)
    answer = explain(node)
    assert "Unmanaged processes took the card." in answer
    assert "Short by 1 GiB Held by 13 GiB unmanaged processes" in answer
    assert f"There now 13 GiB pid {outsider.pid}, in no quota" in answer

    outsider.kill()
    answer = explain(node)
    assert "13 GiB unmanaged processes" in answer
    assert "There now" not in answer


def test_a_neighbour_within_its_limit_is_not_blamed(simulate):
    node = simulate()
    member = node.member(8 * GiB)
    node.member(8 * GiB, name="neighbour")("cu.plain(8 * GiB); None")
    node.simulator.add_stranger(0, 5 * GiB, pid=1)
    refuse(member, 4 * GiB)
    assert "Unmanaged processes took the card." in explain(node)


def test_a_desktop_is_not_blamed_for_a_program_that_filled_the_card(simulate):
    node = simulate()
    node.simulator.add_stranger(0, 200 * MiB, pid=1)
    member = node.member(None)
    member("cu.plain(16 * GiB - 210 * MiB); None")
    refuse(member, 20 * MiB)
    assert "The card was full." in explain(node)


def test_a_card_too_full_for_a_context(simulate):
    node = simulate(context_cost=300 * MiB)
    node.simulator.add_stranger(0, 16 * GiB - 100 * MiB, pid=1)
    assert node.member(context=False)("code(cu.use)") == OOM
    answer = explain(node)
    assert "Unmanaged processes took the card." in answer
    assert "The request was for a CUDA context" in answer


def test_a_card_smaller_than_a_context(simulate):
    node = simulate("1x200MiB", context_cost=300 * MiB)
    assert node.member(None, context=False)("code(cu.use)") == OOM
    assert "The card had no room for a CUDA context." in explain(node)


def test_a_quota_that_only_observes_took_the_card(simulate):
    node = simulate()
    member = node.member(8 * GiB)
    node.member(None, name="watched")("cu.plain(13 * GiB); None")
    refuse(member, 4 * GiB)
    answer = explain(node)
    assert "Other quotas were using the card." in answer
    assert '13 GiB quota "watched"' in answer


@pytest.fixture
def leave_orphan():
    """Has a member start a subprocess that holds 3 GiB, then kills the member."""
    pids = []

    def leave(member):
        holder = python(
            """
            import signal
            from rayquota.doctor.driver import Driver
            cu = Driver(); cu.use(); cu.plain(3 << 30); signal.pause()
            """
        )
        pids.append(member("import subprocess; subprocess.Popen(holder).pid", holder=holder))
        eventually(lambda: member.used() >= 3 * GiB)
        member.kill()
        return pids[-1]

    yield leave
    for pid in pids:
        os.kill(pid, signal.SIGKILL)


def test_an_orphan_holds_the_quota(simulate, leave_orphan):
    node = simulate()
    first = node.member(4 * GiB)
    successor = node.join(first)
    orphan = leave_orphan(first)
    refuse(successor, 2 * GiB)
    answer = explain(node)
    assert "An orphan held the memory." in answer
    assert f"3 GiB pid {orphan} (python" in answer
    assert answer.endswith(f"kill {orphan}")


def test_an_orphan_keeps_another_quotas_promise(simulate, leave_orphan):
    node = simulate()
    orphan = leave_orphan(node.member(12 * GiB, name="old"))
    assert node.member(12 * GiB, name="new", context=False)("code(cu.use)") == OOM
    answer = explain(node, "new")
    assert "An orphan held the memory." in answer
    assert f'12 GiB to "old", kept by orphan pid {orphan}' in answer
    assert answer.endswith(f"kill {orphan}")


def test_the_card_was_promised_to_others(simulate):
    node = simulate()
    other = node.member(12 * GiB, name=HOSTILE_NAME)
    assert node.member(8 * GiB, name="late", context=False)("code(cu.use)") == OOM
    answer = explain(node)
    assert "The card was already promised to other quotas." in answer
    assert f'12 GiB to "{HOSTILE_SHOWN}"' in answer
    assert "ask for at most 4GiB" in answer

    other.kill()
    assert "have ended since" in explain(node)


@pytest.mark.parametrize("ranked", [True, False])
def test_a_rank_put_memory_on_another_ranks_card(simulate, ranked):
    node = simulate(context_cost=300 * MiB)
    launcher = node.member(8 * GiB, context=False)
    zero, one = (node.join(launcher, context=False, RANK=r if ranked else "") for r in "01")
    one("cu.use(1); cu.use(0); cu.plain(3 * GiB); None")
    zero("cu.use(0); cu.plain(2 * GiB); None")
    refuse(zero, 3 * GiB)
    zero.kill()
    one.kill()
    answer = explain(node)
    assert "A rank put memory on another rank's card." in answer
    assert f"Out of place on this card: {'rank 1, ' if ranked else ''}pid {one.pid} " in answer
    assert "with 300 MiB on other cards" in answer


@pytest.mark.parametrize(
    ("gpus", "visible", "blamed"),
    [("2x16GiB", "0,1", True), ("2x16GiB", "1", False), ("1x16GiB", "0", False)],
)
def test_ranks_on_one_card_are_blamed_only_if_they_left_another_empty(
    simulate, gpus, visible, blamed
):
    node = simulate(gpus)
    node.environ["CUDA_VISIBLE_DEVICES"] = visible
    launcher = node.member(8 * GiB, context=False)
    zero, one = (node.join(launcher, RANK=rank) for rank in "01")
    zero("cu.plain(5 * GiB); None")
    one("cu.plain(1 * GiB); None")
    refuse(one, 4 * GiB)
    assert ("another rank's card" in explain(node)) == blamed


def test_one_model_on_two_cards_is_not_a_stray_rank(simulate):
    node = simulate(context_cost=300 * MiB)
    model = node.member(8 * GiB)
    node.join(model)
    model("cu.use(1); cu.plain(5 * GiB); cu.use(0); cu.plain(5 * GiB); None")
    refuse(model, 4 * GiB)
    assert "One request was larger than all that was free." in explain(node)


def test_a_card_outside_the_quota(simulate):
    node = simulate()
    refused = node.process(preload=True)(
        """
        from rayquota.quota import Quota
        Quota("rank", "actor", {mine: 4 * GiB}).bind()
        code(cu.use, 1)
        """,
        mine=node.uuids[0],
    )
    assert refused == OOM
    answer = explain(node)
    assert "It tried to use a card that isn't its own." in answer
    assert f"went to {node.uuids[1]}" in answer


def test_without_evidence_it_says_so(simulate):
    node = simulate()
    assert "nothing to explain" in explain(node)
    member = node.member(4 * GiB)
    member("release = cu.plain(3 * GiB)")
    answer = explain(node)
    assert "Nothing was refused. Peak 3 GiB of 4 GiB on GPU 0" in answer
    assert "--log FILE" in answer

    refuse(member, 2 * GiB)
    member("release(); cu.plain(2 * GiB); None")
    assert "No request failed." in explain(node)


def test_choosing_among_quotas(simulate):
    node = simulate()
    hostile, other = node.member(2 * GiB, name=HOSTILE_NAME), node.member(2 * GiB, name="Other")
    refuse(hostile, 3 * GiB)
    refuse(other, 5 * GiB)
    identity = hostile.record()["id"][:8]

    latest = explain(node)
    assert latest.startswith('Quota "Other"')
    assert f"{identity} {HOSTILE_SHOWN}" in latest
    for name in (HOSTILE_NAME, HOSTILE_SHOWN, identity, "[RED]"):
        assert explain(node, name).startswith(f'Quota "{HOSTILE_SHOWN}"')

    narrow = {**node.environ, "PYTHONIOENCODING": "latin-1"}
    assert explain(node, identity, env=narrow).startswith(f'Quota "{HOSTILE_SHOWN[:-2]}??"')

    node.member(2 * GiB, name="Other")
    assert "A later quota of this name has had no failure." in explain(node, "Other")
    missing = node.cli("explain", "absent")
    assert missing.returncode == 1
    assert "is named 'absent'" in missing.stderr
    assert HOSTILE_SHOWN in missing.stderr
