"""Ray clusters on simulated cards, for testing distributed GPU code with no GPU.

Add `pytest_plugins = ["rayquota.testing"]` to a conftest.py to get the `gpu_cluster` fixture.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import site
import socket
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayquota.cluster import private
from rayquota.errors import RayquotaError
from rayquota.simulator import Simulator

if TYPE_CHECKING:
    import pytest

_CPUS = 16
_NODE_SETTINGS = {
    "RAY_enable_worker_prestart": "0",  # Or Ray starts a worker for each pretended CPU.
    "RAY_worker_niceness": "0",  # Or anything else on a busy machine starves the workers.
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "120",
}


@contextlib.contextmanager
def loopback() -> Iterator[None]:
    """Keep any Ray or vLLM started in this block on loopback, with its outside probes off.

    The block has a temporary `HOME`, Ray folder and token, and no `RAY_ADDRESS`, so a plain
    `ray.init()` won't join another cluster on this machine.
    """
    # Not under TMPDIR, which may be too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="rq", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "off",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        with private.local_only(), _environment({**os.environ, **settings}):
            os.environ.pop("RAY_ADDRESS", None)
            yield


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    try:
        _replace_environment(variables)
        yield
    finally:
        _replace_environment(before)


def _replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@dataclass
class Node:
    """A node of a test cluster.

    Attributes:
        id: Ray's id for it.
        simulator: Its cards and their books, or None if it has no GPU.
        ledger: Its `RAYQUOTA_DIR`.
        environment: What to start a process with, for it to be on this node.
    """

    id: str
    simulator: Simulator | None
    ledger: Path
    environment: dict[str, str]


class Cluster:
    """A running test cluster. Made by `cluster`.

    Attributes:
        nodes: The live nodes, the head first.
    """

    def __init__(self, cleanup: contextlib.ExitStack, dashboard: bool) -> None:
        from ray import cluster_utils

        self.nodes: list[Node] = []
        self._cleanup = cleanup
        self._dashboard = dashboard
        self._ray: Any = cluster_utils.Cluster()
        self._processes: dict[str, Any] = {}

    @property
    def address(self) -> str:
        """The head's `HOST:PORT`."""
        return str(self._ray.address)

    def add_node(
        self,
        gpus: str | None,
        *,
        cpus: int = _CPUS,
        resources: Mapping[str, float] | None = None,
        env: Mapping[str, str] | Callable[[list[str]], Mapping[str, str]] | None = None,
        **simulator_options: Any,
    ) -> Node:
        """Start a node with these cards, such as "2x48GiB", or with none.

        Args:
            gpus: Its simulated cards.
            cpus: How many CPUs Ray believes it has.
            resources: Its custom Ray resources.
            env: Variables to start its Ray with, such as `CUDA_VISIBLE_DEVICES`, or a function
                that makes them from its cards' UUIDs.
            **simulator_options: Arguments of `rayquota.simulator.Simulator`.
        """
        keep = self._cleanup.enter_context
        ledger = Path(keep(tempfile.TemporaryDirectory(prefix="rayquota-test-", dir="/dev/shm")))
        simulator = keep(Simulator(gpus, **simulator_options)) if gpus else None
        if callable(env):
            env = env(simulator.uuids if simulator else [])
        environment = {
            **(simulator.environment() if simulator else os.environ),
            "RAYQUOTA_DIR": str(ledger),
            **(env or {}),
        }
        arguments: dict[str, Any] = {"num_cpus": cpus, "resources": dict(resources or {})}
        if simulator:
            # Ray would look for the cards from this process, which doesn't have them.
            visible = environment.get("CUDA_VISIBLE_DEVICES")
            arguments["num_gpus"] = len(visible.split(",") if visible else simulator.uuids)
            accelerator = f"SIM{simulator.capacities[0] >> 30}G"
            arguments["labels"] = {"ray.io/accelerator-type": accelerator}
            arguments["resources"][f"accelerator_type:{accelerator}"] = 1
        if not self.nodes:
            arguments.update(include_dashboard=self._dashboard, dashboard_port=0)
            # Jobs are submitted through this agent, whose usual port another cluster may have.
            with socket.create_server(("127.0.0.1", 0)) as free:
                arguments["dashboard_agent_listen_port"] = free.getsockname()[1]
        with _environment({**_NODE_SETTINGS, **environment}):
            processes = self._ray.add_node(**arguments)
            started_with = dict(os.environ)
        if not self.nodes:
            # Starting the head may have turned on authentication, which its clients need too.
            os.environ.update({k: v for k, v in started_with.items() if k.startswith("RAY_AUTH")})
            os.environ["RAY_ADDRESS"] = self.address
        environment = {**started_with, "RAY_ADDRESS": self.address}
        node = Node(processes.node_id, simulator, ledger, environment)
        self._processes[node.id] = processes
        self.nodes.append(node)
        return node

    def remove_node(self, node: Node, *, graceful: bool = True) -> None:
        """Stop a node. Unless `graceful`, kill it, which Ray takes some seconds to notice."""
        if node is self.nodes[0]:
            raise RayquotaError("The head node can't be removed.")
        self._ray.remove_node(self._processes.pop(node.id), allow_graceful=graceful)
        self.nodes.remove(node)

    def _shut_down(self) -> None:
        import ray

        ray.shutdown()
        self._ray.shutdown()


@contextlib.contextmanager
def cluster(
    nodes: int | None = None,
    gpus: str | Sequence[str | None] | None = "2x48GiB",
    *,
    runtime_env: Mapping[str, Any] | None = None,
    connect: bool = True,
    dashboard: bool = False,
    **node_options: Any,
) -> Iterator[Cluster]:
    """Run a Ray cluster on loopback, each of whose nodes has its own simulated cards and ledger.

        with rayquota.testing.cluster(nodes=2, gpus="2x48GiB"):
            assert ray.cluster_resources()["GPU"] == 4

    Args:
        nodes: How many nodes, the head included. By default one, or one for each entry of `gpus`.
        gpus: Every node's cards, or a list with each node's, where None is a node with no GPU.
        runtime_env: The job's runtime environment.
        connect: Call `ray.init`. Either way, `RAY_ADDRESS` names the cluster within the block.
        dashboard: Start the dashboard, which job submission needs.
        **node_options: Arguments of `Cluster.add_node`, for every node.
    """
    import ray

    alike = 1 if nodes is None else nodes
    specs = [gpus] * alike if gpus is None or isinstance(gpus, str) else list(gpus)
    if not specs:
        raise RayquotaError("A test cluster needs at least one node.")
    if nodes not in (None, len(specs)):
        raise RayquotaError(f"nodes is {nodes}, but gpus describes {len(specs)}.")
    if ray.is_initialized():
        raise RayquotaError("This process is already connected to Ray. Call ray.shutdown() first.")

    with loopback(), contextlib.ExitStack() as cleanup:
        started = Cluster(cleanup, dashboard)
        try:
            for spec in specs:
                started.add_node(spec, **node_options)
            if connect:
                ray.init(started.address, runtime_env=dict(runtime_env or {}))
            yield started
        finally:
            started._shut_down()


@contextlib.contextmanager
def real_cluster(uuids: Sequence[str]) -> Iterator[None]:
    """Run and join a one-node Ray cluster on loopback that has these of this machine's cards."""
    import ray

    with loopback():
        os.environ.update(_NODE_SETTINGS, CUDA_VISIBLE_DEVICES=",".join(uuids))
        try:
            ray.init("local", num_cpus=_CPUS, include_dashboard=False, object_store_memory=1 << 28)
            yield
        finally:
            ray.shutdown()


def pytest_configure(config: pytest.Config) -> None:
    """Add the `gpu_cluster` fixture. Only a run that names this module as a plugin gets here."""
    import pytest

    @pytest.fixture(scope="module")
    def gpu_cluster(request: pytest.FixtureRequest) -> Iterator[Cluster]:
        """A cluster for this module's tests, which its `gpu_cluster` mark can describe."""
        mark = request.node.get_closest_marker("gpu_cluster")
        with cluster(*mark.args, **mark.kwargs) if mark else cluster() as started:
            yield started

    fixtures = types.ModuleType(f"{__name__}.fixtures")
    vars(fixtures).update(gpu_cluster=gpu_cluster)
    config.addinivalue_line("markers", "gpu_cluster(...): arguments of rayquota.testing.cluster")
    config.pluginmanager.register(fixtures)
