"""`rayquota run`: one quota for a command and everything that it starts."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

import click

from rayquota import process
from rayquota.cli import WRAPS_A_COMMAND, Size
from rayquota.cluster.launch import job_environment
from rayquota.errors import LedgerError
from rayquota.quota import Quota, every_card
from rayquota.supervisor import Supervisor

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

_CLEAR_SECONDS = 60


@click.command(context_settings=WRAPS_A_COMMAND)
@click.option("--gpu-memory", type=Size(), help="The limit on each card, such as 20GiB.")
@click.option("--fractions", is_flag=True, help="Hold each Ray worker to its num_gpus.")
@click.option("--observe", is_flag=True, help="Refuse nothing; report the peak and a quota to fit.")
@click.option("--name", help="The quota's label.  [default: the command]")
@click.option(
    "--restart",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Restart the command up to N times if it fails.",
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    gpu_memory: int | None,
    fractions: bool,
    observe: bool,
    name: str | None,
    restart: int,
    command: Sequence[str],
) -> None:
    """Run a command under a GPU memory quota.

    The quota covers the command's whole process tree. If the command calls ray.init, that job's
    workers join it on every node.

    \b
      rayquota run --gpu-memory 30GiB -- vllm serve MODEL -tp 2
      rayquota run --fractions -- python ray_app.py
      rayquota run --observe -- python train.py
    """
    if (gpu_memory is not None) + fractions + observe != 1:
        raise click.UsageError("Give exactly one of --gpu-memory, --fractions and --observe.")
    supervisor = Supervisor() if restart or observe else None

    name, key = name or default_name(command), os.urandom(16).hex()
    environ = process.inherited_environment()
    environ = job_environment(environ, name=name, key=key, limit=gpu_memory, fractions=fractions)
    quota = None
    if not fractions:
        limits = every_card(gpu_memory)
        if not limits:
            _say("NVML finds no card on this node, so only Ray workers elsewhere can use one")
        quota = Quota(name, "run", limits, key)
        environ = quota.environment(environ)

    if supervisor is None:
        process.replace_with(command, environ)
    status = _run_with_restarts(supervisor, command, environ, restart, quota)
    if observe and quota:
        from rayquota import sizing

        sizing.print_report(quota.path, status)
    process.exit_like(status)


def default_name(command: Sequence[str]) -> str:
    """The command's first few words, without their folders."""
    return " ".join(os.path.basename(word) or word for word in command[:3])[:40]


def _run_with_restarts(
    supervisor: Supervisor,
    command: Sequence[str],
    environ: Mapping[str, str],
    restarts: int,
    quota: Quota | None,
) -> int:
    status = supervisor.run(command, environ)
    for attempt in range(1, restarts + 1):
        if status == 0 or supervisor.interrupted:
            break
        _say(f"the command {process.describe(status)}; restart {attempt} of {restarts}")
        supervisor.end_descendants()
        if quota:
            _await_no_charges(supervisor, quota)
        if not supervisor.interrupted:
            status = supervisor.run(command, environ)
    return status


def _await_no_charges(supervisor: Supervisor, quota: Quota) -> None:
    from rayquota import records

    deadline = time.monotonic() + _CLEAR_SECONDS
    while holders := [m["pid"] for m in records.read(quota.path)["members"] if m["cards"]]:
        if supervisor.interrupted:
            return
        if time.monotonic() > deadline:
            raise LedgerError(
                f"cannot restart: after {_CLEAR_SECONDS} s, processes {holders} still hold memory "
                f"in quota {quota.name!r}; end them and run the command again"
            )
        supervisor.pause(0.05)


def _say(message: str) -> None:
    process.say(f"rayquota: {message}")
