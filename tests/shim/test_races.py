"""No race passes the limit, and no death or stop hangs anyone, leaks memory or lifts a limit."""

import os
import random
import signal
import subprocess
import time

import pytest
from harness import DEADLINE, OOM, ROOT, GiB, KiB, MiB, build_native, compile_c, eventually

from rayquota import shim
from rayquota.doctor.driver import Driver

CHURN = (ROOT / "tests/shim/churn.c").read_text()
SANITIZED = ("rayquota", "simulator_cuda_13000", "simulator_nvml")
FILL_CACHE = "cu.cuMemFreeAsync(cu.get('cuMemAllocAsync', size, None), None)"


@pytest.fixture
def churners(tmp_path):
    """Starts `churn.c` in a member's quota, and kills what is left of them afterwards."""
    program, started = tmp_path / "churn", []

    def start(node, member, seed, threads=2, rounds=0):
        if not started:
            compile_c(CHURN, program, "-O2", f"-L{node.simulator.directory}/lib", "-lcuda")
        environ = shim.preload({**node.environ, "RAYQUOTA_QUOTA": member.path})
        started.append(subprocess.Popen([program, *map(str, (threads, rounds, seed))], env=environ))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def together(members, source, **variables):
    for member in members:
        member.send(source, **variables)
    return [member.receive() for member in members]


def race(member, family, size, stagger=0):
    """The results of eight threads that each make one request, `stagger` seconds apart."""
    source = """
        import concurrent.futures, time
        def take(turn):
            cu.use()
            time.sleep(turn * stagger)
            return code(getattr(cu, family), size)
        sorted(concurrent.futures.ThreadPoolExecutor(8).map(take, range(8)))
    """
    return member(source, family=family, size=size, stagger=stagger)


@pytest.mark.parametrize("family", Driver.FAMILIES)
def test_of_eight_processes_racing_on_a_slow_driver_exactly_four_succeed(simulate, family):
    node = simulate(alloc_delay=0.05)
    first = node.member()
    members = [first, *(node.join(first, context=False) for _ in range(7))]
    together(members[1:], "cu.use()")
    results = together(members, "code(getattr(cu, family), GiB)", family=family)
    assert sorted(results) == [0] * 4 + [OOM] * 4
    assert node.simulator.peak(0) == first.used() == 4 * GiB


@pytest.mark.parametrize("stagger", [0, 0.008], ids=["together", "staggered"])
@pytest.mark.parametrize("family", Driver.FAMILIES)
def test_of_eight_threads_racing_on_a_slow_driver_exactly_four_succeed(simulate, family, stagger):
    node = simulate(alloc_delay=0.05)
    member = node.member()
    assert race(member, family, GiB, stagger) == [0] * 4 + [OOM] * 4
    assert node.simulator.peak(0) == member.used() == 4 * GiB


@pytest.mark.parametrize("cached", [2 * GiB, 4 * GiB])
def test_threads_share_out_a_pools_cache_however_slow_the_driver(simulate, cached):
    node = simulate(alloc_delay=0.5)
    member = node.member()
    member(FILL_CACHE, size=cached)
    assert race(member, "pool", GiB) == [0] * 4 + [OOM] * 4
    assert node.simulator.peak(0) == member.used() == 4 * GiB


def test_threads_share_out_the_gap_in_a_page(simulate):
    node = simulate(alloc_delay=0.05)
    member = node.member()
    member("cu.plain(4 * GiB - 2 * MiB); cu.plain(MiB)")
    assert race(member, "plain", 256 * KiB) == [0] * 4 + [OOM] * 4
    assert node.simulator.peak(0) == member.used() == 4 * GiB


def test_a_cache_that_a_request_counts_on_is_not_given_to_another_member(simulate):
    """The pool releases it while the request is on its way to the driver."""
    node = simulate(alloc_delay=0.5)
    member = node.member()
    other = node.join(member)
    member(FILL_CACHE, size=4 * GiB)
    member("""
        import concurrent.futures, time
        threads = concurrent.futures.ThreadPoolExecutor()
        request = threads.submit(lambda: cu.use() or code(cu.pool, 4 * GiB))
        time.sleep(0.1)
        cu.cuCtxSynchronize()
    """)
    assert {other("code(cu.plain, 4 * GiB)"), member("request.result()")} == {0, OOM}
    assert node.simulator.peak(0) == member.used() == 4 * GiB


def test_churning_threads_and_processes_never_pass_the_limit(simulate, churners):
    node = simulate(alloc_delay=0.0005)
    member = node.member(1 * GiB)
    runs = [churners(node, member, seed, threads=4, rounds=1500) for seed in (1, 2)]
    assert [run.wait(DEADLINE) for run in runs] == [0, 0]
    assert member.card()["refusals"] > 0
    assert member.card()["peak"] <= 1 * GiB
    assert node.simulator.peak(0) <= 1 * GiB


def test_no_lock_spans_a_driver_call(simulate):
    """One thread sits in context creation for ever, while others allocate and join."""
    node = simulate(context_delay=3600)
    member = node.member(context=False)
    create = "cu.cuInit(0); cu.get('cuMemCreate', GiB, struct(1, 0, 1, 0), 0)"
    member("import threading; threading.Thread(target=cu.use, daemon=True).start()")
    eventually(lambda: member.card()["promised"])
    member(create)
    node.join(member, context=False)(create)
    assert member.used() == 2 * GiB
    assert node.simulator.contexts_created() == 0


def test_context_creation_overlaps_and_there_is_no_probe_context(simulate, churners):
    node = simulate(context_delay=3600)
    member = node.member(context=False)
    for seed in range(64):
        churners(node, member, seed, threads=1)

    def all_asleep_in_the_driver():
        pids = [m["pid"] for m in member.record()["members"] if m["pid"] != member.pid]
        tasks = [
            f"/proc/{pid}/task/{task}" for pid in pids for task in os.listdir(f"/proc/{pid}/task")
        ]
        return sum("nanosleep" in open(f"{task}/wchan").read() for task in tasks) == 64

    eventually(all_asleep_in_the_driver)
    counting = simulate()
    counting.member()("cu.plain(GiB)")
    assert counting.simulator.contexts_created() == 1


def test_a_killed_members_memory_is_back_by_the_next_read_or_allocation(simulate):
    node = simulate()
    survivor = node.member()
    for observe, expected in (
        (lambda: survivor("cu.memory()[0]"), 4 * GiB),
        (survivor.used, 0),
        (lambda: survivor("cu.plain(3 * GiB)() or 'fits'"), "fits"),
    ):
        victim = node.join(survivor)
        victim("cu.plain(3 * GiB)")
        assert survivor("cu.memory()[0]") == 1 * GiB
        victim.kill()
        assert observe() == expected


def test_a_dead_members_charge_is_no_part_of_the_peak(simulate):
    node = simulate()
    survivor = node.member(None)
    victim = node.join(survivor)
    victim("cu.plain(3 * GiB)")
    victim.kill()
    survivor("cu.plain(2 * GiB)")
    assert survivor.card()["peak"] == 3 * GiB


def test_a_thousand_kills_beside_a_stopped_neighbour(simulate, churners):
    limit, chance = 1 * GiB, random.Random(1000)
    node = simulate(context_delay=0.001)
    neighbour = node.member(512 * MiB, CUDA_VISIBLE_DEVICES="1")
    survivor = node.member(limit)
    node.environ["CUDA_VISIBLE_DEVICES"] = "1"
    stopped = churners(node, neighbour, 0)
    del node.environ["CUDA_VISIBLE_DEVICES"]

    for batch in range(250):
        victims = [churners(node, survivor, 4 * batch + i) for i in range(4)]
        stopped.send_signal(signal.SIGCONT)
        if batch % 2:  # the other half of the kills land in start-up and context creation
            eventually(survivor.used)
        time.sleep(chance.uniform(0, 0.01))
        stopped.send_signal(signal.SIGSTOP)
        for victim in victims:
            time.sleep(chance.uniform(0, 0.004))
            victim.kill()
        assert [victim.wait() for victim in victims] == [-signal.SIGKILL] * 4

        assert survivor.used() == 0
        fill = "release = cu.plain(limit); code(cu.plain, 1), release()"
        assert survivor(fill, limit=limit) == (OOM, None)
    assert survivor.card()["refusals"] > 250, "the victims never reached the limit"
    assert node.simulator.peak(0) == limit


def test_a_stopped_process_holds_up_no_other_quota(simulate, churners):
    node = simulate()
    neighbour, chance = node.member(1 * GiB), random.Random(7)
    stopped = churners(node, neighbour, 0, threads=4)
    newcomer = node.process()
    newcomer("from rayquota import quota, report")
    admit = """
        with quota.Quota("new", "actor", {uuid: 15 * GiB}) as made:
            made.promise(timeout=0)
            promised = report.node_status()["cards"][0]["promised"]
        promised
    """
    for _ in range(100):
        stopped.send_signal(signal.SIGCONT)
        time.sleep(chance.uniform(0, 0.003))
        stopped.send_signal(signal.SIGSTOP)
        assert newcomer(admit, uuid=node.uuids[0]) == 16 * GiB


@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_clean_under_sanitizers(simulate, tmp_path, sanitizer):
    options = (f"-DRAYQUOTA_SANITIZE={sanitizer}", "-DCMAKE_C_FLAGS=-O1")
    libraries = build_native(tmp_path / "build", *options, targets=SANITIZED)
    node = simulate(context_cost=64 * MiB)
    member = node.member(1 * GiB, context=False)
    driver, nvml = libraries / "simulator/13000", libraries / "simulator"
    flags = [f"-fsanitize={sanitizer}", libraries / "librayquota.so", driver / "libcuda.so.1"]
    program = compile_c(CHURN, tmp_path / "churn", *flags)
    environ = {
        **node.environ,
        "LD_PRELOAD": "",
        "LD_LIBRARY_PATH": f"{driver}:{nvml}:{libraries}",
        "RAYQUOTA_QUOTA": member.path,
        "ASAN_OPTIONS": "detect_leaks=1",
    }
    # Old sanitizer runtimes can't cope with the address randomisation of new kernels.
    command = ["setarch", "-R", program, "4", "1500"]
    runs = [
        subprocess.Popen([*command, seed], env=environ, stderr=subprocess.PIPE) for seed in "12"
    ]
    assert [(run.communicate(timeout=DEADLINE)[1].decode(), run.returncode) for run in runs] == [
        ("", 0)
    ] * 2
    assert member.card()["refusals"] > 0
