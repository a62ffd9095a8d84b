"""An xDiT pipeline whose ranks are a group."""

from __future__ import annotations

import os
import secrets
import threading
from collections.abc import Callable, Mapping
from typing import Any

import ray

from rayquota.cluster.groups import Group
from rayquota.engines.base import Launched, count_ranks, reserving
from rayquota.errors import RayquotaError

_DEGREES = ("ulysses_degree", "ring_degree", "pipefusion_parallel_degree", "tensor_parallel_degree")
_STRAGGLER_SECONDS = 30


def load_in_bfloat16(model: str) -> Any:
    """Load a diffusers pipeline onto this rank's card."""
    import torch
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(model, torch_dtype=torch.bfloat16).to("cuda")


def launch_xdit(
    model: str | os.PathLike[str],
    *,
    gpu_memory: int | str,
    name: str | None = None,
    load: Callable[[str], Any] = load_in_bfloat16,
    runtime_env: Mapping[str, Any] | None = None,
    group_options: Mapping[str, Any] | None = None,
    **xfuser_args: Any,
) -> XditPipeline:
    """Start xDiT with `gpu_memory` on each of its cards. Returns once they are reserved.

        with launch_xdit(FLUX, gpu_memory="40GiB", ulysses_degree=2) as pipeline:
            (image,) = pipeline.generate("a lighthouse", num_inference_steps=4)

    Args:
        model: A name on the Hugging Face Hub, or a folder on the cards' nodes.
        gpu_memory: The limit on each card.
        name: The quota's label. By default, the model's.
        load: Called in each rank with `model`, to make the diffusers pipeline on `cuda`.
        runtime_env: Ray's runtime environment for the ranks.
        group_options: More arguments of `rayquota.group`, such as `same_node`.
        **xfuser_args: xDiT's own `xFuserArgs`, passed as they are.
    """
    model = os.fspath(model)
    if xfuser_args.get("use_ray") or xfuser_args.get("vae_parallel_size"):
        raise RayquotaError(
            "use_ray and vae_parallel_size belong to xDiT's own Ray launcher. Remove them, or "
            "run that launcher under `rayquota run --gpu-memory SIZE`."
        )
    ranks = count_ranks(xfuser_args, _DEGREES, "data_parallel_degree")
    if xfuser_args.get("use_cfg_parallel"):
        ranks *= 2

    with reserving(model, gpu_memory, ranks, name, group_options or {}) as group:
        rank = ray.remote(runtime_env=dict(runtime_env or {}))(XditRank)
        return XditPipeline(group, group.launch(rank, model, load, xfuser_args))


class XditPipeline(Launched):
    """A running pipeline, made by `launch_xdit`. Threads may share it, and take turns."""

    def __init__(self, group: Group, ranks: list[Any]) -> None:
        self.group = group
        self._ranks = ranks
        self._turn = threading.Lock()

    def ready(self) -> None:
        """Wait until every rank has loaded the model and warmed up, or raise why one hasn't."""
        self._on_every_rank("ready")

    def generate(self, prompt: str | list[str], *, seed: int | None = None, **options: Any) -> Any:
        """Run the pipeline with these of its keywords, and return its images or frames."""
        # Ranks that drew different noise would each denoise part of a different picture.
        seed = secrets.randbits(63) if seed is None else seed
        with self._turn:
            return self._on_every_rank("generate", prompt, seed, options)[-1]

    def _on_every_rank(self, method: str, *args: Any) -> list[Any]:
        calls = pending = [getattr(rank, method).remote(*args) for rank in self._ranks]
        while pending:
            done, pending = ray.wait(pending)
            try:
                ray.get(done)
            except ray.exceptions.RayActorError:
                self.close()
                raise
            except ray.exceptions.RayTaskError as error:
                self._require_in_step(calls, error)
                raise
        return ray.get(calls)

    def _require_in_step(self, calls: list[Any], error: Exception) -> None:
        """A rank that fails alone leaves the others waiting for it in a collective."""
        _, stuck = ray.wait(calls, num_returns=len(calls), timeout=_STRAGGLER_SECONDS)
        if stuck:
            self.close()
            raise RayquotaError(
                f"One rank of {self.group.name!r} failed and left the others waiting for it, so "
                f"the pipeline was closed. Launch it again. The rank's error was: {error}"
            ) from error


class XditRank:
    def __init__(self, model: str, load: Callable[[str], Any], xfuser_args: dict[str, Any]) -> None:
        from xfuser import xDiTParallel, xFuserArgs

        engine_config, input_config = xFuserArgs(model=model, **xfuser_args).create_config()
        pipeline = load(model)
        engine_config.runtime_config.dtype = pipeline.dtype
        self._pipeline = xDiTParallel(pipeline, engine_config, input_config)

    def ready(self) -> None:
        pass

    def generate(self, prompt: str | list[str], seed: int, options: dict[str, Any]) -> Any:
        import torch

        generator = torch.Generator("cuda").manual_seed(seed)
        output = self._pipeline(prompt=prompt, generator=generator, return_dict=False, **options)
        return output[0] if output else None  # Only the last rank has the result.
