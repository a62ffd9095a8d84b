"""Ray Train workers, each with a quota of its own.

Train places its workers itself, and small ones may share a card. NCCL refuses that, so this uses
gloo. For NCCL, ask for more than half a card, or use `rayquota.group`.
"""

import tempfile

import ray.train
import torch
from ray.train.torch import TorchConfig, TorchTrainer

import rayquota


def train() -> None:
    weights = torch.empty(3 << 30, dtype=torch.uint8, device=ray.train.torch.get_device())
    rank = ray.train.get_context().get_world_rank()
    print(f"Worker {rank} sees a card of {torch.cuda.mem_get_info(weights.device)[1] >> 30} GiB.")


if __name__ == "__main__":
    options = rayquota.options("4GiB")
    with tempfile.TemporaryDirectory() as storage:
        TorchTrainer(
            train,
            torch_config=TorchConfig(backend="gloo"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=2, use_gpu=True, resources_per_worker={"GPU": options["num_gpus"]}
            ),
            run_config=ray.train.RunConfig(
                storage_path=storage, worker_runtime_env=options["runtime_env"]
            ),
        ).fit()
