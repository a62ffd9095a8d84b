"""Two Ray actors, each held to 24 GiB on a card of its own.

Both call their card `cuda:0`, and each is charged on the card that it really has. Runs on this
machine's cards if two of them fit, and otherwise on simulated ones.
"""

import contextlib
import logging
from collections.abc import Iterator

import ray
import torch

import rayquota
from rayquota.cards import node_cards
from rayquota.sizes import format_size, parse_size
from rayquota.table import print_status

QUOTA = "24GiB"
SIMULATED_CARDS = "2x47622258688B"  # Two L40S cards, as CUDA sees them.


@rayquota.remote(gpu_memory=QUOTA)
class Rank:
    def __init__(self) -> None:
        with torch.device("meta"):
            layers = [torch.nn.Linear(16384, 16384, bias=False) for _ in range(23)]  # 1 GiB each
        self.model = torch.nn.Sequential(*layers).to_empty(device="cuda:0")
        self.buffers: list[torch.Tensor] = []

    def take(self, size: str) -> str:
        try:
            self.buffers.append(torch.empty(parse_size(size), dtype=torch.uint8, device="cuda:0"))
        except torch.OutOfMemoryError:
            return f"{size} more: torch.OutOfMemoryError"
        return f"{size} more: fine, {format_size(torch.cuda.memory_allocated())} in tensors"


@contextlib.contextmanager
def two_cards() -> Iterator[None]:
    """A local Ray cluster with two cards, each of which can hold the quota."""
    real = [card for card in node_cards() if card.capacity - card.used >= parse_size(QUOTA)][:2]
    if len(real) < 2:
        print(f"Simulating two cards, because this machine doesn't have two with {QUOTA} free.")
        cluster = rayquota.testing.cluster(gpus=SIMULATED_CARDS)
    else:
        print(f"Using two real cards: {real[0].name} and {real[1].name}.")
        cluster = rayquota.testing.real_cluster([card.uuid for card in real])
    with cluster:
        yield


def main() -> None:
    logging.getLogger("ray").disabled = True
    with two_cards():
        print(f"\nTwo actors, each with a quota of {QUOTA}, put a 23 GiB model on cuda:0.")
        ranks = {name: Rank.options(name=name).remote() for name in ("rank-0", "rank-1")}

        def take(name: str, size: str) -> None:
            print(f"  {name} asks for {ray.get(ranks[name].take.remote(size))}")

        take("rank-0", "72MiB")
        take("rank-1", "72MiB")
        print()
        print_status(rayquota.status())

        print("\nOne asks for too much. It recovers, and the other never notices.")
        take("rank-0", "4GiB")
        take("rank-0", "64MiB")
        take("rank-1", "64MiB")
        print()
        print_status(rayquota.status())


if __name__ == "__main__":
    main()
