"""Ray Tune trials, each held to its share of a card. One that asks for too much fails alone.

Tune takes no runtime environment for its trials, so the job enforces every worker's fraction.
"""

import tempfile

import ray
import torch
from ray import tune

import rayquota


def trial(config: dict[str, int]) -> dict[str, bool]:
    try:
        torch.empty(config["gib"] << 30, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        return {"fits": False}
    return {"fits": True}


if __name__ == "__main__":
    ray.init(runtime_env=rayquota.runtime_env(fractions=True))
    with tempfile.TemporaryDirectory() as storage:
        results = tune.Tuner(
            tune.with_resources(trial, {"gpu": rayquota.options("4GiB")["num_gpus"]}),
            param_space={"gib": tune.grid_search([3, 5])},
            run_config=tune.RunConfig(storage_path=storage, verbose=0),
        ).fit()
        for result in results:
            print(f"{result.config['gib']} GiB fits: {result.metrics['fits']}")
