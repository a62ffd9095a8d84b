"""The books stay exact when processes die, stop, fork and crowd in."""

import os
import random
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import nvidia.cu13
import pytest
from cuda.bindings import driver as cu
from driver.calls import POSIX_FD, SIZE, GiB, KiB, MiB, create_physical, error_of, ok, start
from driver.child import Child, run

from rayquota.simulator import Simulator


@pytest.fixture(scope="module")
def churn_program(tmp_path_factory):
    program = tmp_path_factory.mktemp("churn") / "churn"
    headers = [f"-I{path}/include" for path in nvidia.cu13.__path__]
    source = Path(__file__).with_name("churn.c")
    with Simulator("1GiB") as sim:
        subprocess.run(
            [
                "cc",
                "-O1",
                "-pthread",
                *headers,
                source,
                f"-L{sim.directory}/lib",
                "-lcuda",
                "-o",
                program,
            ],
            check=True,
        )
    return program


@pytest.fixture
def churn(churn_program):
    started = []

    def start_one(sim, threads, stdin=subprocess.PIPE):
        process = subprocess.Popen(
            [churn_program, str(threads)],
            env=sim.environment(),
            stdin=stdin,
            stdout=subprocess.PIPE,
        )
        started.append(process)
        with process.stdout:
            assert process.stdout.readline()
        return process

    yield start_one
    for process in started:
        with process:
            process.kill()


def hold(size):
    start()
    ok(cu.cuMemAlloc(size))
    yield


def test_a_dead_holder_causes_no_refusal_and_no_peak(cards):
    sim = cards()
    for size in 10 * GiB, 12 * GiB, 2 * GiB:
        run(sim.environment(), hold, size)
    assert (sim.peak(0), sim.used(0), sim.processes(0)) == (12 * GiB, 0, {})


def allocate_after_a_death():
    start()
    yield error_of(cu.cuMemAlloc(10 * GiB))
    yield error_of(cu.cuMemAlloc(10 * GiB))


def test_a_running_process_gets_a_dead_ones_memory(cards):
    sim = cards()
    with Child(sim.environment(), allocate_after_a_death) as survivor:
        with Child(sim.environment(), hold, 10 * GiB) as victim:
            victim.step()
            assert survivor.step() == "OUT_OF_MEMORY"
        assert survivor.step() == "CUDA_SUCCESS"


def test_kills_and_stops_at_random_moments_leave_exact_books(cards, churn):
    sim, chance = cards(context_cost=MiB), random.Random(1)
    survivor, stopped = churn(sim, 1), churn(sim, 1)
    for _ in range(100):
        stopped.send_signal(signal.SIGCONT)
        victim = churn(sim, 2)
        time.sleep(chance.random() / 500)
        stopped.send_signal(signal.SIGSTOP)
        victim.kill()
        victim.wait()
        assert set(sim.processes(0)) == {survivor.pid, stopped.pid}
    survivor.stdin.close()
    assert survivor.wait() == 0
    os.waitpid(stopped.pid, os.WUNTRACED)
    assert sim.processes(0) == {stopped.pid: sim.used(0)}
    stopped.kill()
    stopped.wait()
    assert sim.used(0) == 0


def test_1100_processes_share_a_card(cards, churn):
    sim = cards(context_cost=MiB)
    reading, writing = os.pipe()
    crowd = [churn(sim, 0, stdin=reading) for _ in range(1100)]
    assert sim.processes(0) == {process.pid: MiB for process in crowd}
    os.close(reading)
    os.close(writing)
    assert {process.wait() for process in crowd} == {0}
    assert (sim.used(0), sim.peak(0)) == (0, 1100 * MiB)


def hold_many():
    start()
    addresses = [ok(cu.cuMemAlloc(4 * KiB)) for _ in range(128 * KiB)]
    yield
    for address in addresses:
        ok(cu.cuMemFree(address))
    yield


def test_a_process_holds_131072_allocations(cards):
    sim = cards()
    with Child(sim.environment(), hold_many) as child:
        child.step()
        assert sim.used(0) == 512 * MiB
        child.step()
        assert sim.used(0) == 0


def hold_from_a_thread_that_ends():
    thread = threading.Thread(target=lambda: next(hold(GiB)))
    thread.start()
    thread.join()
    yield


def test_memory_outlives_the_thread_that_started_cuda(cards):
    sim = cards()
    with Child(sim.environment(), hold_from_a_thread_that_ends) as child:
        child.step()
        assert sim.processes(0) == {child.pid: GiB}
    assert sim.used(0) == 0


def fork_and_linger(lifeline):
    next(hold(GiB))
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.write(writing, f"{error_of(cu.cuInit(0))} {error_of(cu.cuMemAlloc(GiB))}".encode())
        os.read(lifeline, 1)
        os._exit(0)
    return os.read(reading, 100)


def test_a_forked_child_has_no_cuda_and_keeps_no_memory_alive(cards):
    sim = cards()
    lifeline, cut = os.pipe()
    errors = run(sim.environment(), fork_and_linger, lifeline, pass_fds=[lifeline])
    assert (errors, sim.used(0)) == (b"NOT_INITIALIZED NOT_INITIALIZED", 0)
    os.close(cut)
    os.close(lifeline)


def export_to(connection):
    start()
    descriptor = ok(cu.cuMemExportToShareableHandle(create_physical(exportable=True), POSIX_FD, 0))
    socket.send_fds(socket.socket(fileno=connection), [b"."], [descriptor])


def test_exported_memory_outlives_its_creator(cards):
    sim = cards()
    ours, theirs = socket.socketpair()
    with (
        ours,
        theirs,
        Child(sim.environment(), export_to, theirs.fileno(), pass_fds=[theirs.fileno()]) as creator,
    ):
        creator.step()
        [descriptor] = socket.recv_fds(ours, 1, 1)[1]
        assert sim.processes(0) == {creator.pid: SIZE}
    assert (sim.used(0), sim.processes(0)) == (SIZE, {})
    os.close(descriptor)
    assert (sim.used(0), sim.peak(0)) == (0, SIZE)
