"""Steer a waiting placement group past nodes whose free fractions only add up to enough.

Older Rays, such as 2.52, choose a node by that sum, fail there, and choose the same node again,
however much room another node has. Briefly taking the fragments makes them look elsewhere.
"""

from __future__ import annotations

from collections.abc import Mapping

from ray.util.placement_group import PlacementGroup

from rayquota.cluster.reservations import Reservation
from rayquota.cluster.shares import UNITS

_RETRY_SECONDS = 2  # Ray tries a waiting group again at least once a second.


def steer(waiting: PlacementGroup, free: Mapping[str, float]) -> None:
    """Get a one-bundle group placed, if a card has room on one of the nodes in `free`."""
    (bundle,) = waiting.bundle_specs
    reservation = Reservation()
    try:
        trials = {node: reservation.reserve_on(node, bundle) for node in free}
        rooms = [trial for trial in trials.values() if trial]
        if not rooms:
            return
        for node in (node for node, trial in trials.items() if not trial):
            left, piece = free[node], bundle["GPU"] / 2
            while left >= bundle["GPU"] and piece >= 1 / UNITS:
                if reservation.reserve_on(node, {"GPU": piece}):
                    left -= piece - 1 / UNITS  # Ray rounds each piece down.
                else:
                    piece /= 2
        reservation.release(*rooms)
        waiting.wait(_RETRY_SECONDS)
    finally:
        reservation.cancel()
