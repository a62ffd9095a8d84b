"""Groups, on two nodes of four cards."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from cluster import tenants
from cluster.helpers import (
    IMPORTS,
    Limited,
    Plain,
    cards,
    get,
    node_of,
    python,
    quotas,
    reserved,
    run,
    until_idle,
)
from cluster.tenants import GiB
from harness import eventually
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import rayquota


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(nodes=2, gpus="4x48GiB", env=IMPORTS) as started:
        yield started


def cards_of(group):
    """The card under each bundle, as Ray assigns them."""

    @ray.remote(num_cpus=0, max_calls=0)
    def where():
        context = ray.get_runtime_context()
        return context.get_node_id(), *context.get_accelerator_ids()["GPU"]

    strategies = [group.options(rank)["scheduling_strategy"] for rank in range(group.ranks)]
    return [
        get(where.options(num_gpus=group.fraction, scheduling_strategy=strategy).remote())
        for strategy in strategies
    ]


def assert_distinct(group):
    assert len(set(cards_of(group))) == group.ranks


@pytest.mark.parametrize(
    ("ranks", "size"), [(2, "1MiB"), (3, "16GiB"), (4, "24GiB"), (5, "40GiB"), (8, "1GiB")]
)
def test_ranks_get_distinct_cards_and_nothing_else_is_held(keep, ranks, size):
    with rayquota.group(size, ranks=ranks) as group:
        placed = cards_of(group)
        assert len(set(placed)) == ranks
        assert len({node for node, _ in placed}) == (1 if ranks <= 4 else 2)
        assert len(reserved()) == 1
        promised = [card["promised"] for card in cards().values() if card["promised"]]
        assert promised == [group.gpu_memory] * ranks


def test_on_partly_filled_cards(keep):
    held = [ray.util.placement_group([{"GPU": share}]) for share in (0.9, 0.73, 0.61, 0.55, 0.13)]
    assert all(group.wait(60) for group in held)
    for ranks in (6, 7, 8):
        with rayquota.group("2GiB", ranks=ranks) as group:
            assert_distinct(group)
    for group in held:
        ray.util.remove_placement_group(group)


def test_two_at_once_while_other_work_comes_and_goes(keep):
    done = threading.Event()

    def churn():
        while not done.is_set():
            actor = Limited.options(gpu_memory="7GiB").remote()
            run(actor, int)
            ray.kill(actor)

    with ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        try:
            forming = [pool.submit(rayquota.group, size, 7) for size in ("3GiB", "10GiB")]
            groups = [future.result() for future in forming]
        finally:
            done.set()
        churning.result()
    for group in groups:
        with group:
            assert_distinct(group)


def test_ranks_share_a_quota_and_two_groups_on_a_node_each_all_reduce(keep):
    class Rank(tenants.Tenant):
        def __init__(self, scale):
            import torch.distributed as dist

            dist.init_process_group("gloo")
            self.value = scale * (dist.get_rank() + 1)

        def all_reduce(self):
            import torch

            value = torch.tensor([self.value])
            torch.distributed.all_reduce(value)
            return value.item(), os.environ["LOCAL_RANK"], os.environ["MASTER_PORT"]

    with (
        rayquota.group("4GiB", 2, same_node=True, name="one") as one,
        rayquota.group("6GiB", 2, same_node=True, name="two") as two,
    ):
        ranks = one.launch(Rank, 1) + two.launch(Rank, scale=10)
        sums, local_ranks, ports = zip(*get([r.all_reduce.remote() for r in ranks]), strict=True)
        assert (sums, set(local_ranks), len(set(ports))) == ((3, 3, 30, 30), {"0"}, 2)
        assert len({node_of(rank) for rank in ranks}) == 1

        assert [run(rank, tenants.take, 5 * GiB) for rank in ranks] == [False, False, True, True]
        members = {q["name"]: sorted(m["rank"] for m in q["members"]) for q in quotas()}
        assert members == {"one": [0, 1], "two": [0, 1]}
    with pytest.raises(ray.exceptions.RayActorError):
        eventually(lambda: run(ranks[0], int))
    with pytest.raises(rayquota.RayquotaError, match="closed"):
        one.launch(Rank, 1)


def test_the_promise_outlasts_the_ranks_and_a_class_keeps_its_environment(keep):
    theirs = ray.remote(num_gpus=1, runtime_env={"env_vars": {"A": "a"}})(tenants.Tenant)
    with rayquota.group("4GiB", ranks=1) as group:
        (first,) = group.launch(theirs)
        assert run(first, os.getenv, "A") == "a"
        ray.kill(first)
        eventually(lambda: not quotas()[0]["members"])
        assert sum(card["promised"] for card in cards().values()) == 4 * GiB

        second = Limited.options(gpu_memory="9GiB").options(**group.options(0)).remote()
        assert run(second, tenants.total) == 4 * GiB
        with pytest.raises(rayquota.RayquotaError, match="ranks are 0 to 0"):
            group.options(1)
        with pytest.raises(rayquota.RayquotaError, match=r"use Theirs\.options\(\*\*group"):
            group.launch(Plain.options(max_restarts=1))


def test_an_engine_may_shuffle_its_own_actors_among_the_cards(keep):
    def engine():
        tenants.group = group = rayquota.group("4GiB", ranks=2)
        workers = [
            Plain.options(
                num_gpus=group.fraction,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group.placement_group, index),
            ).remote()
            for index in range(2)
        ]
        swapped = [run(worker, os.getenv, "CUDA_VISIBLE_DEVICES") for worker in workers][::-1]
        for worker, card in zip(workers, swapped, strict=True):
            run(worker, lambda card=card: os.environ.update(CUDA_VISIBLE_DEVICES=card))
        return [run(worker, tenants.take, size * GiB) for worker in workers for size in (3, 1)]

    host = keep(Plain.options(runtime_env=rayquota.runtime_env()).remote())
    assert run(host, engine) == [True, False, True, False]


def test_the_placement_group_is_withheld_if_workers_would_not_load_the_hook(keep):
    with rayquota.group("4GiB", 1) as group, pytest.raises(rayquota.RayquotaError) as error:
        _ = group.placement_group
    assert "ray.init(runtime_env=rayquota.runtime_env())" in str(error.value)


def test_a_group_that_cannot_fit_holds_nothing(keep):
    with pytest.raises(rayquota.AdmissionError, match="even idle this cluster has 8"):
        rayquota.group("1GiB", ranks=9)
    with pytest.raises(rayquota.AdmissionError, match="even idle this cluster has 4"):
        rayquota.group("1GiB", ranks=5, same_node=True)

    whole = ray.util.placement_group([{"GPU": 1}])
    assert whole.wait(60)
    with pytest.raises(rayquota.AdmissionError, match="at most 7 had room"):
        rayquota.group("10GiB", ranks=8, timeout=1)
    assert len(reserved()) == 1
    ray.util.remove_placement_group(whole)


def test_a_creator_killed_midway_leaves_nothing(keep):
    def stall_midway():
        rayquota.cluster.seating.Seating._exchange = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
        rayquota.group("1GiB", ranks=3)

    creator = keep(Plain.remote())
    pid = run(creator, lambda: rayquota.group and os.getpid())
    creator.run.remote(stall_midway)
    eventually(lambda: len(reserved()) >= 5)
    os.kill(pid, signal.SIGKILL)
    until_idle()
    rayquota.group("1GiB", ranks=2).close()


def test_the_end_of_its_job_frees_a_group(keep):
    code = "import rayquota; g = rayquota.group('4GiB', 2); print(rayquota.status())"
    assert f"'promised': {4 * GiB}" in python("-c", code).stdout
    until_idle()
