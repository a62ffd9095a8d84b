"""The actor that removes a job's reservations once their owners have gone."""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

import ray
from ray.util import placement_group_table, remove_placement_group
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayquota.cluster import environment, private, reservations
from rayquota.cluster.nodes import live_nodes

_PAUSE_SECONDS = 0.2
_LINGER_SECONDS = 5
_log = logging.getLogger("rayquota")


def ensure_running() -> None:
    """Start this job's sweeper unless it has one, without waiting for it."""
    job = ray.get_runtime_context().get_job_id()
    # This node is the one that is sure to have rayquota.
    here = private.this_process()
    _sweeper.options(
        name=f"sweeper-{job}",
        namespace="rayquota",
        get_if_exists=True,
        lifetime="detached",
        scheduling_strategy=NodeAffinitySchedulingStrategy(here[0], soft=True) if here else None,
        **environment.unhooked(),
    ).remote(job)


class Sweeper:
    """Keeps no state that matters, so Ray can restart it anywhere. Exits after its job."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._records: dict[str, dict[str, Any]] = {}
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._run, args=[handle], daemon=True).start()

    def _run(self, handle: Any) -> None:
        last_needed = time.monotonic()
        while (started := time.monotonic()) < last_needed + _LINGER_SECONDS:
            try:
                needed = self._sweep() or not private.job_has_ended(self._job)
            except Exception:
                _log.exception("rayquota couldn't check its reservations, and will try again.")
                needed = True
            # However many reservations there are, spend at most a fifth of the time on them.
            time.sleep(max(_PAUSE_SECONDS, 4 * (time.monotonic() - started)))
            if needed:
                last_needed = time.monotonic()
        handle.__ray_terminate__.remote()

    def _sweep(self) -> bool:
        """Remove what has no owner. Returns whether there was anything to look at."""
        keys = private.store_keys(reservations.prefix(self._job))
        # A record changes only once, when it gains its group.
        settled = {key: record for key, record in self._records.items() if "group" in record}
        records = {key: settled.get(key) or private.store_get(key) for key in keys}
        self._records = {key: record for key, record in records.items() if record}
        live = {node.id for node in live_nodes()} if keys else set()
        for key, record in self._records.items():
            if self._is_over(record, live):
                self._remove(key, record)
        return bool(keys)

    def _is_over(self, record: dict[str, Any], live: set[str]) -> bool:
        if "actor" in record:
            state = private.actor_state(record["actor"])
            record["seen"] = record.get("seen") or state is not None
            if state is not None or record["seen"]:
                return state in ("DEAD", None)
            # Ray records an actor a moment after its handle exists, unless the creator dies first.
        if "nodes" in record:
            if lost := [name for node, name in record["nodes"].items() if node not in live]:
                private.tell_driver(lost_node_message(record["name"], lost))
                return True
            if placement_group_table(_by_id(record["group"])).get("state") in ("REMOVED", None):
                return True
        if record.get("process"):
            node, worker = record["process"]
            return node not in live or private.worker_is_dead(worker)
        return False

    def _remove(self, key: str, record: dict[str, Any]) -> None:
        if "group" in record:
            groups = [record["group"]]
        elif "group" in (private.store_get(key) or {}):
            return  # Its creator handed it over just before it ended.
        else:
            table = placement_group_table()
            groups = [group for group, entry in table.items() if entry["name"].startswith(key)]
        for group in groups:
            remove_placement_group(_by_id(group))
        private.store_delete(key)


def lost_node_message(group: str, nodes: list[str]) -> str:
    return (
        f"The rayquota group {group!r} has ended because it lost node {', '.join(nodes)}. "
        "A group is tied to its nodes: reserve a new one."
    )


def _by_id(group: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(group))


_sweeper: Any = ray.remote(num_cpus=0, max_restarts=-1)(Sweeper)
