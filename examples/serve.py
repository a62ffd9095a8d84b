"""Two Ray Serve replicas, each with a quota of its own."""

import torch
from ray import serve

import rayquota


class Embedder:
    def __init__(self) -> None:
        self.weights = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")

    def __call__(self) -> str:
        return f"A replica sees a card of {torch.cuda.mem_get_info()[1] >> 30} GiB."


if __name__ == "__main__":
    serve.start(proxy_location="Disabled")  # This example needs no HTTP.
    deployment = serve.deployment(num_replicas=2, ray_actor_options=rayquota.options("4GiB"))
    handle = serve.run(deployment(Embedder).bind(), route_prefix=None)
    print(handle.remote().result())
    for node in rayquota.status()["nodes"]:
        for quota in node["quotas"]:
            print(f"{quota['name']} uses {quota['cards'][0]['used'] >> 30} GiB.")
    serve.shutdown()
