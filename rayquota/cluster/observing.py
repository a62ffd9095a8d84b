"""Collect what `rayquota run --observe` saw on other nodes, each of which has its own ledger."""

from __future__ import annotations

import functools
import json
import os
import socket
from urllib.parse import urlsplit

from rayquota import ledger, quota, records
from rayquota.cluster.environment import JOB_QUOTA
from rayquota.errors import RayquotaError
from rayquota.records import QuotaRecord

_SUFFIX = ".clusters"
_CONNECT_SECONDS = 5


def remember_cluster() -> None:
    """In a driver that has just connected: leave its cluster's address for the report."""
    job = json.loads(os.environ.get(JOB_QUOTA) or "{}")
    observing = job.get("kind") == "run" and not job.get("limit") and not job.get("fractions")
    if not observing or not (path := quota.current()):
        return
    import ray

    nodes = sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]
    with ledger.explaining_failure(), open(path + _SUFFIX, "a") as file:
        print(ray.get_runtime_context().gcs_address, nodes, file=file)


def on_other_nodes(record: QuotaRecord) -> tuple[dict[str, QuotaRecord], list[str]]:
    """The quota's record on each other node that it reached, and what couldn't be read."""
    path = _path(record["id"]) + _SUFFIX
    if not os.path.exists(path):
        return {}, []
    with open(path) as file:
        clusters = dict(line.split() for line in file)
    os.unlink(path)

    found, problems = {}, []
    for address, nodes in clusters.items():
        try:
            parts = _collect(address, record["id"])
        except (OSError, RayquotaError) as error:
            if nodes != "1":  # else the command started its own Ray, which has ended with it
                problems.append(f"This leaves out the other nodes of {address}: {error}")
            continue
        for node, part in parts.items():
            if isinstance(part, Exception):
                problems.append(f"This leaves out node {node}: {part}")
            elif part and part["created"] != record["created"]:
                found[node] = part
    return found, problems


def _collect(address: str, identity: str) -> dict[str, QuotaRecord | Exception | None]:
    target = urlsplit(f"//{address}")  # Importing Ray takes seconds, so first see if it is there.
    socket.create_connection((target.hostname, target.port or 0), _CONNECT_SECONDS).close()

    from rayquota.cluster import nodes

    with nodes.connect(address):
        return nodes.on_every_node(functools.partial(_read, identity))


def _path(identity: str) -> str:
    return os.path.join(ledger.location(), f"{identity}.quota")


def _read(identity: str) -> QuotaRecord | None:
    return records.read(_path(identity)) if os.path.exists(_path(identity)) else None
