"""Placement by bytes on a mix of cards, from a head node that has no GPU."""

import random
from collections import Counter

import pytest
import ray
from cluster import tenants
from cluster.helpers import IMPORTS, Limited, Plain, cards, get, node_of, on, run
from cluster.tenants import GiB
from harness import eventually

import rayquota
from rayquota.cluster import shares

SIZES = [24, 48, 80]


@pytest.fixture(scope="module")
def cluster():
    gpus = [None, *(f"2x{size}GiB" for size in SIZES)]
    with rayquota.testing.cluster(gpus=gpus, cpus=32, env=IMPORTS) as started:
        yield started


def occupy(node, *fractions):
    """Take fractions of a node's cards in Ray, with no process."""
    groups = []
    for fraction in fractions:
        selector = [on(node)["label_selector"]]
        groups.append(ray.util.placement_group([{"GPU": fraction}], bundle_label_selector=selector))
        assert groups[-1].wait(60)
    return groups


def release(groups):
    for group in groups:
        ray.util.remove_placement_group(group)


def test_the_smallest_card_that_fits_is_preferred_and_larger_ones_are_shared_fairly(cluster, keep):
    _, _, medium, large = cluster.nodes
    actors = [keep(Limited.options(gpu_memory="40GiB").remote()) for _ in range(6)]
    assert [node_of(actor) for actor in actors] == [medium.id] * 2 + [large.id] * 4
    assert get([actor.run.remote(tenants.total) for actor in actors]) == [40 * GiB] * 6

    ray.kill(actors[-1])
    assert node_of(keep(Limited.options(gpu_memory="40GiB").remote())) == large.id


def test_a_dict_excludes_smaller_cards_and_accelerator_type_chooses(cluster, keep):
    _, small, _, large = cluster.nodes
    options = rayquota.options("30GiB")
    assert options["num_gpus"] == 0.625
    assert node_of(keep(Plain.options(**options).remote())) != small.id

    assert rayquota.options("20GiB", accelerator_type="SIM80G")["num_gpus"] == 0.25
    assert node_of(keep(Limited.options(accelerator_type="SIM80G").remote())) == large.id


def test_a_size_that_no_card_holds_fails_at_once_naming_the_largest(cluster):
    with pytest.raises(rayquota.SizeError, match=f"{80 * GiB} bytes"):
        Limited.options(gpu_memory="81GiB").remote()
    with pytest.raises(rayquota.SizeError, match=f"{24 * GiB} bytes"):
        rayquota.options("25GiB", accelerator_type="SIM24G")
    with pytest.raises(rayquota.CardError, match="card_memory"):
        rayquota.options("1GiB", **on(cluster.nodes[0]))


@pytest.mark.parametrize("room", ["at once", "later"])
def test_fragments_on_one_node_do_not_strand_an_actor(cluster, keep, room):
    _, _, medium, large = cluster.nodes
    held = occupy(medium, 0.55, 0.55) + occupy(large, 1, 0.3)  # Free: .45 + .45, and .7
    last = occupy(large, 0.7) if room == "later" else []
    actor = keep(Limited.options(gpu_memory="30GiB").remote())
    release(last)
    assert node_of(actor) == large.id
    release(held)


def test_200_random_starts_and_stops_beside_plain_actors(cluster, keep):
    rng = random.Random(4)
    capacity = {
        (node.id, str(index)): size
        for node in cluster.nodes[1:]
        for index, size in enumerate(node.simulator.capacities)
    }
    running = {}  # Each actor's card and share of it, in Ray's units.

    def report():
        context = ray.get_runtime_context()
        card = context.get_node_id(), context.get_accelerator_ids()["GPU"][0]
        share = round(context.get_assigned_resources()["GPU"] * shares.UNITS)
        return card, share, tenants.limits()

    def taken():
        return sum((Counter({card: share}) for card, share in running.values()), Counter())

    def has_room(size):
        return any(
            size <= total and shares.fraction_for(size, total) <= 1 - taken()[card] / shares.UNITS
            for card, total in capacity.items()
        )

    def ray_has_caught_up():
        free = len(capacity) - taken().total() / shares.UNITS
        return ray.available_resources().get("GPU", 0) == pytest.approx(free, abs=0.01)

    for _ in range(200):
        size = rng.choice([2, 5, 11, 20, 23, 35, 47, 70]) * GiB
        if running and (not has_room(size) or rng.random() < 0.45):
            ray.kill(actor := rng.choice(list(running)))
            del running[actor]
            continue
        eventually(ray_has_caught_up)
        if rng.random() < 0.15 and all(share < 9000 for share in taken().values()):
            actor = keep(Plain.options(num_gpus=0.1).remote())
            size = None
        else:
            actor = keep(Limited.options(gpu_memory=size).remote())
        card, share, limits = run(actor, report)  # Some card has room, so this mustn't wait.
        running[actor] = card, share
        if size:
            assert list(limits.values()) == [size]
            assert shares.bytes_of(share / shares.UNITS, capacity[card]) >= size
            assert run(actor, tenants.take, size - GiB) and not run(actor, tenants.take, GiB)
        assert all(card["promised"] <= card["capacity"] for card in cards().values())
