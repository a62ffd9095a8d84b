"""A job in the shape of verl or OpenRLHF, with one quota on each card for all of its workers.

The trainer's fraction is only a scheduling token. The rollout server asks Ray for no GPU, picks
the trainer's card for itself, and runs its engine in a subprocess.
"""

import os
import subprocess
import sys

import ray
import torch

import rayquota

ENGINE = """
import sys, torch
try:
    torch.empty(int(sys.argv[1]) << 30, dtype=torch.uint8, device="cuda")
    print("fits")
except torch.OutOfMemoryError:
    print("is refused")
"""


@ray.remote(num_gpus=0.1)
class Trainer:
    def __init__(self) -> None:
        self.weights = torch.empty(6 << 30, dtype=torch.uint8, device="cuda")

    def whereabouts(self) -> tuple[str, str]:
        return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]


@ray.remote(num_gpus=0)
class RolloutServer:
    def __init__(self, card: str) -> None:
        os.environ["CUDA_VISIBLE_DEVICES"] = card

    def start_engine(self, gib: int) -> str:
        return subprocess.check_output([sys.executable, "-c", ENGINE, str(gib)], text=True).strip()


if __name__ == "__main__":
    ray.init(runtime_env=rayquota.runtime_env("10GiB"))
    trainer = Trainer.remote()
    node, card = ray.get(trainer.whereabouts.remote())
    server = RolloutServer.options(label_selector={"ray.io/node-id": node}).remote(card)
    for gib in (2, 5):
        outcome = ray.get(server.start_engine.remote(gib))
        print(f"Beside the trainer's 6 GiB, an engine of {gib} GiB {outcome}.")
