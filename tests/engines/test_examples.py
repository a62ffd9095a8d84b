"""The engine examples, unmodified, with small models. Their vLLM engines use CUDA graphs."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from importlib import import_module

import harness
import pytest
from engines.books import named, ranks_of
from harness import ROOT, GiB, eventually
from ray import serve

import rayquota
from rayquota import records


def run_example(cluster, name, *models):
    environment = {**cluster.nodes[0].environment, "RAY_DEDUP_LOGS": "0"}
    command = [sys.executable, ROOT / "examples" / name, *models]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=harness.DEADLINE
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def peaks(cluster, monkeypatch):
    """Of each group that has run, by card."""
    monkeypatch.setenv("RAYQUOTA_DIR", str(cluster.nodes[0].ledger))
    quotas, _ = records.read_all(ended=True)
    return [{card["uuid"]: card["peak"] for card in quota["cards"]} for quota in quotas]


def test_three_models_on_one_card(llama, monkeypatch, report):
    with rayquota.testing.cluster(gpus="1x48GiB", connect=False) as cluster:
        began = time.monotonic()
        said = run_example(cluster, "vllm_three_models.py", llama, llama, llama)
        assert said.count("a a a a a a a a") == 3, said
        simulator = cluster.nodes[0].simulator
        taken = [peak[simulator.uuids[0]] / GiB for peak in peaks(cluster, monkeypatch)]
        report(peaks=[round(peak, 2) for peak in taken], seconds=round(time.monotonic() - began))
        for peak, limit in zip(taken, (8, 12, 20), strict=True):
            assert limit - 2 < peak <= limit
        eventually(lambda: simulator.used(0) == 0)


def test_two_tensor_parallel_models_share_two_cards(llama, monkeypatch, report):
    with rayquota.testing.cluster(gpus="2x48GiB", connect=False) as cluster:
        began = time.monotonic()
        said = run_example(cluster, "vllm_tensor_parallel.py", llama, llama)
        assert said.count("a a a a a a a a") == 2, said
        assert "Graph capturing finished" in said
        simulator = cluster.nodes[0].simulator
        chat, code = peaks(cluster, monkeypatch)
        shown = [round(peak / GiB, 2) for peak in (*chat.values(), *code.values())]
        report(peaks=shown, seconds=round(time.monotonic() - began))
        first, second = simulator.uuids
        for engine in chat, code:  # They differ by some MiB while the compile cache is cold.
            assert 18 * GiB < engine[first] == engine[second] <= 20 * GiB
        for index in 0, 1:
            assert 36 * GiB < simulator.peak(index) <= 40 * GiB
        eventually(lambda: simulator.used(0) == simulator.used(1) == 0)


@pytest.fixture
def deploy():
    """Serves an example's application, and returns a function that posts JSON to it."""
    job = {
        "env_vars": {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}"},
        "worker_process_setup_hook": "engines.models.allow_flux",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def post(**body):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{port}"
        return direct.open(url, json.dumps(body).encode(), harness.DEADLINE).read()

    def start(example, model):
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(import_module(f"examples.{example}").build({"model": model}))
        return post

    with (
        rayquota.testing.cluster(runtime_env=job) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.syspath_prepend(ROOT)
        yield start
        serve.shutdown()
        simulator = cluster.nodes[0].simulator
        eventually(lambda: simulator.used(0) == simulator.used(1) == 0)


def quota(name):
    return named(rayquota.status()["nodes"][0]["quotas"], name)


def test_a_served_engine_outlives_its_core(deploy, llama):
    post = deploy("vllm_serve", llama)
    assert json.loads(post(prompt="the", max_tokens=2))["text"].split() == ["a", "a"]

    before = quota("llama")
    (core,) = ranks_of(before).values()
    os.kill(core["pid"], signal.SIGKILL)

    def answers():
        time.sleep(1)
        try:
            return post(prompt="the", max_tokens=2)
        except urllib.error.HTTPError:
            return None

    assert json.loads(eventually(answers))["text"].split() == ["a", "a"]
    assert quota("llama")["id"] == before["id"]


def test_the_flux_service_draws_on_two_cards(deploy, flux):
    post = deploy("flux_serve", flux)
    assert post(prompt="a", seed=1).startswith(b"\x89PNG")
    assert len(ranks_of(quota("flux"))) == 2
