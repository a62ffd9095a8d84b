"""Make Ray put a placement group's bundles on distinct cards.

Ray gives a fraction to the card that it fits most tightly, so small bundles pile up on one card.
To spread them, take a *seat* of the right fraction, fill the rest of its card, and repeat. With
the seats given back, each of those cards has room for exactly one bundle and is the tightest fit.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayquota.cluster import environment, private
from rayquota.cluster.nodes import NODE_LABEL
from rayquota.cluster.placement import Site, with_room
from rayquota.cluster.reservations import Reservation
from rayquota.cluster.shares import UNITS

_TURN = "rayquota/turn"
_TURN_SECONDS = 20
_PROBE_SECONDS = 60
_SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Seat:
    """A bundle of a group: its node and fraction, and Ray's id for its card."""

    site: Site
    card: str


@dataclass
class Seating:
    """Attempts to reserve `ranks` bundles on distinct cards."""

    reservation: Reservation
    sites: list[Site]
    ranks: int
    cpus: float
    same_node: bool
    most_found: int = 0

    def attempt(self, suffix: str) -> tuple[PlacementGroup, list[Seat]] | None:
        """The placement group and its seats, or None with nothing held if there is no room now."""
        held: list[tuple[Site, PlacementGroup]] = []
        sites = with_room(self.sites, {"CPU": self.cpus})
        for site in sites:
            if self.most_on(site) >= self.ranks:
                held = self._take_seats(site, self.ranks)
                if len(held) == self.ranks:
                    break
                self.most_found = max(self.most_found, len(held))
                held = []
                self.reservation.release_all()
        if not held and not self.same_node and len(sites) > 1:
            for site in sites:
                held += self._take_seats(site, min(self.ranks - len(held), self.most_on(site)))
        self.most_found = max(self.most_found, len(held))
        found = self._exchange(held, suffix) if len(held) == self.ranks else None
        self.reservation.release_all(but=found[0] if found else None)
        return found

    def most_on(self, site: Site) -> int:
        """How many ranks this node could hold if it were idle."""
        by_cpu = site.node.resources.get("CPU", 0) / self.cpus if self.cpus else site.node.gpus
        return min(site.node.gpus, int(by_cpu))

    def _take_seats(self, site: Site, count: int) -> list[tuple[Site, PlacementGroup]]:
        seats: dict[str, PlacementGroup] = {}
        while len(seats) < count:
            seat = self.reservation.reserve_on(
                site.node.id, {"GPU": site.fraction, "CPU": self.cpus}
            )
            if seat is None:
                break
            (card,) = _cards_of(seat)
            if card in seats:  # Someone has freed room on a card that was full.
                self.reservation.release(seat)
                if not self._fill(site, card):
                    break
            else:
                seats[card] = seat
                if len(seats) < count:
                    self._fill(site, card)
        return [(site, seat) for seat in seats.values()]

    def _fill(self, site: Site, card: str) -> bool:
        """Leave the card less than one seat's room. Returns whether it took anything.

        The card is the tightest fit for a seat, so any filler at least that big goes to it if it
        can. The first filler suits a card that was empty, and the others are a binary search.
        """
        seat = round(site.fraction * UNITS)
        rest = UNITS - seat
        if rest < seat:
            return False
        halves = [seat << shift for shift in reversed(range((rest // seat).bit_length()))]
        filled = False
        for units in dict.fromkeys([rest, *halves]):
            # Half a unit more survives Ray's truncation.
            filler = self.reservation.reserve_on(site.node.id, {"GPU": (units + 0.5) / UNITS})
            if filler and _cards_of(filler) != [card]:
                self.reservation.release(filler)
            elif filler:
                filled = True
                if units == rest:
                    break
        return filled

    def _exchange(
        self, held: list[tuple[Site, PlacementGroup]], suffix: str
    ) -> tuple[PlacementGroup, list[Seat]] | None:
        """Swap the seats for one placement group, and check that no one slipped in between."""
        sites = [site for site, _ in held]
        self.reservation.release(*(seat for _, seat in held))
        group = self.reservation.reserve(
            [{"GPU": site.fraction, "CPU": self.cpus} for site in sites],
            [{NODE_LABEL: site.node.id} for site in sites],
            suffix=suffix,
        )
        if not group.wait(_SETTLE_SECONDS):
            return None
        seats = [Seat(site, card) for site, card in zip(sites, _cards_of(group), strict=True)]
        distinct = {(seat.site.node.id, seat.card) for seat in seats}
        return (group, seats) if len(distinct) == len(seats) else None


@ray.remote(num_cpus=0, max_calls=0)
def _assigned_card() -> str:
    return str(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])


def _cards_of(group: PlacementGroup) -> list[str]:
    """Ask each bundle for its card. One at a time, so that one worker can serve them all."""
    options = {"num_gpus": 1 / UNITS, **environment.unhooked()}
    return [
        ray.get(
            _assigned_card.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index), **options
            ).remote(),
            timeout=_PROBE_SECONDS,
        )
        for index in range(group.bundle_count)
    ]


@contextlib.contextmanager
def turn(reservation: Reservation, deadline: float) -> Iterator[None]:
    """Wait for other groups that are forming, since two at once would take each other's seats.

    Only speed depends on it, so a holder that has ended or stalled is passed over.
    """
    holder, since = None, time.monotonic()
    while not private.store_put(_TURN, reservation.key, overwrite=False):
        now = time.monotonic()
        if (current := private.store_get(_TURN)) != holder:
            holder, since = current, now
        if now > min(deadline, since + _TURN_SECONDS) or (holder and not private.store_get(holder)):
            private.store_put(_TURN, reservation.key)
            break
        time.sleep(0.05)
    try:
        yield
    finally:
        private.store_delete(_TURN)
