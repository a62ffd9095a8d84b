"""Which nodes' cards can hold a size, and the Ray options that ask for it."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray.util import placement_group_table
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from rayquota import cards
from rayquota.cluster import environment, private, shares
from rayquota.cluster.nodes import NODE_LABEL, Node, ensure_connected, live_nodes, on_nodes
from rayquota.errors import CardError, RayquotaError, SizeError
from rayquota.sizes import format_size, largest_within, parse_size

_REPROBE_SECONDS = 60
_NARROWING = ("accelerator_type", "resources", "memory", "label_selector", "scheduling_strategy")

_log = logging.getLogger("rayquota")
_capacities: dict[str, int] = {}
_failures: dict[str, tuple[float, Exception]] = {}


@dataclass(frozen=True)
class Site:
    """A node whose cards can hold the size, and the fraction of one that it takes there."""

    node: Node
    fraction: float


@dataclass(frozen=True)
class Plan:
    """Where a size can go."""

    limit: int
    fraction: float  # Enough on the smallest cards that fit, and so on any others.
    sites: list[Site]  # Smallest cards first.
    unfit: list[str]  # The ids of nodes whose cards are too small, or couldn't be read.

    def selector(self, theirs: Mapping[str, str] | None, fraction: float) -> dict[str, str]:
        """The caller's label selector, narrowed to the nodes where `fraction` is enough.

        It names the nodes to avoid, so that the autoscaler can still add one.
        """
        selector = dict(theirs or {})
        avoid = self.unfit + [site.node.id for site in self.sites if site.fraction > fraction]
        if avoid and NODE_LABEL in selector:
            allowed = [site.node.id for site in self.sites if site.node.id not in avoid]
            selector[NODE_LABEL] = f"in({','.join(allowed)})"
        elif avoid:
            selector[NODE_LABEL] = f"!in({','.join(avoid)})"
        return selector

    def options(self, theirs: Mapping[str, Any], **marks: Any) -> dict[str, Any]:
        """The caller's Ray options, with the fraction and the quota added."""
        runtime_env = environment.worker_env(theirs.get("runtime_env"), limit=self.limit, **marks)
        merged = {**theirs, "num_gpus": self.fraction, "runtime_env": runtime_env}
        selector = self.selector(theirs.get("label_selector"), self.fraction)
        if selector and not _is_placed(theirs):
            merged["label_selector"] = selector
        return merged


def options(
    gpu_memory: int | str, *, card_memory: int | str | None = None, **ray_options: Any
) -> dict[str, Any]:
    """Ray options that give an actor or task a quota: `Theirs.options(**options("20GiB"))`.

    The result is a plain dict, which also suits Serve's `ray_actor_options` and Data's
    `map_batches`. Each actor or task that is given it gets a quota of its own.

    It needs the cards' capacity. So without `card_memory` it starts or joins a cluster, as
    `.remote()` does: call `ray.init` first.

    Args:
        gpu_memory: The limit, such as "20GiB", including the CUDA context.
        card_memory: The capacity of the cards that the autoscaler will add, if the cluster has
            none big enough yet, or only larger ones.
        **ray_options: Other Ray options to merge in, such as `num_cpus` or `runtime_env`.
    """
    check_options(ray_options)
    return plan(gpu_memory, ray_options, card_memory).options(ray_options)


def check_options(ray_options: Mapping[str, Any]) -> None:
    if ray_options.get("num_gpus") is not None:
        raise RayquotaError(
            "num_gpus can't be given beside gpu_memory: rayquota works out the fraction of a card "
            "from the size. Remove num_gpus."
        )


def plan(
    gpu_memory: int | str, ray_options: Mapping[str, Any], card_memory: int | str | None = None
) -> Plan:
    """Find where a size can go, among the nodes that these options allow, or raise."""
    limit = parse_size(gpu_memory)
    expected = None if card_memory is None else parse_size(card_memory)
    if expected is None:
        ensure_connected()
    nodes = _allowed_nodes(ray_options) if ray.is_initialized() else []
    _probe(nodes)

    known = {node.id: _capacities[node.id] for node in nodes if node.id in _capacities}
    fitting = sorted((n for n in nodes if known.get(n.id, 0) >= limit), key=lambda n: known[n.id])
    sites = [Site(node, shares.fraction_for(limit, known[node.id])) for node in fitting]
    unfit = [node.id for node in nodes if known.get(node.id, 0) < limit]
    fractions = [site.fraction for site in sites]
    if expected and expected >= limit:
        fractions.append(shares.fraction_for(limit, expected))
    if fractions:
        return Plan(limit, max(fractions), sites, unfit)

    unread = [_failures[node.id][1] for node in nodes if node.id not in known]
    if largest := max([*known.values(), expected or 0]):
        raise SizeError(
            f"No card can hold {format_size(limit)}: the largest that fits is "
            f"{largest_within(largest)} ({largest} bytes)." + "".join(f" {why}" for why in unread)
        )
    narrowed = [f"{name}={ray_options[name]!r}" for name in _NARROWING if ray_options.get(name)]
    raise CardError(
        " ".join(map(str, unread))
        or f"No node has a GPU{' and suits ' * bool(narrowed)}{', '.join(narrowed)}. If the "
        'autoscaler will add one, give its cards\' capacity, such as card_memory="79GiB".'
    )


def node_resources(ray_options: Mapping[str, Any]) -> dict[str, float]:
    """What these options ask of a node, besides CPUs and GPUs."""
    resources = dict(ray_options.get("resources") or {})
    if memory := ray_options.get("memory"):
        resources["memory"] = int(memory)
    if accelerator := ray_options.get("accelerator_type"):
        resources[f"accelerator_type:{accelerator}"] = 0.001
    return resources


def with_room(sites: list[Site], resources: Mapping[str, float]) -> list[Site]:
    """The sites worth asking. Ray reports only each node's sum, so a card may still lack room."""
    free = private.free_resources()
    return [
        site
        for site in sites
        if all(
            free.get(site.node.id, site.node.resources).get(name, 0) >= amount
            for name, amount in {**resources, "GPU": site.fraction}.items()
        )
    ]


def _is_placed(ray_options: Mapping[str, Any]) -> bool:
    """Whether the caller's strategy has already chosen the nodes."""
    return _chosen_nodes(ray_options.get("scheduling_strategy")) is not None


def _chosen_nodes(strategy: Any) -> set[str] | None:
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        return {strategy.node_id}
    if isinstance(strategy, PlacementGroupSchedulingStrategy) and strategy.placement_group:
        placed = placement_group_table(strategy.placement_group)["bundles_to_node_id"]
        index = strategy.placement_group_bundle_index
        return {node for bundle, node in placed.items() if node and index in (-1, bundle)} or None
    return None


def _allowed_nodes(ray_options: Mapping[str, Any]) -> list[Node]:
    chosen = _chosen_nodes(ray_options.get("scheduling_strategy"))
    needed = node_resources(ray_options)
    # With fallbacks, Ray may set the selector aside.
    selector = {} if ray_options.get("fallback_strategy") else ray_options.get("label_selector")
    return [
        node
        for node in live_nodes()
        if node.gpus
        and (chosen is None or node.id in chosen)
        and all(node.resources.get(name, 0) >= amount for name, amount in needed.items())
        and all(_matches(node.labels.get(key), rule) for key, rule in (selector or {}).items())
    ]


def _matches(label: str | None, rule: str) -> bool:
    """Ray's label selectors: `a`, `in(a, b)`, and either after `!`."""
    if rule.startswith("!"):
        return not _matches(label, rule[1:])
    values = rule[3:-1].split(",") if rule.startswith("in(") else [rule]
    return label in [value.strip() for value in values]


def _probe(nodes: list[Node]) -> None:
    now = time.monotonic()
    retry_at = {node: when for node, (when, _) in _failures.items()}
    new = [n for n in nodes if n.id not in _capacities and retry_at.get(n.id, now) <= now]
    for node, result in zip(new, on_nodes(new, _capacity) if new else [], strict=True):
        if isinstance(result, Exception):
            _failures[node.id] = (now + _REPROBE_SECONDS, result)
            _log.warning("rayquota will place nothing on node %s: %s", node.name, result)
        else:
            _capacities[node.id] = result


def _capacity() -> int:
    """The capacity of this node's smallest card, since Ray can't be told which one to assign."""
    here = ray.get_runtime_context().get_node_id()
    count = next(node.gpus for node in live_nodes() if node.id == here)
    ids = private.node_gpu_ids() or [str(index) for index in range(count)]
    return min(card.capacity for card in cards.resolve(ids[:count]))
