"""Ray Data's `map_batches` on a pool of actors, each with a quota of its own."""

from typing import Any

import ray.data
import torch

import rayquota


class Scorer:
    def __init__(self) -> None:
        self.weights = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {"card_gib": [torch.cuda.mem_get_info()[1] >> 30 for _ in batch["id"]]}


if __name__ == "__main__":
    scores = ray.data.range(8, override_num_blocks=2).map_batches(
        Scorer, batch_size=4, compute=ray.data.ActorPoolStrategy(size=1), **rayquota.options("4GiB")
    )
    for size in {row["card_gib"] for row in scores.take_all()}:
        print(f"Every batch saw a card of {size} GiB.")
