"""Checks of a quota's record against the simulator's own books."""

from harness import GiB


def named(quotas, name):
    (quota,) = (quota for quota in quotas if quota["name"] == name)
    return quota


def ranks_of(quota):
    """The members that hold memory, by the one card that each holds it on."""
    holders = [member for member in quota["members"] if member["cards"]]
    assert all(len(member["cards"]) == 1 for member in holders), holders
    ranks = {member["cards"][0]["uuid"]: member for member in holders}
    assert len(ranks) == len(holders), "two ranks share a card"
    return ranks


def assert_a_rank_fills_each_card(quota, simulator, limit):
    ranks = ranks_of(quota)
    assert ranks.keys() == set(simulator.uuids)
    for index, uuid in enumerate(simulator.uuids):
        charge = ranks[uuid]["cards"][0]["used"]
        assert charge == simulator.processes(index)[ranks[uuid]["pid"]]
        assert limit - 2 * GiB < charge <= limit
