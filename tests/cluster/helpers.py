"""What the cluster tests share on the driver's side."""

import os
import subprocess
import sys
from pathlib import Path

import ray
from cluster import tenants
from harness import DEADLINE, eventually

import rayquota

IMPORTS = {
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])
    )
}
"""Lets a node's workers import `tenants`."""

Plain = ray.remote(tenants.Tenant)
Limited = rayquota.remote(gpu_memory="4GiB")(tenants.Tenant)


def get(calls):
    return ray.get(calls, timeout=DEADLINE)


def run(actor, function, *args):
    return get(actor.run.remote(function, *args))


def quotas():
    return [quota for node in rayquota.status()["nodes"] for quota in node["quotas"]]


def cards():
    return {card["uuid"]: card for node in rayquota.status()["nodes"] for card in node["cards"]}


def on(node):
    return {"label_selector": {"ray.io/node-id": node.id}}


def node_of(actor):
    return run(actor, lambda: ray.get_runtime_context().get_node_id())


def reserved():
    """The placement groups that hold or await resources."""
    return [g for g in ray.util.placement_group_table().values() if g["state"] != "REMOVED"]


def until_idle():
    """Wait for Ray's resources and the ledgers' promises to be as they were at the start."""

    def all_free():
        free, total = ray.available_resources(), ray.cluster_resources()
        return all(free.get(name) == total[name] for name in ("CPU", "GPU"))

    eventually(lambda: not reserved() and all_free())
    eventually(lambda: not any(card["promised"] or card["used"] for card in cards().values()))


def python(*arguments, prefix=(), check=True, **options):
    """Run Python in a subprocess, which finds the test cluster through RAY_ADDRESS."""
    options["env"] = {**options.get("env", os.environ), **IMPORTS}
    command = [*prefix, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=3 * DEADLINE, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
