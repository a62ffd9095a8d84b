"""What can be checked without starting Ray."""

import inspect
import json
import os
import re
import types
from pathlib import Path

import pytest
import ray
from cluster.helpers import Limited, python
from cluster.tenants import GiB, MiB
from hypothesis import given, settings
from hypothesis import strategies as st

import rayquota
from rayquota.cluster import launch, private, shares

PACKAGE = Path(rayquota.__file__).parent


@pytest.mark.parametrize("name", private.NAMES)
def test_rays_private_names_are_where_we_expect(name):
    assert private.find(name) is not None


def test_rays_private_constants_are_what_we_expect():
    from ray._private import ray_constants
    from ray._private.runtime_env import constants
    from ray.dashboard.modules.job.job_supervisor import JobSupervisor

    assert private.SETUP_HOOK_VARIABLE == ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR
    assert private.JOB_CONFIG_VARIABLE == constants.RAY_JOB_CONFIG_JSON_ENV_VAR
    assert f"{JobSupervisor.__module__}.{JobSupervisor.__name__}" == private.JOB_SUPERVISOR
    assert Path(f"{Path(ray.__file__).parents[1]}{private.WORKER_SCRIPT}").exists()


def test_only_one_module_uses_rays_private_names():
    pattern = re.compile(r"\bray(\.\w+)*\._[a-z]|\bray\.(experimental|core)|core_worker|__RAY_")
    users = [path.name for path in PACKAGE.rglob("*.py") if pattern.search(path.read_text())]
    assert users == ["private.py"]


@settings(derandomize=True, deadline=None, database=None)
@given(capacity=st.integers(GiB, 1024 * GiB), part=st.floats(0, 1))
def test_a_fraction_covers_its_bytes_after_rays_truncation(capacity, part):
    size = max(MiB, int(capacity * part))
    fraction = shares.fraction_for(size, capacity)
    units = int(fraction * 10_000)
    assert units / 10_000 == fraction <= 1
    assert (units - 4) * capacity < size * 10_000 <= units * capacity
    assert shares.bytes_of(fraction, capacity) >= size


def test_importing_and_asking_for_status_load_neither_ray_nor_torch():
    code = (
        "import sys; assert 'rayquota' not in sys.modules; "
        "import rayquota, rayquota.cluster.launch; "
        "print(rayquota.usage(), len(rayquota.status()['nodes']), "
        "bool(rayquota.runtime_env('1GiB')), {'ray', 'torch'} & set(sys.modules))"
    )
    assert python("-c", code).stdout == "None 1 True set()\n"


def test_every_public_name_exists():
    assert all(getattr(rayquota, name) for name in rayquota.__all__)


def test_decorating_needs_no_cluster_and_keeps_the_documentation():
    @rayquota.remote(gpu_memory="1GiB")
    def embed(text: str, *, normalise: bool = True):
        """Embed some text."""

    assert (embed.__name__, embed.__doc__) == ("embed", "Embed some text.")
    assert list(inspect.signature(embed).parameters) == ["text", "normalise"]
    assert Limited.options(gpu_memory="2GiB").__doc__ == "Runs whatever it is sent."
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rayquota.remote(gpu_memory="20G"), "20GiB"),
        (lambda: rayquota.remote(gpu_memory=20), "20"),
        (lambda: rayquota.remote(gpu_memory="1GiB", num_gpus=0.5), "Remove num_gpus"),
        (lambda: rayquota.remote(gpu_memory="1GiB", max_calls=0)(lambda: 0), "fresh worker"),
        (lambda: rayquota.remote(gpu_memory="1GiB")(ray.remote(lambda: 0)), "rayquota.options"),
        (lambda: rayquota.remote(lambda: 0, gpu_memory="1GiB"), "only named options"),
        (lambda: types.new_class("Derived", (Limited,)), "can't be a base class"),
        (lambda: Limited.options(num_gpus=1), "Remove num_gpus"),
        (lambda: Limited.options(gpu_memory="lots"), "lots"),
        (lambda: rayquota.options("1GiB", num_gpus=1), "Remove num_gpus"),
        (lambda: rayquota.options("9GiB", card_memory="8GiB"), "largest that fits is 8"),
        (lambda: rayquota.runtime_env("1GiB", fractions=True), "not both"),
        (lambda: rayquota.group("1GiB", ranks=0), "1 or more"),
        (lambda: rayquota.testing.cluster(3, ["1x8GiB"]).__enter__(), "nodes is 3"),
    ],
)
def test_a_mistake_fails_at_the_call(call, message):
    with pytest.raises(rayquota.RayquotaError, match=message):
        call()
    assert not ray.is_initialized()


def test_a_bare_decorator_is_told_what_is_missing():
    with pytest.raises(TypeError, match=r"missing .* 'gpu_memory'"):
        rayquota.remote(lambda: 0)


def test_options_merge_without_changing_the_callers_and_are_plain_data():
    theirs = {"env_vars": {"A": "a"}, "pip": ["x"]}
    options = rayquota.options("20GiB", card_memory="80GiB", num_cpus=2, runtime_env=theirs)
    assert json.loads(json.dumps(options)) == options
    assert (options["num_gpus"], options["num_cpus"]) == (0.25, 2)
    assert options["runtime_env"]["pip"] == ["x"] and options["runtime_env"]["env_vars"]["A"] == "a"
    assert theirs == {"env_vars": {"A": "a"}, "pip": ["x"]}


def test_run_gives_ray_the_quota_even_in_a_python_without_rayquota():
    earlier = json.dumps({"runtime_env": {"env_vars": {"A": "a"}}, "metadata": {"m": "1"}})
    environ = launch.job_environment(
        {**os.environ, private.JOB_CONFIG_VARIABLE: earlier},
        name="n",
        key="k",
        limit=GiB,
        fractions=False,
    )
    config = json.loads(environ[private.JOB_CONFIG_VARIABLE])
    assert config["metadata"] == {"m": "1"} and config["runtime_env"]["env_vars"]["A"] == "a"
    assert "rayquota" in config["runtime_env"]["worker_process_setup_hook"]

    code = f"import os, ray; print(os.environ[{private.JOB_CONFIG_VARIABLE!r}])"
    assert python("-c", code, env=environ).stdout.strip() == earlier


USERS_TEST = """
import os, pytest, ray

pytestmark = pytest.mark.gpu_cluster(gpus="3x8GiB")

def test_cards(gpu_cluster):
    assert ray.cluster_resources()["GPU"] == len(gpu_cluster.nodes[0].simulator.uuids) == 3
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
"""
LATER_TEST = """
import os, ray

def test_restored():
    assert not ray.is_initialized() and "RAY_ADDRESS" not in os.environ
    assert os.environ["HOME"] == {home!r}
"""


def test_the_fixture_is_there_only_for_those_who_ask(tmp_path):
    (tmp_path / "test_a.py").write_text(USERS_TEST)
    (tmp_path / "test_b.py").write_text(LATER_TEST.format(home=os.environ["HOME"]))
    unasked = python("-m", "pytest", "test_a.py", cwd=tmp_path, check=False)
    assert "fixture 'gpu_cluster' not found" in unasked.stdout

    (tmp_path / "conftest.py").write_text("pytest_plugins = ['rayquota.testing']")
    strict = "--strict-markers", "-Werror::pytest.PytestDeprecationWarning"
    assert "2 passed" in python("-m", "pytest", *strict, cwd=tmp_path).stdout
