"""Verdicts, metrics, status and `--observe` on a real Ray cluster of two nodes."""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest
import ray
import torch
from cluster.helpers import get, on
from explain.answers import HOSTILE_NAME, HOSTILE_SHOWN, python, suggested, words
from harness import DEADLINE, ROOT, GiB, MiB, eventually
from prometheus_client.parser import text_string_to_metric_families

import rayquota
from rayquota.doctor.driver import Driver

HOSTILE_LABEL = HOSTILE_SHOWN.replace("模型", r"\u6a21\u578b")
QUICK_METRICS = {"RAY_metrics_report_interval_ms": "500"}


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(nodes=2, gpus="1x16GiB", env=QUICK_METRICS) as started:
        yield started


def cli(node, *arguments):
    command = [sys.executable, "-m", "rayquota", *arguments]
    done = subprocess.run(
        command, env=node.environment, capture_output=True, text=True, timeout=DEADLINE
    )
    assert done.returncode == 0, done.stderr
    return done


def test_an_actors_error_keeps_its_type_and_carries_the_verdict(cluster):
    @rayquota.remote(gpu_memory="4GiB", name=HOSTILE_NAME, **on(cluster.nodes[1]))
    class Model:
        async def take(self, size):
            await asyncio.sleep(0)
            torch.empty(size, dtype=torch.uint8, device="cuda")

        def stream(self, size):
            yield torch.empty(size, dtype=torch.uint8, device="cuda").shape

        def fail(self, text):
            raise ValueError(text)  # CUDA error: out of memory

    model = Model.remote()
    for call in (model.take.remote(5 * GiB), next(model.stream.remote(5 * GiB))):
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 5") as raised:
            get(call)
        said = words(str(raised.value))
        assert f'rayquota: Quota "{HOSTILE_SHOWN}" on GPU 0' in said
        assert "One request was larger than all that was free." in said
        assert "raise the quota to at least 5.5GiB" in said

    @rayquota.remote(gpu_memory="1GiB")
    def relay(model):
        ray.get(model.take.remote(5 * GiB))

    with pytest.raises(torch.OutOfMemoryError) as raised:
        get(relay.remote(model))
    assert str(raised.value).count("rayquota: Quota") == 1

    with pytest.raises(ValueError, match="unrelated") as raised:
        get(model.fail.remote("unrelated"))
    assert "rayquota: Quota" not in str(raised.value)

    with pytest.raises(ValueError, match="FlashInfer's own workspace buffer overflowed"):
        get(model.fail.remote("Out of workspace memory in AlignedAlloactor"))
    ray.kill(model)
    assert "FlashInfer's own" in cli(cluster.nodes[1], "explain", HOSTILE_NAME).stdout


def test_a_tasks_or_constructors_error_carries_the_verdict(cluster):
    def overdraw(*_):
        torch.empty(3 * GiB, dtype=torch.uint8, device="cuda")

    limited = rayquota.remote(gpu_memory="2GiB")
    task = limited(overdraw).remote()
    actor = limited(type("Model", (), {"__init__": overdraw})).remote()
    with pytest.raises(torch.OutOfMemoryError, match="One request was larger"):
        get(task)
    with pytest.raises(ray.exceptions.ActorDiedError, match="One request was larger"):
        get(actor.__ray_ready__.remote())


def scrape(node, name):
    """The samples of one quota on a node's Prometheus endpoint."""
    time.sleep(0.5)
    port = next(entry["MetricsExportPort"] for entry in ray.nodes() if entry["NodeID"] == node.id)
    token = {"Authorization": f"Bearer {node.environment['RAY_AUTH_TOKEN']}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/metrics", headers=token)
    with urllib.request.urlopen(request, timeout=DEADLINE) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [s for family in families for s in family.samples if s.labels.get("quota") == name]


def test_metrics_count_a_shared_quota_once_and_end_with_it(cluster):
    class Worker:
        def take(self, size):
            driver = Driver()
            driver.use()
            with suppress(Exception):
                driver.plain(size)
            return ray.get_runtime_context().get_worker_id()

    def figures():
        samples = scrape(node, HOSTILE_LABEL)
        return sorted((sample.name, sample.value) for sample in samples), samples

    def await_figures(used, peak):
        expected = [
            ("ray_rayquota_limit_bytes", 4 * GiB),
            ("ray_rayquota_peak_bytes", peak),
            ("ray_rayquota_refusals", 1),
            ("ray_rayquota_used_bytes", used),
        ]
        return eventually(lambda: (seen := figures())[0] == expected and seen[1])

    with rayquota.group("4GiB", ranks=1, name=HOSTILE_NAME) as group:
        options = {**group.options(0), "num_gpus": group.fraction / 4, "num_cpus": 0}
        workers = [ray.remote(Worker).options(**options).remote() for _ in range(2)]
        workers = {get(worker.take.remote(GiB)): worker for worker in workers}
        get(next(iter(workers.values())).take.remote(3 * GiB))
        (node,) = (node for node in cluster.nodes if node.simulator.used(0) > GiB)

        each = GiB + 300 * MiB
        samples = await_figures(used=2 * each, peak=2 * each)
        assert samples[0].labels["card"] == node.simulator.uuids[0]
        panels = (ROOT / "docs/grafana.json").read_text()
        assert all(sample.name in panels for sample in samples)

        ray.kill(workers[samples[0].labels["WorkerId"]])
        await_figures(used=each, peak=2 * each)
    eventually(lambda: scrape(node, HOSTILE_LABEL) == [])


def test_status_of_every_node(cluster):
    shown = json.loads(
        cli(cluster.nodes[0], "status", "--json", "--address", cluster.address).stdout
    )
    assert sorted(node["cards"][0]["uuid"] for node in shown["nodes"]) == sorted(
        node.simulator.uuids[0] for node in cluster.nodes
    )


def test_observe_counts_workers_on_other_nodes(cluster):
    head, other = cluster.nodes
    program = python(
        f"""
        import ray
        from rayquota.doctor.driver import Driver

        @ray.remote(num_gpus=0.1, **{on(other)})
        def work():
            driver = Driver()
            driver.use()
            driver.plain(5 << 30)

        ray.get(work.remote())
        """
    )
    report = words(cli(head, "run", "--observe", "--", *program).stderr)
    assert f"({other.id[:8]}) GPU 0 5.29 GiB" in report
    cli(head, "run", "--gpu-memory", suggested(report), "--name", "again", "--", *program)
    assert "Nothing was refused." in cli(other, "explain", "again").stdout
