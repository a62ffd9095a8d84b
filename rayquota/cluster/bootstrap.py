"""What `rayquota.pth` runs as Python starts, in processes whose environment asks for the hook."""

from __future__ import annotations

import atexit
import os
import sys
from importlib import import_module

from rayquota.cluster import private
from rayquota.errors import RayquotaError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def start() -> None:
    """Prepare a Ray worker to be held to its quota, or any other process to pass quotas on."""
    if any(isinstance(finder, _AfterImport) for finder in sys.meta_path):
        return  # A virtual environment's .pth files are read twice.
    if sys.argv[0].endswith(private.WORKER_SCRIPT):
        _restart_with_shim()
        actions = {"ray": lambda: import_module("rayquota.cluster.worker").install()}
    else:
        atexit.register(_note_uncaught_error)
        actions = {
            "ray": lambda: import_module("rayquota.cluster.launch").install(),
            private.JOB_SUBMISSION_MODULE: lambda: import_module(
                "rayquota.cluster.launch"
            ).guard_job_submission(),
        }
    sys.meta_path.insert(0, _AfterImport(actions))


def _note_uncaught_error() -> None:
    # Not after Ctrl-C: an import here can make Python forget to end by that signal.
    if isinstance(error := getattr(sys, "last_value", None), Exception):
        import_module("rayquota.explain.tracebacks").note_uncaught(error)


def _restart_with_shim() -> None:
    """Become the same process with this node's shim preloaded. Ray sees one worker, one pid."""
    from rayquota import shim

    try:
        environment = shim.preload(os.environ)
    except RayquotaError:
        return  # The worker reports this once it can reach the driver.
    if environment["LD_PRELOAD"] != os.environ.get("LD_PRELOAD"):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


class _AfterImport:
    """An import finder that runs an action once a module has been imported."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        action = self._actions.get(name)
        if action is None:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._actions:
                del self._actions[name]
                action()

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
