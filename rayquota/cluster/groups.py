"""Groups: ranks with one limit, reserved together on distinct cards."""

from __future__ import annotations

import inspect
import random
import socket
import time
from typing import TYPE_CHECKING, Any

import ray
from ray.util import placement_group_table
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayquota import cards
from rayquota.cluster import environment, placement, private, reservations, seating
from rayquota.cluster.decorator import Remote
from rayquota.cluster.nodes import live_nodes
from rayquota.cluster.sweeper import lost_node_message, new_reservation
from rayquota.errors import AdmissionError, RayquotaError
from rayquota.quota import Quota
from rayquota.sizes import format_size

if TYPE_CHECKING:
    from typing_extensions import Self

_KEEPER_SECONDS = 120


class Group:
    """Ranks reserved on distinct cards. Made by `rayquota.group`; close it to free them.

    Attributes:
        name: The quota's label.
        gpu_memory: The limit on each rank's card, in bytes.
        ranks: How many ranks there are.
        fraction: The `num_gpus` that an actor needs to take one rank's place.
        cpus_per_rank: The CPUs reserved with each rank.
    """

    def __init__(
        self,
        name: str,
        gpu_memory: int,
        cpus_per_rank: float,
        reserved: PlacementGroup,
        seats: list[seating.Seat],
        rendezvous: tuple[str, int],
    ) -> None:
        self.name = name
        self.gpu_memory = gpu_memory
        self.ranks = len(seats)
        self.fraction = min(seat.site.fraction for seat in seats)
        self.cpus_per_rank = cpus_per_rank
        self._reserved = reserved
        self._nodes = _node_names(seats)
        self._rendezvous = rendezvous

    @property
    def placement_group(self) -> PlacementGroup:
        """One bundle per rank, for an engine that creates its own actors.

        Everything placed in it shares the group's quota. It passes no variables to its actors, so
        this raises unless they will inherit rayquota's hook from this process.
        """
        self._check_alive()
        if not environment.inherited_variables().get(environment.HOOK):
            raise RayquotaError(
                "Actors that an engine puts in this placement group would run with no quota, "
                "because this job's workers don't load rayquota. Start the job with "
                "ray.init(runtime_env=rayquota.runtime_env()), or use group.launch."
            )
        return self._reserved

    def options(self, rank: int, **ray_options: Any) -> dict[str, Any]:
        """Ray options that make an actor one of the ranks, merged with the caller's own.

        It starts with `RANK`, `WORLD_SIZE`, `LOCAL_RANK`, `MASTER_ADDR` and `MASTER_PORT` set.
        """
        self._check_alive()
        return self._options(rank, ray_options)

    def launch(self, actor_class: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Start an actor for each rank, ready for `torch.distributed`, and return the handles.

        The class may be plain or decorated. The group's size replaces any `num_gpus` or
        `gpu_memory` that it was declared with.
        """
        self._check_alive()
        if isinstance(actor_class, Remote):
            declared = actor_class.ray_options()
        elif inspect.isclass(actor_class):
            actor_class, declared = ray.remote(actor_class), {}
        elif not hasattr(actor_class, "options"):
            raise RayquotaError(
                f"launch takes a class, not {actor_class!r}. To give a rank Ray options, use "
                "Theirs.options(**group.options(rank, **ray_options)).remote()."
            )
        else:
            declared = private.declared_options(actor_class)
        kept = {
            k: v for k, v in declared.items() if k in ("num_cpus", "runtime_env") and v is not None
        }
        return [
            actor_class.options(**self._options(rank, kept)).remote(*args, **kwargs)
            for rank in range(self.ranks)
        ]

    def close(self) -> None:
        """End the group's actors and free its cards."""
        if ray.is_initialized():
            reservations.remove(self._reserved)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rayquota group {self.name!r}: {self.ranks} x {format_size(self.gpu_memory)}>"

    def _options(self, rank: int, theirs: dict[str, Any]) -> dict[str, Any]:
        if rank not in range(self.ranks):
            raise RayquotaError(f"This group's ranks are 0 to {self.ranks - 1}, not {rank!r}.")
        placement.check_options(theirs)
        if "scheduling_strategy" in theirs:
            raise RayquotaError("A rank is placed by its group. Remove scheduling_strategy.")
        host, port = self._rendezvous
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_RANK": "0",  # Each rank sees only its own card.
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            **environment.variables_of(theirs.get("runtime_env")),
        }
        base = environment.with_variables(theirs.get("runtime_env"), variables)
        return {
            "num_cpus": self.cpus_per_rank,
            **theirs,
            "num_gpus": self.fraction,
            "runtime_env": environment.worker_env(base, rank=rank),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._reserved, rank),
        }

    def _check_alive(self) -> None:
        live = {node.id for node in live_nodes()}
        if lost := [name for node, name in self._nodes.items() if node not in live]:
            raise RayquotaError(lost_node_message(self.name, lost))
        if placement_group_table(self._reserved).get("state") != "CREATED":
            raise RayquotaError(f"The rayquota group {self.name!r} is closed.")


def group(
    gpu_memory: int | str,
    ranks: int,
    *,
    cpus_per_rank: float = 1,
    same_node: bool = False,
    timeout: float = 60,
    name: str = "group",
) -> Group:
    """Reserve `gpu_memory` on each of `ranks` distinct cards, or raise holding nothing.

        with rayquota.group("23GiB", ranks=2) as group:
            handles = group.launch(Worker)

    Args:
        gpu_memory: The limit on each card, including CUDA contexts.
        ranks: How many cards.
        cpus_per_rank: The CPUs to reserve beside each card.
        same_node: Require one node. Otherwise one node is only preferred.
        timeout: How many seconds to wait for room.
        name: The quota's label in `rayquota status`.
    """
    if not isinstance(ranks, int) or ranks < 1:
        raise RayquotaError(f"ranks must be a whole number, 1 or more, not {ranks!r}.")
    if cpus_per_rank < 0:
        raise RayquotaError(f"cpus_per_rank can't be negative, but is {cpus_per_rank!r}.")
    plan = placement.plan(gpu_memory, {})
    reservation = new_reservation()
    try:
        search = seating.Seating(reservation, plan.sites, ranks, cpus_per_rank, same_node)
        reserved, seats = _find_room(search, name, plan.limit, timeout)
        rendezvous = _promise(reserved, seats, name, plan.limit)
    except BaseException:
        reservation.cancel()
        raise
    # An actor's group ends with it. A task's worker may end while the group is still in use.
    in_actor = private.this_process() and ray.get_runtime_context().get_actor_id()
    owner = private.this_process() if in_actor else None
    reservation.hand_over(reserved, name=name, nodes=_node_names(seats), process=owner)
    return Group(name, plan.limit, cpus_per_rank, reserved, seats, rendezvous)


def _find_room(
    search: seating.Seating, name: str, limit: int, timeout: float
) -> tuple[PlacementGroup, list[seating.Seat]]:
    wanted = (
        f"{search.ranks} distinct cards{' on one node' * search.same_node} with "
        f"{format_size(limit)} and {search.cpus:g} CPU each"
    )
    per_node = [search.most_on(site) for site in search.sites]
    if (most := max(per_node) if search.same_node else sum(per_node)) < search.ranks:
        raise AdmissionError(f"The group needs {wanted}, but even idle this cluster has {most}.")

    deadline = time.monotonic() + timeout
    pause = 0.1
    while True:
        with seating.turn(search.reservation, deadline):
            if found := search.attempt(reservations.group_suffix(name, limit)):
                return found
        if (left := deadline - time.monotonic()) <= 0:
            raise AdmissionError(
                f"The group needs {wanted}, but in {timeout:g} s at most {search.most_found} had "
                "room. `rayquota status` and `ray status` show what holds the others."
            )
        # An attempt briefly blocks other work on the cards, so back off.
        time.sleep(min(random.uniform(pause, 2 * pause), left))
        pause = min(2 * pause, 1)


class Keeper:
    """Holds a group's promise on one node. It lives in the placement group, and so ends with it."""

    def promise(self, name: str, key: str, ids: list[str], limit: int) -> tuple[str, int]:
        """Promise the cards, and return an address where this node's ranks could meet."""
        limits = {card.uuid: limit for card in cards.resolve(ids)}
        self._quota = Quota(name, "group", limits, key=key)
        self._quota.promise()
        # While this socket is bound the kernel offers its port to no one else. It never listens,
        # so rank 0's server, which also sets SO_REUSEADDR, can still take it.
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._port = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind((host, 0))
        return host, self._port.getsockname()[1]


_keeper: Any = ray.remote(num_cpus=0)(Keeper)


def _promise(
    reserved: PlacementGroup, seats: list[seating.Seat], name: str, limit: int
) -> tuple[str, int]:
    """Start a keeper on each of the group's nodes. Returns the address on rank 0's."""
    nodes = [seat.site.node.id for seat in seats]
    calls = []
    for node in dict.fromkeys(nodes):
        keeper = _keeper.options(
            lifetime="detached",  # From its handle, not from the placement group.
            scheduling_strategy=PlacementGroupSchedulingStrategy(reserved, nodes.index(node)),
            **environment.unhooked(),
        ).remote()
        ids = [seat.card for seat in seats if seat.site.node.id == node]
        calls.append(keeper.promise.remote(name, reserved.id.hex(), ids, limit))
    try:
        addresses: list[tuple[str, int]] = ray.get(calls, timeout=_KEEPER_SECONDS)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    return addresses[0]


def _node_names(seats: list[seating.Seat]) -> dict[str, str]:
    return {seat.site.node.id: seat.site.node.name for seat in seats}
