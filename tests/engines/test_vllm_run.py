"""Unmodified vLLM under `rayquota run`."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import psutil
import pytest
from engines.books import assert_a_rank_fills_each_card, named
from harness import GiB, MiB, eventually

from rayquota import records

CONTEXT = 300 * MiB
KV_BYTES_PER_TOKEN = 2 * 2 * 256 * 2  # keys and values, layers, width, bfloat16
ENGINE = """
    import time
    from vllm import LLM, SamplingParams

    def start(**options):
        '''The engine's KV cache in tokens, and its start-up time.'''
        global llm
        began = time.monotonic()
        llm = LLM(model, max_num_seqs=2, **options)
        cache = llm.llm_engine.vllm_config.cache_config
        return cache.num_gpu_blocks * cache.block_size, round(time.monotonic() - began)

    def says():
        return llm.generate("the", SamplingParams(max_tokens=3))[0].outputs[0].text.split()

    def stop():
        llm.llm_engine.engine_core.shutdown()
"""
CHURN = """
    import random, threading, time
    def churn():
        global rounds
        cu.use()
        sizes = random.Random(0)
        while True:
            free = cu.plain(sizes.randint(1, 7 * 512) * 2 * MiB)
            time.sleep(0.02)
            free()
            rounds += 1
    rounds = 0
    threading.Thread(target=churn, daemon=True).start()
"""


@pytest.fixture(autouse=True)
def no_engine_is_left(simulate):
    """vLLM's processes outlive a killed parent, so end them before `simulate` kills that."""
    yield
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def under_run(*options):
    return [sys.executable, "-m", "rayquota", "run", *options, "--"]


def engines_on(node, model, prefixes):
    engines = [node.process(prefix=prefix) for prefix in prefixes]
    everywhere(engines, ENGINE, model=model)
    return engines


def everywhere(processes, source, **variables):
    for process in processes:
        process.send(source, **variables)
    return [process.receive() for process in processes]


def gib(tokens):
    return round(tokens * KV_BYTES_PER_TOKEN / GiB, 2)


def quota_named(node, name):
    return named(node.status()["quotas"], name)


def test_engines_that_start_together_get_the_cache_they_get_alone(simulate, llama, report):
    node = simulate("1x80GiB", context_cost=CONTEXT)
    engines = engines_on(node, llama, [under_run("--gpu-memory", "24GiB")] * 3)
    alone, seconds_alone = engines[0]("start(enforce_eager=True)")
    engines[0]("stop()")
    eventually(lambda: node.simulator.used(0) == 0)

    neighbour = node.member(8 * GiB)
    neighbour(CHURN)
    together, seconds = zip(*everywhere(engines, "start(enforce_eager=True)"), strict=True)
    report(alone=gib(alone), together=[*map(gib, together)], seconds=[seconds_alone, *seconds])
    assert together == (alone, alone, alone)
    assert 22 < gib(alone) < 24
    assert neighbour("rounds") > 100
    assert neighbour.card()["refusals"] == 0


def test_without_quotas_their_caches_depend_on_each_other(simulate, llama, report):
    node = simulate("1x80GiB", context_cost=CONTEXT)
    engines = engines_on(node, llama, [()] * 3)
    start = "start(enforce_eager=True, gpu_memory_utilization=0.3)"
    alone, seconds_alone = engines[0](start)
    engines[0]("stop()")
    eventually(lambda: node.simulator.used(0) == 0)

    node.process()(CHURN)
    for engine in engines:
        engine.send(start)
    together = []
    for engine in engines:
        try:
            together.append(gib(engine.receive()[0]))
        except RuntimeError:
            reason = re.search("Error in memory profiling|No available memory", engine.stderr)
            assert reason, engine.stderr
            together.append(reason[0])
    report(alone=gib(alone), together=together, seconds_alone=seconds_alone)
    assert together != [gib(alone)] * 3


def test_a_killed_server_returns_in_its_quota_past_its_orphan(simulate, llama, report):
    node = simulate("1x24GiB", context_cost=CONTEXT)
    neighbour = node.member(8 * GiB)
    neighbour("held = cu.plain(5 * GiB)")
    figures = neighbour("cu.memory()"), neighbour.card()
    neighbour("""
        import threading, time
        def watch():
            cu.use()
            while True:
                seen.add(cu.memory())
                time.sleep(0.01)
        seen = set()
        threading.Thread(target=watch, daemon=True).start()
    """)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def serving():
        assert run.poll() is None
        time.sleep(0.2)
        with suppress(OSError):
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return direct.open(f"http://127.0.0.1:{port}/health", timeout=60).status == 200

    def engine_core():
        (pid,) = node.simulator.processes(0).keys() - {neighbour.pid}
        return pid

    command = under_run("--gpu-memory", "16GiB", "--name", "chat", "--restart", "1")
    command += ["vllm", "serve", llama, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--enforce-eager", "--max-num-seqs", "2"]
    run = subprocess.Popen(command, env=node.environ)
    try:
        eventually(serving)
        before, orphan = quota_named(node, "chat"), engine_core()
        server = psutil.Process(orphan).parent()
        assert server.ppid() == run.pid
        os.kill(orphan, signal.SIGSTOP)  # A hung engine neither sees its parent go nor heeds TERM.
        server.kill()
        killed = time.monotonic()
        eventually(lambda: not server.is_running())
        assert node.simulator.processes(0)[orphan] > 14 * GiB

        eventually(serving)
        report(seconds_until_serving_again=round(time.monotonic() - killed))
        after = quota_named(node, "chat")
        assert engine_core() != orphan
        assert not psutil.pid_exists(orphan)
        assert after["id"] == before["id"]
        assert after["cards"][0]["used"] == before["cards"][0]["used"]
    finally:
        run.terminate()
        run.wait(120)
    assert neighbour("seen") == {figures[0]}
    assert neighbour.card() == figures[1]


@pytest.mark.parametrize("executor", ["mp", "ray"])
def test_tensor_parallel_ranks_are_each_charged_on_their_own_card(
    simulate, llama, report, executor
):
    node = simulate("2x48GiB", context_cost=CONTEXT)
    (engine,) = engines_on(node, llama, [under_run("--gpu-memory", "20GiB", "--name", "tp")])
    tokens, seconds = engine(
        "start(tensor_parallel_size=2, distributed_executor_backend=executor, enforce_eager=True)",
        executor=executor,
    )
    quota = quota_named(node, "tp")
    report(tokens=tokens, seconds=seconds, used=[card["used"] for card in quota["cards"]])
    assert_a_rank_fills_each_card(quota, node.simulator, 20 * GiB)
    assert engine("says()") == ["a"] * 3
    engine("stop()")
    eventually(lambda: node.simulator.used(0) == node.simulator.used(1) == 0)


def test_a_hundred_naps_with_cuda_graphs_leave_no_drift(simulate, llama, report):
    node = simulate("2x48GiB", context_cost=CONTEXT)
    (engine,) = engines_on(node, llama, [under_run("--gpu-memory", "20GiB", "--name", "nap")])
    _, seconds = engine("start(tensor_parallel_size=2, enable_sleep_mode=True)")
    assert "Graph capturing finished" in engine.stderr
    assert_a_rank_fills_each_card(quota_named(node, "nap"), node.simulator, 20 * GiB)
    path = engine("os.environ['RAYQUOTA_QUOTA']")

    def after(step):
        engine(step)
        cards = records.read(path)["cards"]
        assert [card["used"] for card in cards] == [node.simulator.used(i) for i in (0, 1)]
        assert all(card["promised"] for card in cards), "waking must never find the room gone"
        return tuple(card["used"] for card in cards)

    began = time.monotonic()
    cycles = [(after("llm.sleep()"), after("llm.wake_up()")) for _ in range(100)]
    asleep, awake = cycles[0]
    report(start=seconds, cycles=round(time.monotonic() - began), asleep=asleep, awake=awake)
    assert set(cycles) == {(asleep, awake)}
    assert max(asleep) < GiB
    assert min(awake) > 18 * GiB
    assert engine("says()") == ["a"] * 3
