"""Reach every node of a Ray cluster."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayquota.cluster import environment, private
from rayquota.errors import RayquotaError

T = TypeVar("T")

NODE_LABEL = "ray.io/node-id"

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 120


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: dict[str, float]
    labels: dict[str, str]

    @property
    def gpus(self) -> int:
        return int(self.resources.get("GPU", 0))


def live_nodes() -> list[Node]:
    """The cluster's nodes, named by host, with part of the id where a host has several."""
    records = [record for record in ray.nodes() if record["Alive"]]  # type: ignore[no-untyped-call]
    hosts = Counter(record["NodeManagerHostname"] for record in records)
    nodes = []
    for record in records:
        host, node = record["NodeManagerHostname"], record["NodeID"]
        name = host if hosts[host] == 1 else f"{host} ({node[:8]})"
        nodes.append(Node(node, name, record["Resources"], record["Labels"]))
    return sorted(nodes, key=lambda node: node.name)


def ensure_connected() -> None:
    """Start or join a cluster if need be, as Ray's own calls do."""
    if not ray.is_initialized():
        ray.init()


@contextlib.contextmanager
def connect(address: str) -> Iterator[None]:
    """Join the cluster at an address (`HOST:PORT`, `auto` or `ray://…`) for the block."""
    try:
        # Ray itself would go on trying for minutes.
        target = urlsplit(address if "://" in address else f"//{private.resolve_address(address)}")
        if target.scheme not in ("", "ray"):
            raise ValueError("give the head node's HOST:PORT, not the dashboard's address")
        socket.create_connection((target.hostname, target.port or 10001), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise RayquotaError(f"Can't reach a Ray cluster at {address!r}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def on_every_node(function: Callable[[], T]) -> dict[str, T | Exception]:
    """Call a function on every node, outside any quota. Maps node names to results or errors."""
    nodes = live_nodes()
    return {
        node.name: result for node, result in zip(nodes, on_nodes(nodes, function), strict=True)
    }


def on_nodes(nodes: Sequence[Node], function: Callable[[], T]) -> list[T | Exception]:
    options = environment.unhooked()
    calls = [
        _call.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False), **options
        ).remote(function)
        for node in nodes
    ]
    if calls:
        ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
    return [_outcome(node, call) for node, call in zip(nodes, calls, strict=True)]


def _call_seeing_every_card(function: Callable[[], T]) -> T:
    """Undo the empty CUDA_VISIBLE_DEVICES that some Rays give a task with no GPU."""
    if ids := private.node_gpu_ids():
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(ids)
    else:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    return function()


_call: Any = ray.remote(num_cpus=0)(_call_seeing_every_card)


def _outcome(node: Node, call: Any) -> Any:
    try:
        return ray.get(call, timeout=0)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(call)
        return RayquotaError(f"Node {node.name} didn't answer in {_ANSWER_SECONDS} s.")
    except ray.exceptions.RayError as error:
        if "No module named 'rayquota'" in str(error):
            return RayquotaError(
                f"rayquota isn't installed on node {node.name}. Install it into the Python that "
                "runs Ray there."
            )
        return getattr(error, "cause", error)
