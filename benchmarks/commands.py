"""How long rayquota's commands and library calls take, and what installing it costs Python."""

from __future__ import annotations

import compileall
import shutil
import subprocess
import sysconfig
import tempfile
import time
import venv
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import rayquota
from benchmarks.contenders import medians
from rayquota import cards
from rayquota.quota import Quota
from rayquota.sizes import MIB

Command = Sequence[str | Path]


def _seconds(command: Command) -> float:
    start = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True, cwd="/")
    return time.perf_counter() - start


@contextmanager
def installed() -> Iterator[tuple[Path, Path]]:
    """Two fresh environments' Pythons: one empty, and one with rayquota as a wheel lays it out.

    The development environment won't do, as its editable install slows every start.
    """
    with tempfile.TemporaryDirectory() as folder:
        empty, ours = Path(folder, "none"), Path(folder, "ours")
        for environment in empty, ours:
            venv.create(environment, symlinks=True)
        site = Path(sysconfig.get_path("purelib", vars={"base": ours}))
        package = Path(rayquota.__file__).parent
        (site / "rayquota.pth").symlink_to(package / "cluster/rayquota.pth")
        shutil.copytree(package, site / "rayquota")
        compileall.compile_dir(site / "rayquota", quiet=1)
        for dependency in "click", "rich", "pynvml.py", "__pycache__":
            (site / dependency).symlink_to(Path(sysconfig.get_path("purelib"), dependency))
        (ours / "bin/rayquota").write_text("from rayquota.cli import main; main()")
        yield empty / "bin/python", ours / "bin/python"


def against_python(pythons: tuple[Path, Path], *arguments: str) -> dict[str, float]:
    """Median seconds for `rayquota ARGUMENTS`, or with none for `python -c pass` beside it."""
    empty, ours = pythons
    command: Command = [ours, ours.with_name("rayquota"), *arguments]
    commands: dict[str, Command] = {
        "bare": [empty, "-c", "pass"],
        "rayquota": command if arguments else [ours, "-c", "pass"],
    }
    return medians(commands, _seconds, 21 if arguments else 501)


@contextmanager
def live_quotas(count: int) -> Iterator[None]:
    """Keep `count` promised quotas in the ledger."""
    uuid = cards.node_cards()[0].uuid
    with ExitStack() as stack:
        for index in range(count):
            stack.enter_context(Quota(f"tenant {index}", "actor", {uuid: MIB})).promise()
        yield


def library_calls() -> dict[str, float]:
    """Median seconds for the library calls that read or search the whole ledger."""
    uuid = cards.node_cards()[0].uuid

    def admit() -> None:
        with Quota("newcomer", "actor", {uuid: MIB}) as quota:
            quota.promise()

    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return medians({"admit a quota": admit, "rayquota.status()": rayquota.status}, seconds, 11)
