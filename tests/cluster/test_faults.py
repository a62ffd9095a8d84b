"""Nothing runs unlimited, and the cause reaches the driver, when a node or a worker is at fault."""

import os
import signal
import site
import sys
import venv
from pathlib import Path

import pytest
import ray
from cluster import tenants
from cluster.helpers import IMPORTS, Limited, Plain, get, node_of, on, python, quotas, reserved, run
from cluster.tenants import GiB
from harness import eventually

import rayquota


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("elsewhere"))  # Ray adds this to its workers' path.
        with rayquota.testing.cluster(gpus="1x48GiB", env=IMPORTS) as started:
            yield started


@pytest.fixture
def add_node(cluster):
    """Adds nodes for one test."""
    yield cluster.add_node
    for node in cluster.nodes[1:]:
        cluster.remove_node(node)


@pytest.fixture
def bare_node(add_node, tmp_path, monkeypatch):
    """A node whose Python has everything that this one has, but rayquota."""
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = tmp_path.glob("bare/lib/*/site-packages")
    for folder in [Path(ray.__file__).parents[1], *site.getsitepackages()]:
        for entry in Path(folder).iterdir():
            link = packages / entry.name
            if "rayquota" not in entry.name and entry.suffix != ".pth" and not link.exists():
                link.symlink_to(entry)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "bare/bin/python"))
        return add_node("1x48GiB", resources={"bare": 9})


def starting_with(folder, code):
    """A runtime environment whose workers run this code as Python starts."""
    (folder / "sitecustomize.py").write_text(code)
    return {"env_vars": {"PYTHONPATH": f"{folder}:${{PYTHONPATH}}"}}


def touch(path):
    return ray.remote(max_retries=0)(lambda: Path(path).touch())


def test_a_node_without_rayquota_runs_nothing(cluster, bare_node, tmp_path, told):
    ran = tmp_path / "ran"

    @ray.remote
    class Toucher:
        def __init__(self):
            ran.touch()

    options = {**rayquota.options("4GiB", **on(cluster.nodes[0])), **on(bare_node)}
    with pytest.raises(ray.exceptions.RayActorError) as error:
        get(Toucher.options(**options).remote().__ray_ready__.remote())
    assert "No module named 'rayquota'" in str(error.value)
    assert "rayquota_must_be_installed_on_every_node" in str(error.value)

    with pytest.raises(ray.exceptions.WorkerCrashedError):
        get(touch(ran).options(**options).remote())
    eventually(lambda: told("No module named 'rayquota'"))
    assert not ran.exists()

    with pytest.raises(rayquota.CardError, match="isn't installed on node"):
        Limited.options(resources={"bare": 1}).remote()
    assert bare_node.id in rayquota.options("4GiB")["label_selector"]["ray.io/node-id"]
    (message,) = (error for node in rayquota.status()["nodes"] for error in node["errors"])
    assert "isn't installed on node" in message

    job = (
        "import ray, rayquota; ray.init(runtime_env=rayquota.runtime_env('4GiB')); "
        "actor = ray.remote(resources={'bare': 1})(type('A', (), {})).remote(); "
        "ray.get(actor.__ray_ready__.remote())"
    )
    assert "No module named 'rayquota'" in python("-c", job, check=False).stderr

    # A copy that pip didn't install has no start-up hook.
    options["runtime_env"]["env_vars"]["PYTHONPATH"] = str(Path(rayquota.__file__).parents[1])
    with pytest.raises(ray.exceptions.RayActorError, match=r"lacks rayquota\.pth"):
        get(Toucher.options(**options).remote().__ray_ready__.remote())
    assert not ran.exists()


def test_an_unwritable_ledger_stops_actors_and_tasks(cluster, tmp_path):
    (tmp_path / "file").touch()
    broken = {"env_vars": {"RAYQUOTA_DIR": str(tmp_path / "file/ledger")}}
    with pytest.raises(ray.exceptions.RayActorError, match="RAYQUOTA_DIR"):
        run(Limited.options(runtime_env=broken).remote(), int)

    class Argument:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    task = rayquota.remote(gpu_memory="1GiB", runtime_env=broken)(lambda _: None)
    with pytest.raises(rayquota.LedgerError, match="RAYQUOTA_DIR"):
        get(task.remote(Argument()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("private.NAMES['assign_cards'] += '_moved'", "set_visible_accelerator_ids_moved"),
        ("private.NAMES['assign_cards'] = 'ray._private.utils:get_num_cpus'", "without calling"),
    ],
    ids=["renamed", "no longer called"],
)
def test_a_ray_whose_hook_has_moved_stops_the_worker(cluster, tmp_path, change, message):
    moved = starting_with(tmp_path, f"from rayquota.cluster import private; {change}")
    with pytest.raises(ray.exceptions.RayActorError, match=message):
        run(Limited.options(runtime_env=moved).remote(), int)


def test_a_lost_node_ends_its_group_and_a_restartable_actor_moves(cluster, add_node, told):
    doomed = add_node("1x24GiB", env=IMPORTS)
    actor = Limited.options(max_restarts=1, max_task_retries=-1).remote()
    assert node_of(actor) == doomed.id
    group = rayquota.group("4GiB", ranks=2, name="pair")
    ranks = {node_of(rank): rank for rank in group.launch(Plain)}

    cluster.remove_node(doomed)
    assert node_of(actor) == cluster.nodes[0].id
    assert run(actor, tenants.total) == 4 * GiB
    with pytest.raises(ray.exceptions.RayActorError):
        eventually(lambda: run(ranks[cluster.nodes[0].id], int))
    with pytest.raises(rayquota.RayquotaError, match="'pair' has ended because it lost node"):
        group.options(0)
    eventually(lambda: told("lost node"))
    ray.kill(actor)
    eventually(lambda: not reserved())


def test_an_orphan_stays_charged_and_is_named_to_whoever_needs_its_room(cluster, tmp_path):
    parent = Limited.options(gpu_memory="40GiB", name="parent").remote()
    child, _ = run(parent, tenants.take_in_child, 30 * GiB, "exec")
    try:
        os.kill(run(parent, os.getpid), signal.SIGKILL)
        (orphan,) = eventually(lambda: [m for q in quotas() for m in q["members"] if m["orphan"]])
        assert orphan["pid"] == child and orphan["cards"][0]["used"] >= 30 * GiB

        hasty = starting_with(
            tmp_path, "from rayquota.quota import Quota; Quota.promise.__defaults__ = (1,)"
        )
        with pytest.raises(ray.exceptions.RayActorError, match=r"AdmissionError.*parent"):
            run(Limited.options(gpu_memory="20GiB", runtime_env=hasty).remote(), int)

        patient = Limited.options(gpu_memory="20GiB", name="patient").remote()
        eventually(lambda: "patient" in [quota["name"] for quota in quotas()])
    finally:
        os.kill(child, signal.SIGKILL)
    assert run(patient, tenants.take, 19 * GiB)
