"""Carry a quota from `rayquota run` to the workers of any Ray job that its command starts."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from rayquota.cluster import environment, private
from rayquota.cluster.environment import HOOK, JOB_QUOTA
from rayquota.errors import RayquotaError

_EARLIER_JOB_CONFIG = "RAYQUOTA_EARLIER_JOB_CONFIG"


def job_environment(
    environ: Mapping[str, str], *, name: str, key: str, limit: int | None, fractions: bool
) -> dict[str, str]:
    """The environment in which a program's `ray.init` puts the job's workers under a quota.

    On every node they join the `run` quota with this name, key and limit (None only observes).
    With `fractions`, each is held to its own share of its card instead.
    """
    quota = environment.encode(kind="run", name=name, key=key, limit=limit, fractions=fractions)
    variables = {HOOK: "1", JOB_QUOTA: quota}

    # A Python that has rayquota takes this configuration back in `install`. In one that lacks it,
    # Ray itself passes the quota on, and workers that lack it too stop, rather than run unlimited.
    earlier = environ.get(_EARLIER_JOB_CONFIG, environ.get(private.JOB_CONFIG_VARIABLE, ""))
    config = json.loads(earlier or "{}")
    base = config.get("runtime_env")
    config["runtime_env"] = environment.runtime_env(
        base=environment.with_variables(base, variables)
    )
    return {
        **environ,
        **variables,
        _EARLIER_JOB_CONFIG: earlier,
        private.JOB_CONFIG_VARIABLE: json.dumps(config),
    }


def install() -> None:
    """Make jobs that this process starts load the hook. Called once Ray has been imported."""
    earlier = os.environ.pop(_EARLIER_JOB_CONFIG, None)
    if earlier:
        os.environ[private.JOB_CONFIG_VARIABLE] = earlier
    elif earlier is not None:
        os.environ.pop(private.JOB_CONFIG_VARIABLE, None)
    private.edit_job_runtime_env(_with_our_quota)
    private.before_client_connects(_check_client)

    from rayquota.cluster import observing

    private.after_connecting(observing.remember_cluster)


def guard_job_submission() -> None:
    private.before_job_is_submitted(_check_submission)


def _with_our_quota(runtime_env: dict[str, Any]) -> dict[str, Any]:
    variables = environment.variables_of(runtime_env)
    if JOB_QUOTA in os.environ and JOB_QUOTA not in variables:
        runtime_env = environment.with_variables(runtime_env, {JOB_QUOTA: os.environ[JOB_QUOTA]})
    return runtime_env if variables.get(HOOK) else environment.runtime_env(base=runtime_env)


def _check_client(runtime_env: Mapping[str, Any]) -> None:
    _refuse_unreachable(
        runtime_env,
        "over ray://",
        "Pass runtime_env=rayquota.runtime_env(...) to ray.init, or run on a node of the cluster "
        "with its own address",
    )


def _check_submission(runtime_env: Mapping[str, Any]) -> None:
    _refuse_unreachable(
        runtime_env,
        "of a submitted job",
        "Put it in the job's own command: ray job submit -- rayquota run ... -- python app.py",
    )


def _refuse_unreachable(runtime_env: Mapping[str, Any], where: str, cure: str) -> None:
    under_run = json.loads(os.environ.get(JOB_QUOTA) or "{}").get("kind") == "run"
    if under_run and not environment.variables_of(runtime_env).get(HOOK):
        raise RayquotaError(
            f"`rayquota run` can't reach the workers {where}, so they would have no quota. {cure}."
        )
