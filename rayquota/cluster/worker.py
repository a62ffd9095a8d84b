"""The worker hook: puts a Ray worker in its quota before any of the user's code is imported."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import json
import os
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import ray

from rayquota import cards, metrics, quota, report, shim
from rayquota.cluster import private, reservations, shares
from rayquota.cluster.environment import JOB_QUOTA, OWN_QUOTA, SETUP_HOOK, USER_SETUP_HOOK
from rayquota.errors import LedgerError, RayquotaError

_EXIT_SECONDS = 2.0  # A worker that takes longer is waiting to be rid of objects that it owns.
_TOO_EARLY = (
    "CUDA was started before Ray assigned this worker's card, as by a worker_process_setup_hook. "
    "Move that work into the actor or task."
)


@dataclass(frozen=True)
class _Wanted:
    """The quota that an actor or task belongs in."""

    name: str = field(compare=False)
    kind: str
    limits: dict[str, int | None]
    key: str | None = None
    rank: int | None = None

    @property
    def follows_ray(self) -> bool:
        """Whether it is promised now, for the cards that Ray assigned, or else on first use."""
        return self.kind not in ("job", "run")


class _Hook:
    """A worker's state from task to task. Ray may reuse a worker, and change its card."""

    def __init__(self) -> None:
        self._own = json.loads(os.environ.pop(OWN_QUOTA, "") or "{}")
        self._job = json.loads(os.environ.get(JOB_QUOTA) or "{}")
        self._wanted: _Wanted | None = None
        self._quota: quota.Quota | None = None
        self._visible: str | None = None
        self._has_card = False
        self._has_run = False
        private.around_tasks(self._before, self._after)
        private.before_user_code(self._check_has_run)
        private.edit_tracebacks(_with_verdict)
        if self._own:
            private.withhold_from_children(OWN_QUOTA)

    def _check_has_run(self) -> None:
        if not self._has_run:
            private.stop_worker(
                f"Ray {ray.__version__} started a task without calling rayquota's hook, so its "
                "quota can't be enforced. Upgrade rayquota, or install a Ray that it supports."
            )

    def _before(self) -> None:
        first, self._has_run = not self._has_run, True
        context = ray.get_runtime_context()
        try:
            ids = context.get_accelerator_ids()["GPU"]
            self._has_card = bool(ids)
            wanted = self._choose(context, ids)
            self._check_reusable(wanted, ids)
            if wanted != self._wanted:
                self._join(wanted)
        except Exception as error:
            if first and isinstance(error, LedgerError) and quota.cuda_started():
                error = LedgerError(f"{error}. {_TOO_EARLY}")
            if context.get_actor_id():
                private.stop_worker(f"{type(error).__name__}: {error}")
            private.fail_task(error)

    def _after(self) -> None:
        """Ray has taken back the task's share of the card, and may assign any other next."""
        if not (self._wanted and self._has_card):
            return
        if not quota.cuda_started():
            if self._wanted.follows_ray:
                self._join(None)
        elif self._wanted.follows_ray or len(self._wanted.limits) > 1:
            # Left to meet another card, it would cost that task one of its retries.
            lingering = threading.Timer(_EXIT_SECONDS, self._give_back)
            lingering.daemon = True
            lingering.start()
            private.retire_worker()

    def _give_back(self) -> None:
        """Free what this finished worker's exit would have, since Ray is putting that off."""
        if torch := sys.modules.get("torch"):  # Its VMM and pool memory would survive a reset.
            gc.collect()
            with contextlib.suppress(RuntimeError):  # The task may have broken its context.
                torch.cuda.empty_cache()
        _reset_contexts()
        record = report.usage()
        if self._quota and record and record["kind"] == "task":
            holders = {member["pid"] for member in record["members"] if member["cards"]}
            if holders <= {os.getpid()}:
                self._quota.shrink_to_use()

    def _choose(self, context: Any, ids: list[str]) -> _Wanted | None:
        """The innermost of its group's quota, its own and the job's."""
        function = context.get_task_function_name().removesuffix(".__init__")
        if function == private.JOB_SUPERVISOR:
            return None  # It starts a submitted job's driver, and belongs to another job.
        name = context.get_actor_name() or function.rpartition(".")[2]
        kind = "actor" if context.get_actor_id() else "task"

        if group := reservations.current_group():
            limits = _each(ids, group.limit)
            return _Wanted(group.name, "group", limits, group.key, self._own.get("rank"))
        if "limit" in self._own:
            return _Wanted(name, kind, _each(ids, self._own["limit"]))
        if "rank" in self._own:
            raise RayquotaError(
                "This rank is outside its group's placement group. Keep the scheduling_strategy "
                "that group.options returns."
            )
        if not self._job:
            return None

        # Naming the quota in the environment lets a subprocess's own Ray job share it.
        self._job.setdefault("name", f"job {context.get_job_id()}")
        self._job.setdefault("key", private.cluster_and_job())
        os.environ[JOB_QUOTA] = json.dumps(self._job)
        if not self._job.get("fractions"):
            if self._wanted and self._wanted.key == self._job["key"]:
                return self._wanted
            # A node whose cards are too small for the job can still run its CPU work.
            limit = self._job["limit"]
            limits = dict.fromkeys(quota.every_card(limit if ids else None), limit)
            return _Wanted(self._job["name"], self._job["kind"], limits, self._job["key"])
        if not ids:
            return _Wanted(f"{self._job['name']} (num_gpus=0)", "job", {}, f"{self._job['key']}-0")
        share = min(context.get_assigned_resources()["GPU"], 1)
        return _Wanted(
            name, kind, {c.uuid: shares.bytes_of(share, c.capacity) for c in cards.resolve(ids)}
        )

    def _check_reusable(self, wanted: _Wanted | None, ids: list[str]) -> None:
        """CUDA reads CUDA_VISIBLE_DEVICES once, and a context can't move between quotas."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if not quota.cuda_started():
            self._visible = visible
        elif self._wanted and (wanted != self._wanted or (ids and visible != self._visible)):
            private.stop_worker(
                "rayquota ended this worker: Ray gave it another card or quota after an earlier "
                "task had started CUDA in it. Ray retries the task, up to "
                "max_retries. Declare the function with max_calls=1 to avoid the reuse."
            )

    def _join(self, wanted: _Wanted | None) -> None:
        if self._quota:
            quota.leave()
            self._quota.close()
        self._wanted = self._quota = None
        if wanted:
            check_installed()
            self._quota = quota.Quota(wanted.name, wanted.kind, wanted.limits, key=wanted.key)
            if wanted.follows_ray:
                self._quota.promise()
            self._quota.bind(rank=wanted.rank)
            self._wanted = wanted
            metrics.start()


def _reset_contexts() -> None:
    cuda, count, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for card in range(count.value):
        cuda.cuDevicePrimaryCtxGetState(card, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
        if active:
            cuda.cuDevicePrimaryCtxReset_v2(card)


def _with_verdict(traceback: str) -> str:
    from rayquota.explain import tracebacks

    return tracebacks.with_verdict(traceback)


def _each(ids: list[str], limit: int) -> dict[str, int | None]:
    return {card.uuid: limit for card in cards.resolve(ids)} if ids else {}


_hook: _Hook | RayquotaError = RayquotaError(
    "rayquota's start-up hook didn't run in this worker, so no quota can be enforced. Install "
    "rayquota with pip or uv into the worker's own Python: a copy that is only on PYTHONPATH or "
    "in py_modules lacks rayquota.pth."
)


def install() -> None:
    """Hook this worker. Called once Ray has been imported, before it can report an error."""
    global _hook
    try:
        _hook = _Hook()
    except RayquotaError as error:
        _hook = error


def check_installed() -> None:
    """Raise unless this worker can be held to a quota."""
    if isinstance(_hook, RayquotaError):
        raise _hook
    if not shim.is_preloaded():
        shim.preload(os.environ)  # Raises, if it knows why.
        raise RayquotaError(
            f"This worker couldn't preload {shim.PATH}, so no quota can be enforced. "
            "Reinstall rayquota on this node."
        )


def rayquota_must_be_installed_on_every_node() -> None:
    """Ray's setup hook for workers under a quota: checks the worker, then runs the job's own."""
    check_installed()
    theirs = os.environ.get(USER_SETUP_HOOK) or private.job_setup_hook()
    if theirs and theirs != SETUP_HOOK:
        private.run_setup_hook(theirs)
