"""`@rayquota.remote`: `ray.remote` with a `gpu_memory` option."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, NoReturn, ParamSpec, Protocol, TypeVar, overload

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rayquota.cluster import environment, placement, private, sweeper
from rayquota.cluster.nodes import ensure_connected
from rayquota.cluster.reservations import Reservation
from rayquota.errors import RayquotaError
from rayquota.sizes import parse_size

if TYPE_CHECKING:
    from ray.actor import ActorProxy
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")

_SIZES = ("gpu_memory", "card_memory")
_ONLY_WHEN_DECLARED = ("max_calls", "concurrency_groups", "enable_tensor_transport")
_FRESH_ROOM_SECONDS = 1  # Ample for Ray to count a share that was just returned.

_last_removed: str | None = None


class Remote:
    """A Ray class or function, and the options to call it with."""

    def __init__(self, target: Any, options: dict[str, Any]) -> None:
        functools.update_wrapper(self, target, updated=())
        self._name = target.__name__
        declared = {name: value for name, value in options.items() if name not in _SIZES}
        self.plain: Any = ray.remote(**declared)(target) if declared else ray.remote(target)
        self._options = {k: v for k, v in options.items() if k not in _ONLY_WHEN_DECLARED}

    def options(self, **options: Any) -> Self:
        """The same with some options changed: `gpu_memory`, `card_memory` or any of Ray's.

        Unlike Ray's own `options`, a `runtime_env` here adds to the decorator's.
        """
        earlier = dict(self._options)
        if earlier["gpu_memory"] is None and "gpu_memory" in options:
            del earlier["num_gpus"]  # It stood for the size that is being replaced.
        merged = {**earlier, **options}
        ours, theirs = earlier.get("runtime_env") or {}, options.get("runtime_env") or {}
        variables = environment.variables_of(theirs)
        # A worker's own runtime environment has this variable too, but says nothing of a card.
        if variables.get(environment.OWN_QUOTA) and options.get("num_gpus"):
            merged["gpu_memory"] = options.get("gpu_memory")  # From options or group.options.
        else:
            variables.pop(environment.OWN_QUOTA, None)
        if ours or theirs:
            variables = {**environment.variables_of(ours), **variables}
            merged["runtime_env"] = {**ours, **theirs, "env_vars": variables}
        if merged["gpu_memory"] is not None or "gpu_memory" in options:
            _check(merged)
        changed = copy.copy(self)
        changed._options = merged
        return changed

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        """A node of a Ray DAG, held to the quota when it runs."""
        return self._with_quota().bind(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(f"{self._name} runs remotely: call {self._name}.remote(...) instead.")

    def ray_options(self) -> dict[str, Any]:
        """The options that are Ray's own."""
        return {name: value for name, value in self._options.items() if name not in _SIZES}

    def _plan(self) -> placement.Plan:
        options = self._options
        return placement.plan(options["gpu_memory"], options, options.get("card_memory"))

    def _with_quota(self) -> Any:
        options = self.ray_options()
        if self._options["gpu_memory"] is not None:
            # The mark keeps it off workers that an undecorated task has used.
            options = self._plan().options(options, fresh=True)
        return self.plain.options(**options)


class RemoteFunction(Remote, Generic[P, T]):
    """A function that runs in a fresh worker with its own quota."""

    def remote(self, *args: P.args, **kwargs: P.kwargs) -> ray.ObjectRef[T]:
        """Start the task."""
        result: ray.ObjectRef[T] = self._with_quota().remote(*args, **kwargs)
        return result


class RemoteClass(Remote, Generic[T]):
    """A class whose actors each have their own quota."""

    def __getattr__(self, name: str) -> Any:
        """The class's own attributes, which its methods may well reach through this name."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __mro_entries__(self, bases: object) -> NoReturn:
        raise RayquotaError(
            f"{self._name} is decorated, so it can't be a base class. Derive from a plain class, "
            "and decorate the result."
        )

    def remote(self, *args: Any, **kwargs: Any) -> ActorProxy[T]:
        """Create the actor. The handle returns at once, and it starts when some card has room."""
        ensure_connected()
        options = self.ray_options()
        if self._options["gpu_memory"] is None or _is_scheduled_by_caller(options):
            actor = self._with_quota().remote(*args, **kwargs)
        elif options.get("get_if_exists"):
            actor = self._get_or_create(options, args, kwargs)
        else:
            actor = self._create(options, args, kwargs)
        return actor  # type: ignore[no-any-return]

    def _get_or_create(self, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
        """Ray's own `get_if_exists` wouldn't tell us whether the reservation was used."""
        self.plain.options(**options)  # Ray checks that there is a name.
        get = functools.partial(ray.get_actor, options["name"], options.get("namespace"))
        with contextlib.suppress(ValueError):
            return get()
        try:
            return self._create({**options, "get_if_exists": False}, args, kwargs)
        except ValueError:
            with contextlib.suppress(ValueError):
                return get()  # Someone else has just taken the name.
            raise

    def _create(self, options: dict[str, Any], args: Any, kwargs: Any) -> Any:
        # Ray sends a lone actor to a node whose free fractions only add up to enough, and leaves
        # it there. A placement group gets an answer from the card itself.
        plan = self._plan()
        reservation = sweeper.new_reservation()
        try:
            request = functools.partial(_request, plan, options)
            choice = len(plan.sites) > 1 or any(s.fraction < plan.fraction for s in plan.sites)
            found = _reserve_now(reservation, plan, request) if choice else None
            group, fraction = found or (
                reservation.reserve(**request(plan.fraction)),
                plan.fraction,
            )
            placed = {
                **plan.options(options, fresh=True),
                "num_gpus": fraction,
                "label_selector": None,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, 0, False),
            }
            actor = self.plain.options(**placed).remote(*args, **kwargs)
        except BaseException:
            reservation.cancel()
            raise
        reservation.hand_over(
            group,
            actor=private.actor_id(actor),
            process=private.this_process(),
            choices=[] if found else [site.node.id for site in plan.sites],
        )
        return actor


def _is_scheduled_by_caller(options: dict[str, Any]) -> bool:
    return bool(
        options.get("scheduling_strategy") not in (None, "DEFAULT")
        or options.get("fallback_strategy")
        or options.get("placement_group", "default") not in (None, "default")
        or (
            private.this_process()
            and ray.get_runtime_context().should_capture_child_tasks_in_placement_group
        )
    )


def _request(plan: placement.Plan, options: dict[str, Any], fraction: float) -> dict[str, Any]:
    """The placement group that would hold an actor with these options."""
    cpus, lifetime = options.get("num_cpus"), options.get("lifetime")
    detached = lifetime == "detached" if lifetime else private.actors_are_detached_by_default()
    return {
        "bundles": [
            {
                **placement.node_resources(options),
                "CPU": 1 if cpus is None else cpus,
                "GPU": fraction,
            }
        ],
        "selectors": [plan.selector(options.get("label_selector"), fraction)],
        "lifetime": "detached" if detached else None,
    }


def _reserve_now(
    reservation: Reservation, plan: placement.Plan, request: Callable[[float], dict[str, Any]]
) -> tuple[PlacementGroup, float] | None:
    """Reserve the smallest card that has room, and return the fraction of it too."""
    global _last_removed
    resources = request(plan.fraction)["bundles"][0]
    deadline = None
    while deadline is None or time.monotonic() < deadline:
        for site in placement.with_room(plan.sites, resources):
            preference = private.prefer_node(site.node.id)
            if group := reservation.reserve_now(**request(site.fraction), **preference):
                return group, site.fraction
        if deadline is None:
            # An actor that waits is stuck with the smallest cards' fraction. So on mixed cards,
            # don't miss the room that an actor has only just left.
            if plan.sites[-1].fraction == plan.fraction:
                break
            seen, _last_removed = _last_removed, sweeper.sweep_now()
            deadline = time.monotonic() + _FRESH_ROOM_SECONDS * (seen != _last_removed)
        else:
            time.sleep(0.02)
    return None


def _check(options: dict[str, Any]) -> None:
    placement.check_options(options)
    parse_size(options["gpu_memory"])
    if options.get("card_memory") is not None:
        parse_size(options["card_memory"])


class _Decorator(Protocol):
    @overload
    def __call__(self, target: type[T], /) -> RemoteClass[T]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, target: Callable[P, T], /) -> RemoteFunction[P, T]: ...


def remote(
    *positional: NoReturn,  # So that a bare @remote is told what is missing.
    gpu_memory: int | str,
    card_memory: int | str | None = None,
    **ray_options: Any,
) -> _Decorator:
    """`ray.remote` for a class or function that is held to a GPU memory quota.

        @rayquota.remote(gpu_memory="20GiB", max_restarts=1)
        class Embedder: ...

    Args:
        gpu_memory: The limit for each actor or task, including the CUDA context.
        card_memory: The capacity of the cards that the autoscaler will add, if the cluster has
            none big enough yet, or only larger ones.
        **ray_options: Any option of `ray.remote` but `num_gpus`.
    """
    if positional:
        raise RayquotaError('Give only named options: rayquota.remote(gpu_memory="20GiB")(Class).')
    options = {**ray_options, "gpu_memory": gpu_memory, "card_memory": card_memory}
    _check(options)

    def decorate(target: Any) -> Any:
        if inspect.isclass(target):
            return RemoteClass(target, options)
        if not inspect.isfunction(target):
            raise RayquotaError(
                f"rayquota.remote takes a plain class or function, not {target!r}. For one that "
                "ray.remote has already decorated, use .options(**rayquota.options(SIZE))."
            )
        if options.get("max_calls", 1) != 1:
            raise RayquotaError("A task with a quota gets a fresh worker, so max_calls must be 1.")
        return RemoteFunction(target, {**options, "max_calls": 1})

    return decorate
