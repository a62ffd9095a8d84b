"""Quotas for whole jobs: `runtime_env`, `rayquota run`, and Ray's other ways to start a driver."""

import json
import os
import shutil
import socket
import sys
import threading
import time

import pytest
import ray
from cluster import tenants
from cluster.helpers import IMPORTS, Limited, Plain, get, on, python, quotas, run
from cluster.tenants import GiB
from harness import DEADLINE, eventually
from ray.job_submission import JobSubmissionClient

import rayquota
from rayquota.cluster import seating

UNMODIFIED = """
import ray
{init}

@ray.remote(num_gpus=0.25, scheduling_strategy="SPREAD")
class Worker:
    def describe(self):
        import os
        from cluster import tenants
        return tenants.total() >> 30, os.environ.get("HOOK_RUNS", "-")

print("saw", *ray.get(Worker.remote().describe.remote()))
"""


@pytest.fixture(scope="module")
def cluster():
    with rayquota.testing.cluster(
        gpus=[None, "2x48GiB"], connect=False, dashboard=True, env=IMPORTS
    ) as started:
        yield started


@pytest.fixture
def init(cluster):
    """Starts a job, which ends with the test."""
    yield lambda runtime_env=None: ray.init(runtime_env=runtime_env)
    ray.shutdown()


def under_run(cluster, *arguments, code, env=None, check=True):
    command = ["-m", "rayquota", "run", *arguments, "--", sys.executable, "-c", code]
    return python(*command, env=env or cluster.nodes[1].environment, check=check)


def test_a_jobs_workers_share_one_limit_on_each_card(cluster, init):
    init(rayquota.runtime_env("10GiB"))
    uuids = cluster.nodes[1].simulator.uuids
    first, second = (Plain.options(num_gpus=0.1).remote() for _ in range(2))
    own = Limited.remote()
    assert run(first, tenants.take, 6 * GiB)
    assert not run(second, tenants.take, 6 * GiB)
    assert run(second, tenants.limits) == dict.fromkeys(uuids, 10 * GiB)

    def limits_here_and_in_a_task():
        task = ray.remote(tenants.limits).options(**on_the_gpu_node).remote()
        return list(tenants.limits().values()), list(get(task).values())

    on_the_gpu_node = on(cluster.nodes[1])
    assert run(own, limits_here_and_in_a_task) == ([4 * GiB], [10 * GiB] * 2)


def test_fractions_are_enforced_and_no_gpu_gets_none(cluster, init):
    init(rayquota.runtime_env(fractions=True))
    quarter = Plain.options(num_gpus=0.25).remote()
    none = Plain.options(**on(cluster.nodes[1])).remote()
    assert run(quarter, tenants.total) == 12 * GiB
    assert not run(quarter, tenants.take, 12 * GiB)
    run(none, lambda: os.environ.update(CUDA_VISIBLE_DEVICES="0"))
    assert not run(none, tenants.take, GiB)

    # One worker may serve tasks with different fractions, each under its own limit.
    task = ray.remote(lambda: list(tenants.limits().values()))
    assert [get(task.options(num_gpus=n).remote()) for n in (0.125, 0.5)] == [[6 * GiB], [24 * GiB]]


def leave_room_only_on(card):
    groups = [ray.util.placement_group([{"GPU": 0.6}]) for _ in range(2)]
    assert all(group.wait(DEADLINE) for group in groups)
    (group,) = (group for group in groups if seating._cards_of(group) == [str(card)])
    ray.util.remove_placement_group(group)


@pytest.mark.parametrize("job", [{"gpu_memory": "10GiB"}, {"fractions": True}])
def test_tasks_that_change_card_need_no_retries(cluster, init, job):
    init(rayquota.runtime_env(**job))
    task = ray.remote(lambda: tenants.card()).options(num_gpus=0.6, max_retries=0)
    uuids = cluster.nodes[1].simulator.uuids
    other = 1 - uuids.index(get(task.remote()))
    leave_room_only_on(other)
    assert get(task.remote()) == uuids[other]


def test_a_worker_handed_another_card_exits_rather_than_use_the_old_one(
    cluster, init, told, tmp_path
):
    def start_cuda_when_idle():
        while not (tmp_path / "idle").exists():
            time.sleep(0.01)
        tenants.card()
        (tmp_path / "started").touch()

    def first():
        threading.Thread(target=start_cuda_when_idle).start()
        return int(ray.get_runtime_context().get_accelerator_ids()["GPU"][0])

    init(rayquota.runtime_env("10GiB"))
    task = ray.remote(num_gpus=0.6, max_calls=0)(lambda function: function())
    other = 1 - get(task.remote(first))
    (tmp_path / "idle").touch()
    eventually((tmp_path / "started").exists)
    leave_room_only_on(other)
    assert get(task.remote(tenants.card)) == cluster.nodes[1].simulator.uuids[other]
    eventually(lambda: told("gave it another card"))


def test_a_setup_hook_that_takes_memory_is_named(init):
    base = {"worker_process_setup_hook": lambda: tenants.take(GiB)}
    init(rayquota.runtime_env("10GiB", base=base))
    with pytest.raises(ray.exceptions.RayActorError, match="as by a worker_process_setup_hook"):
        run(Plain.options(num_gpus=0.1).remote(), int)


@pytest.mark.parametrize("hook", ["cluster.tenants.setup_hook", tenants.setup_hook])
@pytest.mark.parametrize("job_wide", [False, True])
def test_beside_a_users_setup_hook_and_preload(init, hook, job_wide):
    base = {"worker_process_setup_hook": hook, "env_vars": {"LD_PRELOAD": "libresolv.so.2"}}
    init(rayquota.runtime_env(base=base) if job_wide else base)

    def describe():
        with open("/proc/self/maps") as maps:
            return tenants.total(), os.environ["HOOK_RUNS"], "libresolv" in maps.read()

    actors = [Limited.remote(), *[Plain.options(num_gpus=0.1).remote() for _ in range(job_wide)]]
    seen = get([actor.run.remote(describe) for actor in actors])
    assert seen == [(4 * GiB, "x", True), (48 * GiB, "x", True)][: len(actors)]


def test_run_reaches_a_running_clusters_workers_from_a_node_with_no_gpu(cluster):
    init = "ray.init(runtime_env={'worker_process_setup_hook': 'cluster.tenants.setup_hook'})"
    code = UNMODIFIED.format(init=init)
    head = cluster.nodes[0].environment
    assert "saw 5 x" in under_run(cluster, "--gpu-memory", "5GiB", code=code, env=head).stdout


def test_run_enforces_fractions_in_a_program_that_never_calls_init(cluster):
    assert "saw 12 -" in under_run(cluster, "--fractions", code=UNMODIFIED.format(init="")).stdout


def test_the_programs_own_runtime_env_wins_on_a_cluster_that_it_starts(cluster):
    init = (
        "import rayquota; ray.init('local', num_cpus=1, include_dashboard=False, "
        "object_store_memory=1 << 27, _temp_dir=__import__('os').environ['HOME'] + '/r', "
        "runtime_env=rayquota.runtime_env('7GiB'))"
    )
    code = UNMODIFIED.format(init=init)
    assert "saw 7 -" in under_run(cluster, "--gpu-memory", "5GiB", code=code).stdout


def test_run_shares_one_quota_between_the_command_and_its_workers(cluster):
    code = (
        "from cluster.helpers import *; assert tenants.take(3 << 30); "
        "worker = Plain.options(num_gpus=0.1).remote(); "
        "print('fits', [run(worker, tenants.take, gib << 30) for gib in (3, 1)])"
    )
    assert "fits [False, True]" in under_run(cluster, "--gpu-memory", "5GiB", code=code).stdout


def test_run_says_when_it_cannot_reach_the_workers(cluster, init):
    code = f"""
import ray, rayquota
from ray.job_submission import JobSubmissionClient
client = JobSubmissionClient("http://{init().dashboard_url}")
for attempt in lambda: ray.init("ray://127.0.0.1:1"), lambda: client.submit_job(entrypoint="true"):
    try:
        attempt()
    except rayquota.RayquotaError as error:
        print(error)
"""
    environment = {k: v for k, v in cluster.nodes[1].environment.items() if k != "RAY_ADDRESS"}
    said = under_run(cluster, "--gpu-memory", "5GiB", code=code, env=environment).stdout
    assert "over ray://" in said and "rayquota.runtime_env" in said
    assert "ray job submit -- rayquota run" in said


def test_submitted_jobs(init, tmp_path, monkeypatch):
    dashboard = f"http://{init().dashboard_url}"
    monkeypatch.delenv("RAY_ADDRESS")
    client = JobSubmissionClient(dashboard)
    (tmp_path / "app.py").write_text(UNMODIFIED.format(init="ray.init()"))
    app = f"{sys.executable} {tmp_path / 'app.py'}"
    hooked = {"worker_process_setup_hook": "cluster.tenants.setup_hook"}
    jobs = {
        "saw 6 x": client.submit_job(
            entrypoint=app, runtime_env=rayquota.runtime_env("6GiB", base=hooked)
        ),
        "saw 12 -": client.submit_job(
            entrypoint=f"{sys.executable} -m rayquota run --fractions -- {app}"
        ),
    }
    for expected, job in jobs.items():
        eventually(lambda job=job: client.get_job_status(job).is_terminal())
        assert expected in client.get_job_logs(job)


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_under_uv_run(cluster, tmp_path):
    code = UNMODIFIED.format(init="") + (
        "from cluster.helpers import *\n"
        "print(run(Limited.remote(), tenants.total) >> 30, ray.get_runtime_context().runtime_env)"
    )
    (tmp_path / "app.py").write_text(code)
    uv = ["uv", "run", "--offline", "--no-project", "--python", sys.executable, "app.py"]
    command = ["-m", "rayquota", "run", "--fractions", "--", *uv]
    said = python(*command, env=cluster.nodes[0].environment, cwd=tmp_path).stdout
    assert "saw 12 -\n4 " in said and "uv run" in said


def test_status_covers_every_node(cluster, init):
    init()
    actor = Limited.options(name="seen").remote()
    assert run(actor, tenants.take, GiB)
    assert "seen" in [quota["name"] for quota in quotas()]

    said = python("-m", "rayquota", "status", "--json", "--address", cluster.address).stdout
    nodes = sorted(json.loads(said)["nodes"], key=lambda node: len(node["cards"]))
    assert [[card["uuid"] for card in node["cards"]] for node in nodes] == [
        [],
        cluster.nodes[1].simulator.uuids,
    ]
    assert nodes[0]["node"] != nodes[1]["node"]
    assert "seen" in [quota["name"] for quota in nodes[1]["quotas"]]


def test_the_doctor_examines_every_node(cluster):
    said = python("-m", "rayquota", "doctor", "--address", cluster.address).stdout
    assert all(uuid in said for uuid in cluster.nodes[1].simulator.uuids)
    assert said.count("ok   ledger") == 2
    assert "Quotas are enforced on 2 cards" in said


def test_an_address_with_no_cluster_is_refused(cluster):
    from rayquota.cluster.nodes import connect

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(rayquota.RayquotaError, match="Can't reach a Ray"), connect(address):
            pass
