"""Two failures that vLLM's users reported, replayed with torch. tests/engines uses vLLM itself.

Engines that started together on one card counted each other's memory as their own.
One oversized request left an engine failing until someone restarted it.
"""

import os
import signal
import sys

from harness import TORCH, GiB, MiB, eventually

from rayquota import records

CONTEXT = 300 * MiB
WEIGHTS = 14 * GiB
ENGINE = f"""{TORCH}
    def free():
        return torch.cuda.mem_get_info()[0]
"""
# As vLLM does it: the cache gets the budget, less whatever has gone since the engine started.
SNAPSHOT = "before = free()"
LOAD = f"weights = take({WEIGHTS})"
SIZE_CACHE = "size = 23 * GiB - (before - free()); size"


def test_each_engine_gets_the_cache_that_it_gets_alone(simulate):
    node = simulate("1x80GiB", context_cost=CONTEXT)
    engines = [node.member(24 * GiB, context=False) for _ in range(3)]
    for engine in engines:
        engine.send(ENGINE)
    for engine in engines:
        engine.receive()
    alone = engines[0](f"{SNAPSHOT}; {LOAD}; {SIZE_CACHE}")
    engines[0]("del weights; torch.cuda.empty_cache()")
    assert alone == 9 * GiB

    neighbour = node.member(8 * GiB)
    neighbour("release = cu.plain(GiB)")
    for step in (SNAPSHOT, LOAD, SIZE_CACHE):
        together = []
        for size, engine in enumerate(engines, 5):
            together.append(engine(step))
            neighbour("release(); release = cu.plain(size)", size=size * GiB)
    assert together == [alone] * 3
    for engine in engines:
        engine("cache = take(size)")
        assert engine.used() == CONTEXT + WEIGHTS + alone


def test_with_no_quotas_the_cache_is_negative(simulate):
    node = simulate("1x80GiB", context_cost=CONTEXT)
    engine = node.process()
    engine(ENGINE)
    engine(f"{SNAPSHOT}; {LOAD}")
    node.process()("cu.use(); weights = cu.plain(size)", size=WEIGHTS)
    assert engine(SIZE_CACHE) < 0


def test_a_refusal_leaves_no_trace_and_a_killed_engine_returns(simulate):
    node = simulate("1x24GiB", context_cost=CONTEXT)
    neighbour = node.member(8 * GiB)
    neighbour("held = cu.plain(5 * GiB)")

    def neighbours_figures():
        return neighbour("cu.memory()"), neighbour.card()

    figures = neighbours_figures()
    run = [sys.executable, "-m", "rayquota", "run", "--gpu-memory=16GiB", "--restart=1", "--"]
    engine = node.process(prefix=run)
    engine(ENGINE)
    pid, path = engine("weights = take(8 * GiB); os.getpid(), os.environ['RAYQUOTA_QUOTA']")
    used = records.read(path)["cards"][0]["used"]
    assert not engine("fits(8 * GiB)")
    assert records.read(path)["cards"][0]["used"] == used
    assert engine("fits(GiB)")
    assert neighbours_figures() == figures

    orphan = engine(
        """
        from subprocess import DEVNULL, PIPE, Popen
        worker = Popen([sys.executable, "-c", program], stdin=DEVNULL, stdout=PIPE)
        assert worker.stdout.readline()
        worker.pid
        """,
        program="import time; from rayquota.doctor.driver import Driver; cu = Driver(); cu.use(); "
        "cu.plain(6 << 30); print('holding', flush=True); time.sleep(600)",
    )
    assert node.simulator.processes(0)[orphan] > 6 * GiB
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: orphan not in node.simulator.processes(0))
    assert neighbours_figures() == figures

    engine(ENGINE)
    assert engine("os.environ['RAYQUOTA_QUOTA']") == path
    assert engine("fits(15 * GiB), fits(16 * GiB)") == (True, False)
    assert neighbours_figures() == figures
    engine.popen.terminate()
    engine.popen.wait()
