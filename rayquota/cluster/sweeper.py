"""The actor that removes a job's reservations once their owners have gone.

A reservation's record has some of these fields:

    process   [node id, worker id]: it ends with that process, unless a live `actor` owns it
    group     its placement group's id, once it has settled on one
    actor     the id of the actor that it ends with
    choices   the ids of the nodes that it could take, if it had to wait
    nodes     {id: name} of the nodes that it can't outlive, with the `name` to report
"""

from __future__ import annotations

import logging
import threading
import time
from typing import Any

import ray
from ray.util import placement_group_table
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayquota.cluster import environment, fragments, private, reservations
from rayquota.cluster.nodes import live_nodes

_PAUSE_SECONDS = 0.2
_LONGEST_PAUSE_SECONDS = 2
_LINGER_SECONDS = 5
_LAST_REMOVED = "rayquota/last-removed"
_PATIENCE = 5  # How many attempts Ray gets at placing a group unaided.

_log = logging.getLogger("rayquota")


def new_reservation() -> reservations.Reservation:
    """A reservation, with this job's sweeper started if need be. Doesn't wait for the sweeper."""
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
    return reservations.Reservation()


def sweep_now() -> str | None:
    """Sweep this job from this process. Returns the key that any sweep removed last."""
    if private.this_process():
        Sweep(ray.get_runtime_context().get_job_id()).remove_ownerless()
    key: str | None = private.store_get(_LAST_REMOVED)
    return key


class Sweep:
    """A job's reservations, as last read."""

    def __init__(self, job: str) -> None:
        self._job = job
        self.records: dict[str, dict[str, Any]] = {}

    def remove_ownerless(self) -> None:
        keys = private.store_keys(reservations.prefix(self._job))
        # A record changes only once, when it gains its group.
        settled = {key: record for key, record in self.records.items() if "group" in record}
        records = {key: settled.get(key) or private.store_get(key) for key in keys}
        self.records = {key: record for key, record in records.items() if record}
        live = {node.id for node in live_nodes()} if keys else set()
        for key, record in self.records.items():
            if _is_over(record, live):
                _remove(key, record)

    def help_the_waiting(self) -> None:
        for record in self.records.values():
            if not record.get("choices"):
                continue
            group = _by_id(record["group"])
            entry = placement_group_table(group)
            if entry.get("state") != "PENDING":
                del record["choices"]
            elif entry["stats"]["scheduling_attempt"] > _PATIENCE:
                sums = {n: free.get("GPU", 0) for n, free in private.free_resources().items()}
                needed = entry["bundles"][0]["GPU"]
                free = {n: sums[n] for n in record["choices"] if sums.get(n, 0) >= needed}
                if len(free) > 1 and free != record.get("tried"):
                    record["tried"] = free
                    fragments.steer(group, free)


def _is_over(record: dict[str, Any], live: set[str]) -> bool:
    if "actor" in record:
        state = private.actor_state(record["actor"])
        record["seen"] = record.get("seen") or state is not None
        if record["seen"]:
            return state in ("DEAD", None)
        # Ray records an actor a moment after its handle exists, unless the creator dies first.
    if "nodes" in record:
        if placement_group_table(_by_id(record["group"])).get("state") in ("REMOVED", None):
            return True
        if lost := [name for node, name in record["nodes"].items() if node not in live]:
            private.tell_driver(lost_node_message(record["name"], lost))
            return True
    if record.get("process"):
        node, worker = record["process"]
        return node not in live or private.worker_is_dead(worker)
    return False


def _remove(key: str, record: dict[str, Any]) -> None:
    if "group" in record:
        groups = [record["group"]]
    elif "group" in (private.store_get(key) or {}):
        return  # Its creator handed it over just before it ended.
    else:
        table = placement_group_table()
        groups = [group for group, entry in table.items() if entry["name"].startswith(key)]
    for group in groups:
        reservations.remove(_by_id(group))
    private.store_put(_LAST_REMOVED, key)
    private.store_delete(key)


def lost_node_message(group: str, nodes: list[str]) -> str:
    return (
        f"The rayquota group {group!r} has ended because it lost node {', '.join(nodes)}. "
        "A group is tied to its nodes: reserve a new one."
    )


def _by_id(group: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID.from_hex(group))


class Sweeper:
    """Keeps no state that matters, so Ray can restart it anywhere. Exits after its job."""

    def __init__(self, job: str) -> None:
        handle = ray.get_runtime_context().current_actor
        threading.Thread(target=self._run, args=[job, handle], daemon=True).start()

    def _run(self, job: str, handle: Any) -> None:
        sweep = Sweep(job)
        last_needed = time.monotonic()
        while (started := time.monotonic()) < last_needed + _LINGER_SECONDS:
            try:
                sweep.remove_ownerless()
                sweep.help_the_waiting()
                needed = bool(sweep.records) or not private.job_has_ended(job)
            except Exception:
                _log.exception("rayquota couldn't check its reservations, and will try again.")
                needed = True
            # The more reservations there are, the less often it asks Ray about each.
            pause = 4 * (time.monotonic() - started)
            time.sleep(min(max(pause, _PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
            if needed:
                last_needed = time.monotonic()
        handle.__ray_terminate__.remote()


_sweeper: Any = ray.remote(num_cpus=0, max_restarts=-1)(Sweeper)
