"""Every use of a name that Ray doesn't promise to keep.

Ray is imported only inside the functions, because Python's start-up hook reads the constants.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
from importlib import import_module

from rayquota.errors import RayquotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any, NoReturn

WORKER_SCRIPT = "/ray/_private/workers/default_worker.py"
JOB_SUBMISSION_MODULE = "ray.dashboard.modules.job.sdk"
JOB_SUPERVISOR = "ray.dashboard.modules.job.job_supervisor.JobSupervisor"
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"
JOB_CONFIG_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"

NAMES = {
    "assign_cards": "ray._private.utils:set_visible_accelerator_ids",
    "return_cards": "ray._private.utils:reset_visible_accelerator_env_vars",
    "encode_runtime_env": "ray._private.utils:get_runtime_env_info",
    "format_traceback": "ray._private.utils:format_error_message",
    "run_setup_hook": "ray._private.runtime_env.setup_hook:load_and_execute_setup_hook",
    "worker": "ray._private.worker:global_worker",
    "connect": "ray._private.worker:connect",
    "connect_client": "ray.client_builder:ClientBuilder.connect",
    "submit_job": f"{JOB_SUBMISSION_MODULE}:JobSubmissionClient.submit_job",
    "submit_actor": "ray.actor:ActorClass._remote",
    "submit_task": "ray.remote_function:RemoteFunction._remote",
    "load_class": "ray._private.function_manager:FunctionActorManager.load_actor_class",
    "load_function": "ray._private.function_manager:FunctionActorManager.get_execution_info",
    "execution_info": "ray._private.function_manager:FunctionExecutionInfo",
    "state": "ray._private.state:state",
    "actor_record": "ray._private.state:GlobalState.actor_table",
    "free_resources": "ray._private.state:available_resources_per_node",
    "worker_record": "ray.core.generated.gcs_pb2:WorkerTableData",
    "store_put": "ray.experimental.internal_kv:_internal_kv_put",
    "store_get": "ray.experimental.internal_kv:_internal_kv_get",
    "store_delete": "ray.experimental.internal_kv:_internal_kv_del",
    "store_list": "ray.experimental.internal_kv:_internal_kv_list",
    "tell_driver": "ray._private.utils:push_error_to_driver",
    "multi_node": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "find_cluster": "ray._private.services:canonicalize_bootstrap_address_or_die",
}


def find(name: str) -> Any:
    """The object that `NAMES` lists under this name."""
    return getattr(*_locate(name))


def _locate(name: str) -> tuple[Any, str]:
    module, _, path = NAMES[name].partition(":")
    *owners, attribute = path.split(".")
    try:
        owner = functools.reduce(getattr, owners, import_module(module))
        getattr(owner, attribute)
    except (ImportError, AttributeError) as error:
        raise RayquotaError(
            f"rayquota needs {module}.{path}, which Ray {import_module('ray').__version__} "
            "doesn't have. Upgrade rayquota, or install a Ray that it supports."
        ) from error
    return owner, attribute


def _wrap(name: str, around: Callable[..., Any]) -> None:
    """Send calls of a Ray function to `around(original, ...)`."""
    owner, attribute = _locate(name)
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, attribute, wrapper)


# In a worker


def around_tasks(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Call `before` once Ray has assigned an actor's or task's cards and before it imports the
    code, and `after` when a task that had cards has ended."""

    def followed_by(action: Callable[[], None]) -> Callable[..., Any]:
        def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            action()
            return result

        return around

    _wrap("assign_cards", followed_by(before))
    _wrap("return_cards", followed_by(after))


def before_user_code(check: Callable[[], None]) -> None:
    """Call `check` just before this worker loads an actor's class or a task's function."""

    def load(original: Callable[..., Any], *args: Any) -> Any:
        check()
        return original(*args)

    _wrap("load_class", load)
    _wrap("load_function", load)


def edit_tracebacks(edit: Callable[[str], str]) -> None:
    """Pass the traceback of each error that leaves this worker through `edit`."""

    def format_traceback(original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        text = original(*args, **kwargs)
        with contextlib.suppress(Exception):  # Nothing may keep the error from its caller.
            text = edit(text)
        return text

    _wrap("format_traceback", format_traceback)


def withhold_from_children(variable: str) -> None:
    """Stop actors and tasks created here from inheriting one of this worker's `env_vars`."""
    from ray.runtime_env import RuntimeEnv

    def blanked(runtime_env: dict[str, Any] | None) -> Any:
        fields = dict(runtime_env or {})
        return RuntimeEnv(**{**fields, "env_vars": {variable: "", **fields.get("env_vars", {})}})

    def submit_actor(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        options["runtime_env"] = blanked(options.get("runtime_env"))
        return original(*args, **options)

    def submit_task(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        encoded = json.loads(options.get("serialized_runtime_env_info") or "{}")
        runtime_env = blanked(json.loads(encoded.get("serializedRuntimeEnv", "{}")))
        options["serialized_runtime_env_info"] = encode(runtime_env, serialize=True)
        return original(*args, **options)

    encode = find("encode_runtime_env")
    _wrap("submit_actor", submit_actor)
    _wrap("submit_task", submit_task)


def stop_worker(message: str) -> NoReturn:
    """End this worker in place of what it was about to run. Ray reports the message and retries."""
    stop = SystemExit(1)
    stop.ray_terminate_msg = message  # type: ignore[attr-defined]
    raise stop


def fail_task(error: Exception) -> None:
    """Make the task about to run raise `error`, with neither its function nor its arguments
    loaded, and then end this worker. A crash would keep the message out of the exception."""
    worker = find("worker")
    manager = worker.function_actor_manager

    def fail(*args: Any, **kwargs: Any) -> NoReturn:
        raise error

    def failing_function(job: Any, descriptor: Any) -> Any:
        manager._num_task_executions[descriptor.function_id] = 0
        return find("execution_info")(fail, descriptor.function_name, max_calls=1)

    manager.execution_infos.clear()
    manager.get_execution_info = failing_function
    worker.deserialize_objects = fail


def retire_worker() -> NoReturn:
    """After a task, end this worker as `max_calls` does: once no one needs the objects it owns."""
    raise SystemExit(0)


def node_gpu_ids() -> list[str] | None:
    """The CUDA_VISIBLE_DEVICES entries that this node's Ray was started with, if any."""
    ids: list[str] | None = find("worker").original_visible_accelerator_ids.get("GPU")
    return ids


def job_setup_hook() -> str | None:
    """The job's own setup hook, which one set on an actor or task displaces."""
    worker = find("worker")
    job = worker.current_job_id
    # The worker's copy of the job's configuration arrives only with its first task.
    config = _job_record(job.hex()).config.runtime_env_info.serialized_runtime_env
    hook: str | None = json.loads(config or "{}").get("env_vars", {}).get(SETUP_HOOK_VARIABLE)
    return hook


def run_setup_hook(hook: str) -> None:
    if error := find("run_setup_hook")(hook):
        raise RuntimeError(error)


def cluster_and_job() -> str:
    """A name for this job that no other cluster's job has."""
    worker = find("worker")
    return f"{worker.node.session_name}-{worker.current_job_id.hex()}"


def tell_driver(message: str) -> None:
    worker = find("worker")
    find("tell_driver")(worker, "rayquota", message, job_id=worker.current_job_id)


# In a driver


def edit_job_runtime_env(edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Pass each new job's runtime environment through `edit`, after Ray has merged every source."""

    def connect(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if config := kwargs.get("job_config"):
            config.set_runtime_env(edit(dict(config.runtime_env or {})))
        return original(*args, **kwargs)

    _wrap("connect", connect)


def after_connecting(action: Callable[[], None]) -> None:
    """Call `action` whenever this driver has joined a cluster."""

    def connect(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        action()

    _wrap("connect", connect)


def before_client_connects(check: Callable[[dict[str, Any]], None]) -> None:
    """Show `check` the runtime environment of each `ray://` connection."""

    def connect(original: Callable[..., Any], builder: Any) -> Any:
        check(builder._job_config.runtime_env or {})
        return original(builder)

    _wrap("connect_client", connect)


def before_job_is_submitted(check: Callable[[dict[str, Any]], None]) -> None:
    """Show `check` the runtime environment of each job that goes to the Jobs API."""

    def submit(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check(kwargs.get("runtime_env") or {})
        return original(*args, **kwargs)

    _wrap("submit_job", submit)


@contextlib.contextmanager
def local_only() -> Iterator[None]:
    """Apply RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, which Ray reads only when it is imported."""
    before = find("multi_node")
    setattr(*_locate("multi_node"), False)
    try:
        yield
    finally:
        setattr(*_locate("multi_node"), before)


def resolve_address(address: str) -> str:
    """The host and port of the cluster that `ray.init(address)` would join."""
    return str(find("find_cluster")(address))


def declared_options(remote: Any) -> dict[str, Any]:
    """The options that a class or function was given by `ray.remote`."""
    return dict(remote._default_options)


def actor_id(handle: Any) -> str:
    return str(handle._actor_id.hex())


def actors_are_detached_by_default() -> bool:
    worker = find("worker")
    if not worker.connected:  # Ray Client
        return False
    config = worker.core_worker.get_job_config()
    return bool(config.default_actor_lifetime == config.ActorLifetime.DETACHED)


def prefer_node(node: str) -> dict[str, Any]:
    """Arguments for a placement group that starts on this node, and may move if it is lost."""
    return {"strategy": "STRICT_PACK", "_soft_target_node_id": node}


# The cluster's records


def this_process() -> tuple[str, str] | None:
    """This process's node and worker ids. Over Ray Client it has neither."""
    worker = find("worker")
    return (worker.current_node_id.hex(), worker.worker_id.hex()) if worker.connected else None


def worker_is_dead(worker: str) -> bool:
    import ray

    records = find("state")._connect_and_get_accessor()
    record = records.get_worker_info(ray.WorkerID.from_hex(worker))
    return record is not None and not find("worker_record").FromString(record).is_alive


def actor_state(actor: str) -> str | None:
    """Such as "ALIVE" or "DEAD". None if Ray has yet to record the actor, or has forgotten it."""
    state: str | None = find("actor_record")(find("state"), actor).get("State")
    return state


def job_has_ended(job: str) -> bool:
    return bool(_job_record(job).is_dead)


def _job_record(job: str) -> Any:
    (record,) = (
        find("worker")
        .gcs_client.get_all_job_info(
            job_or_submission_id=job,
            skip_submission_job_info_field=True,
            skip_is_running_tasks_field=True,
        )
        .values()
    )
    return record


def free_resources() -> dict[str, dict[str, float]]:
    """What each node has free, summed over its cards. Empty over Ray Client."""
    return dict(find("free_resources")()) if find("worker").connected else {}


_STORE = "rayquota"


def store_put(key: str, value: Any, *, overwrite: bool = True) -> bool:
    """Write JSON to the cluster's key-value store. Returns whether the key is new."""
    return not find("store_put")(key, json.dumps(value), overwrite, namespace=_STORE)


def store_get(key: str) -> Any:
    return json.loads(find("store_get")(key, namespace=_STORE) or "null")


def store_delete(key: str) -> None:
    find("store_delete")(key, namespace=_STORE)


def store_keys(prefix: str) -> list[str]:
    return [os.fsdecode(key) for key in find("store_list")(prefix, namespace=_STORE)]
