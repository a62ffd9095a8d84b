"""A vLLM engine in a group's quota, restarted whole when any part of it dies."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import signal
import time
import uuid
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.runtime_env import RuntimeEnv

from rayquota.cluster import environment, private
from rayquota.cluster.groups import Group
from rayquota.engines.base import Launched, count_ranks, reserving
from rayquota.errors import RayquotaError
from rayquota.report import usage

_DEGREES = ("tensor_parallel_size", "pipeline_parallel_size", "prefill_context_parallel_size")
_EXECUTOR = "distributed_executor_backend"
_GRACE_SECONDS = 5
_CLEAR_SECONDS = 60
_log = logging.getLogger("rayquota")


def launch_vllm(
    model: str | os.PathLike[str],
    *,
    gpu_memory: int | str,
    name: str | None = None,
    max_restarts: int = 3,
    runtime_env: Mapping[str, Any] | None = None,
    group_options: Mapping[str, Any] | None = None,
    **engine_args: Any,
) -> VllmEngine:
    """Start vLLM with `gpu_memory` on each of its cards. Returns once they are reserved.

        with launch_vllm("Qwen/Qwen3-8B", gpu_memory="20GiB", tensor_parallel_size=2) as engine:
            print(ray.get(engine.generate("Hello", max_tokens=32)).outputs[0].text)

    Args:
        model: A name on the Hugging Face Hub, or a folder on the cards' nodes.
        gpu_memory: The limit on each card.
        name: The quota's label. By default, the model's.
        max_restarts: How many times to restart after a death. -1 is without end.
        runtime_env: Ray's runtime environment for the engine and its ranks.
        group_options: More arguments of `rayquota.group`, such as `same_node`.
        **engine_args: vLLM's own `AsyncEngineArgs`, passed as they are.
    """
    model = os.fspath(model)
    ranks = count_ranks(engine_args, _DEGREES, "data_parallel_size")
    executor = engine_args.get(_EXECUTOR) or ("ray" if ranks > 1 else "uni")
    if ranks > 1 and executor != "ray":
        raise RayquotaError(
            f"launch_vllm places ranks with vLLM's Ray executor, not {executor!r}. Remove "
            f"{_EXECUTOR}, or use `rayquota run --gpu-memory SIZE -- vllm serve ...`."
        )

    with reserving(model, gpu_memory, ranks, name, group_options or {}) as group:
        variables = {"VLLM_RAY_PER_WORKER_GPUS": str(group.fraction)}
        actor = _host.options(
            num_cpus=group.cpus_per_rank,
            num_gpus=0 if executor == "ray" else group.fraction,  # Ray ranks take their own.
            max_restarts=max_restarts,
            **_beside_rank_0(group, environment.with_variables(runtime_env, variables)),
        ).remote({**engine_args, "model": model, _EXECUTOR: executor})
        return VllmEngine(group, actor)


def _beside_rank_0(group: Group, runtime_env: Mapping[str, Any]) -> dict[str, Any]:
    """Ray options to join the quota without a rank's variables, which vLLM would pass to all."""
    return {
        "scheduling_strategy": group.options(0)["scheduling_strategy"],
        "runtime_env": environment.worker_env(runtime_env),
    }


class VllmEngine(Launched):
    """A running engine, made by `launch_vllm`.

    Calls return Ray references, to `ray.get` or `await`. Those made during the first start wait
    for it. Those that a death interrupts, or that arrive during a restart, fail and are not
    retried: the request may be what killed the engine.
    """

    def __init__(self, group: Group, actor: Any) -> None:
        self.group = group
        self._actor = actor

    def ready(self) -> Any:
        """Resolves when the engine is up, through any restart, or raises why it never will be."""
        return self._actor.ready.options(max_task_retries=-1).remote()

    def generate(self, prompt: Any, **sampling: Any) -> Any:
        """Resolves to vLLM's `RequestOutput`. The keywords are its `SamplingParams`."""
        return self._actor.generate.remote(prompt, sampling)

    def stream(self, prompt: Any, **sampling: Any) -> Any:
        """Like `generate`, but yields a reference to each `RequestOutput` on the way."""
        return self._actor.stream.remote(prompt, sampling)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of vLLM's `AsyncLLM`, such as `check_health`, `sleep` or `wake_up`."""
        return self._actor.call.remote(method, args, kwargs)

    def close(self) -> None:
        """End the engine, and the subprocesses that Ray might leave, and free its cards."""
        try:
            # The group may have gone already, and then so has the way into its quota.
            with suppress(RayquotaError, ray.exceptions.RayError):
                if ray.is_initialized():
                    ray.kill(self._actor)
                    ray.get(_sweep.options(**_beside_rank_0(self.group, {})).remote())
        finally:
            super().close()


class VllmHost:
    """The actor that holds vLLM's front end. Its quota's other members are vLLM's processes."""

    async def __init__(self, engine_args: dict[str, Any]) -> None:  # type: ignore[misc]
        from vllm import AsyncEngineArgs, AsyncLLMEngine

        _end_other_members()
        arguments = AsyncEngineArgs(**engine_args)
        config = arguments.create_engine_config()
        config.parallel_config.ray_runtime_env = _runtime_env_of_ranks()
        self._llm = AsyncLLMEngine.from_vllm_config(
            config,
            enable_log_requests=arguments.enable_log_requests,
            disable_log_stats=arguments.disable_log_stats,
        )
        self._watch = asyncio.create_task(self._die_with_the_engine())

    async def _die_with_the_engine(self) -> None:
        """vLLM never recovers from a death, and notices that of any rank."""
        while not self._llm.errored:
            await asyncio.sleep(0.2)
        _log.error("vLLM has died. Ray restarts it in the same quota, up to max_restarts.")
        try:
            _end_other_members()
        finally:
            os._exit(1)

    async def ready(self) -> None:
        if self._llm.errored:
            await self._watch  # Ray asks again after the restart.

    async def stream(self, prompt: Any, sampling: dict[str, Any]) -> AsyncIterator[Any]:
        from vllm import SamplingParams

        request = uuid.uuid4().hex
        async for output in self._llm.generate(prompt, SamplingParams(**sampling), request):
            yield output

    async def generate(self, prompt: Any, sampling: dict[str, Any]) -> Any:
        from vllm.sampling_params import RequestOutputKind

        whole = {**sampling, "output_kind": RequestOutputKind.FINAL_ONLY}
        (output,) = [output async for output in self.stream(prompt, whole)]
        return output

    async def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = getattr(self._llm, method)(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result


def _runtime_env_of_ranks() -> RuntimeEnv:
    """This actor's, fit for the job that vLLM starts, where Ray allows only one setup hook."""
    fields = dict(ray.get_runtime_context().runtime_env)
    fields.pop("worker_process_setup_hook", None)
    theirs = os.environ.get(environment.USER_SETUP_HOOK) or private.job_setup_hook() or ""
    return RuntimeEnv(**environment.with_variables(fields, {environment.USER_SETUP_HOOK: theirs}))


def _end_other_members() -> None:
    """End what is left of an engine on this node, politely at first, and see its charges clear.

    Ranks on other nodes are actors of the engine's core process, so Ray ends them with it.
    """
    began = time.monotonic()
    asked: set[int] = set()
    while left := _other_members():
        waited = time.monotonic() - began
        if waited > _CLEAR_SECONDS:
            raise RayquotaError(f"vLLM's old processes {sorted(left)} won't end, even when killed.")
        overdue = waited > _GRACE_SECONDS
        for pid in left if overdue else left - asked:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
        asked |= left
        time.sleep(0.05)


def _other_members() -> set[int]:
    quota = usage()
    return {member["pid"] for member in quota["members"]} - {os.getpid()} if quota else set()


_host: Any = ray.remote(VllmHost)
_sweep: Any = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(_end_other_members)
