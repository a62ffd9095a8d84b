"""The variables that carry a quota to a Ray worker, and the runtime environments that set them."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

from rayquota.cluster import private
from rayquota.errors import RayquotaError
from rayquota.sizes import parse_size

HOOK = "RAYQUOTA_HOOK"  # Turns on rayquota.pth.
OWN_QUOTA = "RAYQUOTA_WORKER"  # One actor's or task's limit, or its rank in a group.
JOB_QUOTA = "RAYQUOTA_JOB"  # The quota of every worker that has no other.
USER_SETUP_HOOK = "RAYQUOTA_SETUP_HOOK"  # The job's own setup hook, which ours goes on to call.

# On a node without rayquota this name is all that Ray can report, so the name is the cure.
SETUP_HOOK = "rayquota.cluster.worker.rayquota_must_be_installed_on_every_node"


def encode(**fields: Any) -> str:
    """A variable's value. Ray would expand a `$` in it."""
    return json.dumps(fields).replace("$", r"\u0024")


def variables_of(runtime_env: Mapping[str, Any] | None) -> dict[str, str]:
    return dict((runtime_env or {}).get("env_vars") or {})


def with_variables(base: Mapping[str, Any] | None, variables: Mapping[str, str]) -> dict[str, Any]:
    """A copy of a runtime environment with these variables added."""
    return {**(base or {}), "env_vars": {**variables_of(base), **variables}}


def worker_env(base: Mapping[str, Any] | None, **quota: Any) -> dict[str, Any]:
    """The runtime environment of an actor or task that has its own limit, or a rank."""
    return with_variables(
        base, {HOOK: "1", OWN_QUOTA: encode(**quota), private.SETUP_HOOK_VARIABLE: SETUP_HOOK}
    )


def inherited_variables() -> dict[str, str]:
    """The variables that actors and tasks created from this process start with."""
    import ray

    return variables_of(ray.get_runtime_context().runtime_env)


def unhooked() -> dict[str, Any]:
    """Options that keep rayquota's own actors and tasks out of every quota."""
    if not inherited_variables().get(HOOK):
        return {}  # With no runtime environment of its own, a task can use a waiting worker.
    return {"runtime_env": {"env_vars": {HOOK: "", private.SETUP_HOOK_VARIABLE: ""}}}


def runtime_env(
    gpu_memory: int | str | None = None,
    *,
    fractions: bool = False,
    base: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """A runtime environment for `ray.init` or a submitted job that loads rayquota in every worker.

    Args:
        gpu_memory: What the job's workers may use of each card, together.
        fractions: Hold each worker to its `num_gpus` share of the card instead.
        base: The rest of the job's runtime environment. Its variables and setup hook are kept.

    With neither `gpu_memory` nor `fractions` it limits nothing by itself, and lets an engine's
    workers join a group.
    """
    if fractions and gpu_memory is not None:
        raise RayquotaError("Give runtime_env either gpu_memory or fractions=True, not both.")
    variables = {HOOK: "1"}
    if fractions:
        variables[JOB_QUOTA] = encode(fractions=True)
    elif gpu_memory is not None:
        variables[JOB_QUOTA] = encode(kind="job", limit=parse_size(gpu_memory))

    hook = (base or {}).get("worker_process_setup_hook") or SETUP_HOOK
    if callable(hook):
        hook = _checked(hook)
    elif private.SETUP_HOOK_VARIABLE in variables_of(base):
        # A submitted job's hook is already exported, and Ray rejects a second.
        return with_variables(base, variables)
    elif hook != SETUP_HOOK:
        variables[USER_SETUP_HOOK], hook = hook, SETUP_HOOK
    return {**with_variables(base, variables), "worker_process_setup_hook": hook}


def _checked(user_hook: Callable[[], None]) -> Callable[[], None]:
    def rayquota_must_be_installed_on_every_node() -> None:
        from rayquota.cluster import worker

        worker.check_installed()
        user_hook()

    return rayquota_must_be_installed_on_every_node
