"""`launch_vllm` with real vLLM, on a cluster whose job never mentions rayquota."""

import os
import signal
import time

import psutil
import pytest
import ray
from engines.books import assert_a_rank_fills_each_card, named, ranks_of
from harness import GiB, eventually

import rayquota
from rayquota.engines import launch_vllm

QUICK = {"enforce_eager": True, "max_num_seqs": 2, "name": "chat"}


@pytest.fixture(scope="module")
def hooked(tmp_path_factory):
    """Gets a file for each worker that has run the job's own setup hook."""
    return tmp_path_factory.mktemp("hooked")


@pytest.fixture(scope="module")
def simulator(hooked):
    job = {"worker_process_setup_hook": lambda: (hooked / str(os.getpid())).touch()}
    # Without this, Ray itself would end a dead actor's subprocesses. Older versions don't.
    orphans_survive = {"RAY_process_group_cleanup_enabled": "0"}
    with rayquota.testing.cluster(gpus="2x48GiB", runtime_env=job, env=orphans_survive) as cluster:
        yield cluster.nodes[0].simulator


@pytest.fixture(autouse=True)
def everything_is_given_back(simulator):
    yield
    eventually(lambda: not quotas() and simulator.used(0) == simulator.used(1) == 0)
    eventually(lambda: ray.available_resources().get("GPU") == 2)


def quotas():
    time.sleep(0.2)
    return rayquota.status()["nodes"][0]["quotas"]


def says(engine):
    return ray.get(engine.generate("the", max_tokens=3)).outputs[0].text.split()


def await_restart(engine, before):
    """Wait until every old member has gone and the engine answers. Returns the seconds taken."""
    began = time.monotonic()
    old = {member["pid"] for member in before["members"]}
    eventually(lambda: not old & {member["pid"] for member in named(quotas(), "chat")["members"]})
    ray.get(engine.ready())
    assert says(engine) == ["a"] * 3
    after = named(quotas(), "chat")
    assert after["id"] == before["id"]
    assert [card["used"] for card in after["cards"]] == [card["used"] for card in before["cards"]]
    return round(time.monotonic() - began)


def test_a_ranks_death_restarts_the_whole_engine_in_its_quota(simulator, hooked, llama, report):
    began = time.monotonic()
    with launch_vllm(llama, gpu_memory="20GiB", tensor_parallel_size=2, **QUICK) as engine:
        assert says(engine) == ["a"] * 3
        start = round(time.monotonic() - began)
        before = named(quotas(), "chat")
        assert_a_rank_fills_each_card(before, simulator, 20 * GiB)
        assert all((hooked / str(rank["pid"])).exists() for rank in ranks_of(before).values())

        os.kill(ranks_of(before)[simulator.uuids[1]]["pid"], signal.SIGKILL)
        report(start=start, restart=await_restart(engine, before))
        assert_a_rank_fills_each_card(named(quotas(), "chat"), simulator, 20 * GiB)


def test_a_killed_front_end_returns_past_its_orphan_until_restarts_run_out(llama, report):
    def core():
        (rank,) = ranks_of(named(quotas(), "chat")).values()
        return psutil.Process(rank["pid"])

    began = time.monotonic()
    with launch_vllm(llama, gpu_memory="20GiB", max_restarts=1, **QUICK) as engine:
        steps = [ray.get(step) for step in engine.stream("the", max_tokens=3)]
        assert steps[-1].finished
        assert ray.get(engine.call("is_sleeping")) is False
        start = round(time.monotonic() - began)
        before, hung = named(quotas(), "chat"), core()
        hung.suspend()
        hung.parent().kill()
        report(start=start, restart=await_restart(engine, before))

        core().kill()
        eventually(lambda: not named(quotas(), "chat")["members"])
        with pytest.raises(ray.exceptions.ActorDiedError):
            ray.get(engine.ready())


def test_a_start_that_fails_says_why(llama):
    engine = launch_vllm(llama, gpu_memory="20GiB", no_such_flag=1)
    with engine, pytest.raises(ray.exceptions.ActorDiedError, match="no_such_flag"):
        ray.get(engine.ready())
