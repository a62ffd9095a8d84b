"""Two small ranks on distinct cards, joined by `torch.distributed`."""

import ray
import torch
import torch.distributed as dist

import rayquota


class Rank:
    def __init__(self) -> None:
        dist.init_process_group("nccl")  # group.launch has set RANK, MASTER_ADDR and the rest.

    def all_reduce(self) -> str:
        value = torch.tensor([dist.get_rank() + 1.0]).cuda()
        dist.all_reduce(value)
        card = torch.cuda.get_device_properties(0).uuid
        return f"Rank {dist.get_rank()} on GPU-{card} has the sum {value.item():g}."


if __name__ == "__main__":
    with rayquota.group("4GiB", ranks=2) as group:
        ranks = group.launch(Rank)
        print(*ray.get([rank.all_reduce.remote() for rank in ranks]), sep="\n")
