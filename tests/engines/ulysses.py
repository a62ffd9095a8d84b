"""xDiT as people launch it, with no mention of quotas: `python ulysses.py MODEL`, or torchrun.

Each rank prints a line of JSON. The one import of rayquota only reads what the quota holds.
"""

import json
import os
import socket
import sys

import ray
from engines.models import allow_flux

import rayquota


def one_rank(model, **variables):
    os.environ.update(variables)
    import torch
    from xfuser import xFuserArgs, xFuserFluxPipeline

    allow_flux()
    arguments = xFuserArgs(model=model, ulysses_degree=2, attention_backend="sdpa_flash")
    config, _ = arguments.create_config()
    pipeline = xFuserFluxPipeline.from_pretrained(model, config, torch_dtype=torch.bfloat16)
    output = pipeline.to("cuda")(prompt="a", height=64, width=64, num_inference_steps=1)
    more = torch.empty(72 << 20, dtype=torch.uint8, device="cuda")
    torch.distributed.barrier()
    seen = {
        "pid": os.getpid(),
        "device": str(more.device),
        "uuid": f"GPU-{torch.cuda.get_device_properties(more.device).uuid}",
        "images": [image.size for image in output.images] if output else [],
        "quota": rayquota.usage(),
    }
    torch.distributed.barrier()
    return json.dumps(seen)


@ray.remote(num_gpus=1)
class Rank:
    def run(self, model, **variables):
        return one_rank(model, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", **variables)


if __name__ == "__main__":
    if "TORCHELASTIC_RUN_ID" in os.environ:
        lines = [one_rank(sys.argv[1])]
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        ray.init(include_dashboard=False, object_store_memory=1 << 28)
        ranks = {"0": Rank.remote(), "1": Rank.remote()}
        calls = [r.run.remote(sys.argv[1], RANK=i, MASTER_PORT=port) for i, r in ranks.items()]
        lines = ray.get(calls)
    os.write(1, "".join(f"\nRESULT {line}\n" for line in lines).encode())
