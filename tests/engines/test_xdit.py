"""Real xfuser: two Ulysses ranks of FLUX, each charged on its own card."""

import json
import os
import re
import signal
import socket
import sys
import time

import pytest
import ray
from engines.books import assert_a_rank_fills_each_card, named, ranks_of
from engines.models import allow_flux
from harness import ROOT, GiB, MiB, eventually

import rayquota
from rayquota.engines import launch_xdit, xdit

CARDS = "2x47622258688B"
SMALL = {"height": 64, "width": 64}


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    return ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


@pytest.mark.parametrize(
    ("launcher", "devices"),
    [(lambda: [sys.executable], ["cuda:0", "cuda:0"]), (torchrun, ["cuda:0", "cuda:1"])],
    ids=["ray actors", "torchrun"],
)
def test_ranks_under_run(simulate, flux, report, launcher, devices):
    node = simulate(CARDS, context_cost=300 * MiB)
    began = time.monotonic()
    command = [*launcher(), ROOT / "tests/engines/ulysses.py", flux]
    done = node.cli("run", "--gpu-memory", "24GiB", "--", *command)
    assert done.returncode == 0, done.stderr

    ranks = [json.loads(line) for line in re.findall("^RESULT (.*)", done.stdout, re.MULTILINE)]
    assert sorted(rank["device"] for rank in ranks) == devices
    assert sorted(rank["images"] for rank in ranks) == [[], [[64, 64]]]
    quota = ranks[0]["quota"]
    charged = {uuid: member["pid"] for uuid, member in ranks_of(quota).items()}
    assert charged == {rank["uuid"]: rank["pid"] for rank in ranks}
    assert charged.keys() == set(node.uuids)
    for card in quota["cards"]:
        assert 22 * GiB < card["used"] <= node.simulator.peak(node.uuids.index(card["uuid"]))
        assert card["peak"] <= 24 * GiB
        assert card["refusals"] == 0
    used = [round(card["used"] / GiB, 2) for card in quota["cards"]]
    report(used=used, seconds=round(time.monotonic() - began))


@pytest.fixture
def simulator():
    with rayquota.testing.cluster(gpus=CARDS) as cluster:
        simulator = cluster.nodes[0].simulator
        yield simulator
        eventually(lambda: simulator.used(0) == simulator.used(1) == 0)


def launch(flux):
    def load(model):
        allow_flux()
        return xdit.load_in_bfloat16(model)

    options = {"ulysses_degree": 2, "attention_backend": "sdpa_flash", **SMALL}
    return launch_xdit(flux, gpu_memory="24GiB", load=load, **options)


def quota():
    return named(rayquota.status()["nodes"][0]["quotas"], "flux")


def test_ranks_through_the_launcher(simulator, flux, report):
    began = time.monotonic()
    with launch(flux) as pipeline:
        (image,) = pipeline.generate("a", num_inference_steps=1, **SMALL)
        assert image.size == (64, 64)
        assert_a_rank_fills_each_card(quota(), simulator, 24 * GiB)
        used = [round(card["used"] / GiB, 2) for card in quota()["cards"]]
        report(used=used, seconds=round(time.monotonic() - began))

        with pytest.raises(ray.exceptions.RayTaskError, match="OutOfMemoryError"):
            pipeline.generate("a", num_inference_steps=1, height=16384, width=16384)
        assert len(pipeline.generate("a", num_inference_steps=1, **SMALL)) == 1

        os.kill(ranks_of(quota())[simulator.uuids[0]]["pid"], signal.SIGKILL)
        with pytest.raises(ray.exceptions.RayError):
            pipeline.generate("a", num_inference_steps=1, **SMALL)
        eventually(lambda: simulator.used(1) == 0)


def test_a_rank_that_fails_alone_closes_the_pipeline(simulator, flux):
    def fail_on_rank_0(pipeline, step, timestep, tensors):
        if os.environ["RANK"] == "0":
            raise MemoryError("only here")
        return tensors

    with launch(flux) as pipeline:
        with pytest.raises(rayquota.RayquotaError, match=r"(?s)left the others waiting.*only here"):
            pipeline.generate("a", callback_on_step_end=fail_on_rank_0, **SMALL)
        eventually(lambda: simulator.used(0) == simulator.used(1) == 0)
