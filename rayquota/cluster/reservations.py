"""Placement groups that are given back however their user ends.

Ray removes a placement group only when its job ends. So each reservation is written to the
cluster's key-value store before anything is reserved, with what it should outlast, and one
sweeper per job removes those whose owner has gone.
"""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import get_current_placement_group, placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup, placement_group

from rayquota.cluster import private
from rayquota.cluster.nodes import NODE_LABEL

_GROUP_MARK = " group "
_VERDICT_SECONDS = 5
_REFUSED = ("NO_RESOURCES", "INFEASIBLE", "FAILED_TO_COMMIT_RESOURCES")


class Reservation:
    """Placement groups that last as long as the creating process, until given to another owner."""

    def __init__(self) -> None:
        self._held: set[PlacementGroup] = set()
        self.key = f"{prefix(ray.get_runtime_context().get_job_id())}{uuid.uuid4().hex}"
        private.store_put(self.key, {"process": private.this_process()})

    def reserve(
        self,
        bundles: Sequence[Mapping[str, float]],
        selectors: Sequence[Mapping[str, str]],
        *,
        suffix: str | None = None,
        **arguments: Any,
    ) -> PlacementGroup:
        """Ask for a placement group, without waiting for it."""
        group: PlacementGroup = placement_group(
            [{name: amount for name, amount in bundle.items() if amount} for bundle in bundles],
            name=self.key + (suffix or f" {uuid.uuid4().hex}"),
            bundle_label_selector=[dict(selector) for selector in selectors],
            **arguments,
        )
        self._held.add(group)
        return group

    def reserve_now(self, *args: Any, **kwargs: Any) -> PlacementGroup | None:
        """Like `reserve`, but only if Ray finds room at its first attempt."""
        group = self.reserve(*args, **kwargs)
        if _await_verdict(group):
            return group
        self.release(group)
        return None

    def reserve_on(self, node: str, bundle: Mapping[str, float]) -> PlacementGroup | None:
        """One bundle on this node, if it has room now."""
        return self.reserve_now([bundle], [{NODE_LABEL: node}])

    def release(self, *groups: PlacementGroup) -> None:
        for group in groups:
            remove(group)
            self._held.discard(group)

    def release_all(self, *, but: PlacementGroup | None = None) -> None:
        self.release(*(self._held - {but}))

    def hand_over(self, group: PlacementGroup, **owner: Any) -> None:
        """Keep this one group for as long as `owner`, whose fields the sweeper reads."""
        self.release_all(but=group)
        private.store_put(self.key, {"group": group.id.hex(), **owner})

    def cancel(self) -> None:
        self.release_all()
        private.store_delete(self.key)


def _await_verdict(group: PlacementGroup) -> bool:
    """Wait until Ray has placed the group, or has tried and is resting. Returns if it is placed."""
    deadline = time.monotonic() + _VERDICT_SECONDS
    while (record := placement_group_table(group)).get("state") not in ("CREATED", "REMOVED", None):
        stats = record["stats"]
        resting = stats["scheduling_state"] in _REFUSED or (
            stats["scheduling_state"] == "QUEUED" and stats["scheduling_attempt"] > 1
        )
        if (resting and record["state"] != "PREPARED") or time.monotonic() > deadline:
            break
        time.sleep(0.001)
    return bool(record.get("state") == "CREATED")


def remove(group: PlacementGroup) -> None:
    """Remove a placement group, but not while Ray is placing it: its node would lose the bundle."""
    _await_verdict(group)
    remove_placement_group(group)


def prefix(job: str) -> str:
    """How the keys of a job's reservations, and the names of their placement groups, begin."""
    return f"rayquota/{job}/"


@dataclass(frozen=True)
class GroupQuota:
    """A group's quota. A placement group passes its workers nothing but its name."""

    key: str
    name: str
    limit: int


def group_suffix(name: str, limit: int) -> str:
    """The end of a placement group's name that makes its workers join a quota."""
    return _GROUP_MARK + json.dumps([name, limit, uuid.uuid4().hex[:8]])


def current_group() -> GroupQuota | None:
    """The quota of the group that this worker's actor or task was placed in, if any."""
    group = get_current_placement_group()
    if group is None:
        return None
    key, mark, fields = placement_group_table(group)["name"].partition(_GROUP_MARK)
    if not (mark and key.startswith("rayquota/")):
        return None
    name, limit, _ = json.loads(fields)
    return GroupQuota(group.id.hex(), name, limit)
