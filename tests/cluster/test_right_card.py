"""Each actor is charged on the card that holds its memory, however the cards are named."""

import os
import shutil
import subprocess

import pytest
from cluster import starts_cuda, tenants
from cluster.helpers import IMPORTS, Limited, cards, get, on, python, run
from cluster.tenants import GiB, MiB

import rayquota

CONTEXT = 300 * MiB
NAMINGS = {
    "unset": lambda uuids: {},
    "reordered indices": lambda uuids: {"CUDA_VISIBLE_DEVICES": "1,0"},
    "whole and short UUIDs": lambda uuids: {"CUDA_VISIBLE_DEVICES": f"{uuids[1]},{uuids[0][:12]}"},
    "PCI order": lambda uuids: {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
}


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(gpus="2x48GiB", cuda_order=[1, 0], env=IMPORTS) as started:
        yield started


def assert_ledger_matches_the_books(node, expected):
    ledger = cards()
    for index, uuid in enumerate(node.simulator.uuids):
        assert ledger[uuid]["used"] == node.simulator.used(index) == expected.get(uuid, 0)


@pytest.mark.parametrize("naming", NAMINGS)
def test_two_ranks_that_both_use_cuda_0(cluster, keep, naming):
    node = cluster.add_node(
        "2x48GiB", cuda_order=[1, 0], env=lambda uuids: {**IMPORTS, **NAMINGS[naming](uuids)}
    )
    first, second = (keep(Limited.options(gpu_memory="25GiB", **on(node)).remote()) for _ in "12")

    (granted,) = run(first, tenants.limits)
    assert run(first, tenants.nvml_total, granted) == 25 * GiB  # NVML starts before CUDA here,
    assert run(first, tenants.take, 23 * GiB) and run(second, tenants.take, 22 * GiB)
    other = run(second, tenants.card)
    assert run(second, tenants.nvml_total, other) == 25 * GiB  # and after it here.

    assert run(first, tenants.card) == granted != other
    assert run(first, tenants.take, 72 * MiB)
    assert_ledger_matches_the_books(
        node, {granted: 23 * GiB + 72 * MiB + CONTEXT, other: 22 * GiB + CONTEXT}
    )


def test_the_quota_stays_with_its_card_when_the_actor_widens_its_view(cluster, keep):
    node = cluster.nodes[0]
    actor = keep(Limited.options(**on(node)).remote())
    (granted,) = run(actor, tenants.limits)
    (other,) = set(node.simulator.uuids) - {granted}
    assert run(actor, os.getpid) not in node.simulator.initialized_pids()

    run(actor, lambda: os.environ.update(CUDA_VISIBLE_DEVICES=f"{other},{granted}"))
    assert not run(actor, tenants.take, GiB, 0)
    assert run(actor, tenants.take, GiB, 1)
    assert_ledger_matches_the_books(node, {granted: GiB + CONTEXT})


def test_a_module_that_starts_cuda_on_import_is_already_limited(cluster, keep):
    node = cluster.nodes[0]
    engine = keep(rayquota.remote(gpu_memory="4GiB", **on(node))(starts_cuda.Engine).remote())
    assert get(engine.at_import.remote()) == (True, [True, False])
    assert_ledger_matches_the_books(node, {run(engine, tenants.card): GiB + CONTEXT})


IN_A_NAMESPACE = """
import os, rayquota
from cluster import tenants
from cluster.helpers import *
assert os.getpid() == 1
with rayquota.testing.cluster(gpus="2x48GiB", cuda_order=[1, 0], nvml_pids="host"):
    ranks = [Limited.options(gpu_memory="25GiB").remote() for _ in range(2)]
    assert all(run(rank, tenants.take, 23 << 30) for rank in ranks)
    assert not run(ranks[0], tenants.take, 2 << 30)
    print(*(card["used"] >> 30 for card in cards().values()))
"""


def test_in_a_pid_namespace_where_nvml_shows_other_pids():
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this machine doesn't allow PID namespaces")
    assert python("-c", IN_A_NAMESPACE, prefix=unshare).stdout.splitlines()[-1] == "23 23"
