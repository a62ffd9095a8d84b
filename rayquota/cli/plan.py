"""`rayquota plan`: size a program on simulated cards, with no GPU."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from rayquota import process, records, sizing
from rayquota.cli import WRAPS_A_COMMAND
from rayquota.cli.run import default_name
from rayquota.cli.simulate import simulated_environment
from rayquota.cluster.launch import job_environment
from rayquota.explain import from_quota
from rayquota.explain.verdict import paragraph
from rayquota.quota import Quota, every_card
from rayquota.records import QuotaRecord
from rayquota.simulator import Simulator
from rayquota.supervisor import Supervisor

_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
# Not `-m rayquota`, which would let the working directory's files stand in for our imports.
_RESTART = "import sys; sys.path = [*filter(None, sys.path)]; import rayquota.cli as c; c.main()"


def _seconds(ctx: click.Context, param: click.Parameter, value: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+)\s*([a-z]*)", value.strip().lower())
    if not match or match[2] not in _SECONDS_IN or not float(match[1]):
        raise click.BadParameter(f"{value!r} is not a length of time; write 90s, 5m or 1h")
    return float(match[1]) * _SECONDS_IN[match[2]]


@click.command(context_settings=WRAPS_A_COMMAND)
@click.option(
    "--gpus", default="1x48GiB", show_default=True, help="The cards, as in 24GiB,2x80GiB."
)
@click.option(
    "--timeout",
    default="2m",
    show_default=True,
    callback=_seconds,
    metavar="TIME",
    help="End the command after this long, as a server never exits.",
)
@click.option("--inside", is_flag=True, hidden=True)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def plan(gpus: str, timeout: float, inside: bool, command: Sequence[str]) -> None:
    """Estimate a command's GPU memory, with no GPU.

    It runs the real command on simulated cards, whose kernels compute nothing, and reports the
    peak, the largest request and whether it fits. The exit status is 1 if it doesn't.

    \b
      rayquota plan -- python train.py --batch 64
      rayquota plan --gpus 2x80GiB --timeout 5m -- python serve.py
    """
    supervisor = Supervisor()
    if inside:
        _observe(supervisor, gpus, timeout, command)
    # Only a process that started on the simulator sees its cards, and so can make their quota.
    options = ["--inside", "--gpus", gpus, "--timeout", f"{timeout:f}"]
    again = [sys.executable, "-c", _RESTART, "plan", *options, "--", *command]
    with Simulator(gpus) as simulator:
        # A cluster that is already running would put the command's workers on its real cards.
        environ = {**simulated_environment(simulator), "RAY_ADDRESS": "local"}
        environ["RAYQUOTA_DIR"] = str(simulator.directory / "ledger")  # All in it is the command's.
        status = supervisor.run(again, environ)
    process.exit_like(status)


def _observe(supervisor: Supervisor, gpus: str, timeout: float, command: Sequence[str]) -> NoReturn:
    name, key = default_name(command), os.urandom(16).hex()
    quota = Quota(name, "run", every_card(None), key)
    environ = process.inherited_environment()
    environ = job_environment(environ, name=name, key=key, limit=None, fractions=False)
    status = supervisor.run(command, quota.environment(environ), timeout)
    supervisor.end_descendants()

    record = records.read(quota.path)
    inner = sizing.begun_since(record)
    fits = not any(map(from_quota.failures, (record, *inner)))
    if supervisor.timed_out:
        reached, status = f"as far as it got in {timeout:g} s", 0
    else:
        reached = sizing.how_far(status)
    parts = [
        click.style(paragraph(f"rayquota: {_answer(record, inner, gpus, reached)}"), bold=True),
        *sizing.describe(record, inner, whole=not (status or supervisor.timed_out)),
        paragraph(
            "This is an estimate from simulated cards. Kernels compute nothing there, so sizes "
            "that depend on results may differ, as may contexts and libraries' workspaces."
        ),
    ]
    process.say("\n" + "\n\n".join(parts))
    process.exit_like(status if fits else 1)


def _answer(record: QuotaRecord, inner: list[QuotaRecord], gpus: str, reached: str) -> str:
    if from_quota.failures(record):
        return f"it does not fit on {gpus}."
    if any(map(from_quota.failures, inner)):
        return f"it does not fit on {gpus}, with the quotas that it sets itself."
    if not inner and not any(card["peak"] for card in record["cards"]):
        return f"no estimate: it touched no card, {reached}."
    return f"it fits on {gpus}, {reached}."
