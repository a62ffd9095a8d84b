"""Ray actors on one card: a simulated one, or this machine's own under `make gpu-check`."""

import os
import signal

import pytest
import ray
from cluster import tenants
from cluster.helpers import IMPORTS, Limited, Plain, cards, get, quotas, run
from cluster.tenants import GiB, MiB
from harness import REAL_GPU, eventually

import rayquota
from rayquota.cards import node_cards

pytestmark = pytest.mark.one_card


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not REAL_GPU:
        with rayquota.testing.cluster(gpus="1x24GiB", env=IMPORTS):
            yield
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", IMPORTS["PYTHONPATH"])
        patch.setenv("RAYQUOTA_DIR", str(tmp_path_factory.mktemp("ledger")))
        with rayquota.testing.real_cluster([node_cards()[0].uuid]):
            yield


def used():
    (card,) = (card for card in cards().values() if card["promised"])
    return card["used"]


def test_two_torch_actors_share_a_card_and_one_runs_out_alone(keep):
    def take(size):
        import torch

        try:
            vars(tenants).setdefault("kept", []).append(
                torch.empty(size, dtype=torch.uint8, device="cuda:0")
            )
        except torch.OutOfMemoryError:
            return False
        return True

    small, large = keep(Limited.remote()), keep(Limited.options(gpu_memory="6GiB").remote())
    assert get([small.run.remote(take, 3 * GiB), large.run.remote(take, 3 * GiB)]) == [True, True]
    assert not run(small, take, 2 * GiB)
    assert run(small, take, 72 * MiB)
    assert run(large, take, 2 * GiB)

    assert [run(actor, tenants.total) for actor in (small, large)] == [4 * GiB, 6 * GiB]
    refusals = {q["cards"][0]["limit"]: q["cards"][0]["refusals"] for q in quotas()}
    assert refusals[4 * GiB] > 0 and refusals[6 * GiB] == 0


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_subprocesses_share_the_quota(keep, method):
    actor = keep(Limited.remote())
    child, fitted = run(actor, tenants.take_in_child, 2 * GiB, method)
    try:
        assert fitted
        assert not run(actor, tenants.take, 2 * GiB)
        assert run(actor, tenants.take, 256 * MiB)
        (quota,) = quotas()
        assert {child, run(actor, os.getpid)} <= {member["pid"] for member in quota["members"]}
    finally:
        os.kill(child, signal.SIGKILL)
    eventually(lambda: used() < 2 * GiB)
    assert run(actor, tenants.take, 2 * GiB)


@pytest.mark.parametrize("how", ["ray.kill", "kill -9"])
def test_death_gives_the_memory_back(keep, how):
    actor = keep(Plain.options(**rayquota.options("4GiB")).remote())
    assert run(actor, tenants.take, 3 * GiB)
    assert used() >= 3 * GiB
    if how == "ray.kill":
        ray.kill(actor)
    else:
        os.kill(run(actor, os.getpid), signal.SIGKILL)
    eventually(lambda: not quotas())


def test_a_finished_worker_that_owns_an_object_leaves_the_card(keep):
    @rayquota.remote(gpu_memory="4GiB", max_retries=0)
    def produce():
        import torch

        tenants.model = torch.empty(GiB, dtype=torch.uint8, device="cuda")
        return [ray.put("kept")]

    (kept,) = get(produce.remote())
    eventually(lambda: [quota["cards"][0]["limit"] for quota in quotas()] == [0])
    assert get(kept) == "kept"
    del kept
    eventually(lambda: not quotas())
