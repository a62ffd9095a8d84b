"""Who belongs to a quota, and which quotas may be promised a card."""

import os
import signal
from contextlib import suppress

import pytest
from harness import OOM, GiB, compile_c, eventually

from rayquota import shim
from rayquota.errors import AdmissionError, LedgerError

CHILD = """
    import subprocess, time
    TAKE = '''if True:
        import os, time
        from rayquota.doctor.driver import Driver
        cu = Driver(); cu.use(); cu.plain(3 << 30); time.sleep(600)
    '''
    def forked():
        if (pid := os.fork()) == 0:
            exec(TAKE)
        return pid
    def spawned():
        return subprocess.Popen([sys.executable, "-c", TAKE], stdin=subprocess.DEVNULL).pid
"""
PROMISE = """
    from rayquota import quota
    made = quota.Quota(name, "actor", {uuid: size})
    made.promise(timeout=timeout)
"""


@pytest.mark.parametrize("start", ["forked", "spawned"])
@pytest.mark.one_card
def test_a_subprocess_shares_the_quota_and_stays_in_it_as_an_orphan(node, start):
    parent = node.member(5 * GiB, context=False)
    parent(CHILD)
    child = parent(f"{start}()")
    try:
        eventually(lambda: parent.used() >= 3 * GiB)
        assert parent("cu.use(); code(cu.plain, 2 * GiB), code(cu.plain, 64 * MiB)") == (OOM, 0)
        assert {m["pid"]: m["orphan"] for m in parent.record()["members"]} == {
            parent.pid: False,
            child: False,
        }
        parent.kill()
        assert [(m["pid"], m["orphan"]) for m in parent.record()["members"]] == [(child, True)]
        assert parent.card()["promised"]
        assert 3 * GiB <= parent.used() < 4 * GiB
    finally:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: not parent.record()["live"])
    assert (parent.used(), parent.card()["promised"]) == (0, False)


def test_a_child_forked_after_cuda_started_neither_keeps_nor_drops_its_parents_charge(simulate):
    parent = simulate().member()
    parent("release = cu.plain(GiB)")
    parent("pid = os.fork() or os._exit(code(release) and 0); os.waitpid(pid, 0)")
    assert parent.used() == 1 * GiB
    child = parent("import signal; os.fork() or signal.pause()")
    parent.kill()
    assert parent.used() == 0
    with suppress(ProcessLookupError):
        os.kill(child, signal.SIGKILL)


def test_taking_over_the_shims_descriptor_lifts_neither_charge_nor_limit(simulate):
    node = simulate()
    member = node.member()
    other = node.join(member)
    member("cu.plain(GiB)")
    other("cu.plain(2 * GiB)")
    closed = member("""
        paths = {fd: os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(1024)}
        [os.dup2(2, fd) for fd, path in paths.items() if path.endswith(".quota")]
    """)
    assert closed
    assert other("code(cu.plain, 2 * GiB)") == OOM
    other.kill()
    assert member("code(cu.plain, 3 * GiB), code(cu.plain, 1)") == (0, OOM)


def test_a_process_that_holds_memory_cannot_change_its_quota(simulate):
    node = simulate()
    for process in node.member(), node.process(preload=True):
        process("cu.use(); from rayquota import quota")
        with pytest.raises(LedgerError, match="already holds GPU memory"):
            process("quota.Quota('late', 'run', quota.every_card(GiB)).bind()")


def test_binding_without_the_shim_is_an_error(simulate):
    with pytest.raises(LedgerError, match="shim is not loaded"):
        simulate().process()("from rayquota import quota; quota.Quota('x', 'run', {}).bind()")


def test_a_card_is_not_promised_twice_and_the_holders_are_named(simulate):
    node = simulate()
    first, second = node.member(10 * GiB, name="first"), node.member(10 * GiB, context=False)
    assert second("code(cu.use), code(cu.use), code(cu.use, 1)") == (OOM, OOM, 0)
    (line,) = second.stderr.splitlines()
    assert 'has 6.00 GiB left to promise; the rest is held by "first" (10.00 GiB)' in line
    assert second.record()["refusals"][0]["cause"] == "promise"
    first.kill()
    assert second("code(cu.use)") == 0


def test_admission_waits_for_the_last_holder_to_exit(simulate):
    node = simulate()
    holder, waiter = node.member(10 * GiB, name="holder"), node.process()
    with pytest.raises(AdmissionError, match=r'after 0\.05 s, quota "next" needs .* "holder"'):
        waiter(PROMISE, name="next", uuid=node.uuids[0], size=10 * GiB, timeout=0.05)
    waiter.send(PROMISE, timeout=100)
    holder.kill()
    waiter.receive()
    assert node.status()["cards"][0]["promised"] == 10 * GiB


def test_a_quota_that_comes_back_to_life_must_be_promised_again(simulate):
    node = simulate()
    old = node.member(10 * GiB)
    old.kill()
    node.member(10 * GiB)
    assert node.join(old, context=False)("code(cu.use)") == OOM


def test_of_quotas_racing_for_a_card_exactly_those_that_fit_get_it(simulate):
    node = simulate()
    racers = [node.process() for _ in range(8)]
    race = """
        from rayquota import errors, quota
        made = quota.Quota("racer", "actor", {uuid: 5 * GiB})
        try:
            won = made.promise(timeout=0) is None
        except errors.AdmissionError:
            won = False
        won
    """
    for _ in range(30):
        for racer in racers:
            racer.send(race, uuid=node.uuids[0])
        assert sum(racer.receive() for racer in racers) == 3
        for racer in racers:
            racer("made.close()")


def test_a_bidder_stopped_half_way_holds_up_no_one(simulate):
    node = simulate()
    stopped = node.member(10 * GiB, context=False)
    with open(stopped.path, "r+b") as file:  # a card's promise follows its UUID and three figures
        file.seek(file.read(4096).index(node.uuids[0].encode()) + 48 + 3 * 8)
        file.write(b"\x63")
    assert node.member(10 * GiB).card()["promised"]
    assert stopped("code(cu.use)") == OOM


def test_a_quota_takes_2048_members_and_refuses_the_next(simulate, tmp_path):
    node = simulate()
    first = node.member()
    source = """
        #include <stdio.h>
        #include <unistd.h>
        int main(void) {
            for (int i = 0; i < 2046; i++)
                if (fork() == 0) return getchar();
            return getchar();
        }
    """
    program = compile_c(source, tmp_path / "crowd")
    first("import subprocess")
    environ = shim.preload({"RAYQUOTA_QUOTA": first.path})
    first("crowd = subprocess.Popen([program], stdin=-1, env=env)", program=program, env=environ)
    eventually(lambda: len(first.record()["members"]) == 2048)

    late = node.join(first, context=False)
    assert late("code(cu.use)") != 0
    assert "already has 2048 members" in late.stderr
    first("crowd.communicate(); None")
    eventually(lambda: late("code(cu.use)") == 0)
    assert late("code(cu.plain, 5 * GiB), code(cu.plain, 4 * GiB)") == (OOM, 0)


def test_a_node_takes_over_a_thousand_quotas_and_refuses_past_its_limit(simulate):
    node = simulate()
    process = node.process()
    process(
        """
        from rayquota import ledger, quota
        ledger.MAX_QUOTAS = 1024
        held = [quota.Quota(f"q{i}", "actor", {uuid: 16 * MiB}) for i in range(1024)]
        held[-1].promise()
        """,
        uuid=node.uuids[0],
    )
    assert len(node.status()["quotas"]) == 1024
    with pytest.raises(LedgerError, match="already has 1024 live quotas"):
        process("quota.Quota('one more', 'actor', {})")


def test_the_files_of_ended_quotas_do_not_pile_up(simulate):
    node = simulate()
    live = node.member()
    node.process()("""
        from rayquota import ledger, quota
        ledger._GRACE_SECONDS = 0
        for i in range(300):
            quota.Quota(f"q{i}", "actor", {}).close()
    """)
    assert 128 <= len(list(node.ledger.iterdir())) <= 130
    assert live.record()["live"]


def test_a_shrunken_quota_frees_its_promise_and_stays_within_the_rest(simulate):
    node = simulate("1x16GiB")
    first = node.member(context=False)
    first.path = first(
        """
        from rayquota.quota import Quota
        own = Quota("task", "task", {uuid: 16 * GiB})
        own.bind(); cu.use(); release = cu.plain(GiB); own.shrink_to_use()
        own.path
        """,
        uuid=node.uuids[0],
    )
    node.member(15 * GiB)("cu.plain(15 * GiB); None")
    assert node.status()["cards"][0]["promised"] == 16 * GiB

    first("release()")
    dying = node.join(first)
    dying("cu.plain(GiB); None")
    dying.kill()  # The sums are rebuilt after a death.
    assert first("code(cu.plain, GiB + MiB), code(cu.plain, GiB)") == (OOM, 0)
    assert [refusal["cause"] for refusal in first.record()["refusals"]] == ["quota"]
