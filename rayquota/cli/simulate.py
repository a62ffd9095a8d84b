"""`rayquota simulate`: any command on simulated cards."""

from __future__ import annotations

from collections.abc import Sequence

import click

from rayquota import process
from rayquota.cli import WRAPS_A_COMMAND
from rayquota.simulator import Simulator
from rayquota.supervisor import Supervisor


@click.command(context_settings=WRAPS_A_COMMAND)
@click.option(
    "--gpus", default="2x48GiB", show_default=True, help="The cards, as in 24GiB,2x80GiB."
)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def simulate(gpus: str, command: Sequence[str]) -> None:
    """Run a command on simulated cards.

    They model memory only: kernels compute nothing. The cards, and their own ledger unless
    RAYQUOTA_DIR names one, last until the command ends.

    \b
      rayquota simulate --gpus 2x48GiB -- python app.py
      rayquota simulate -- bash
    """
    supervisor = Supervisor()
    with Simulator(gpus) as simulator:
        status = supervisor.run(command, simulated_environment(simulator))
    process.exit_like(status)


def simulated_environment(simulator: Simulator) -> dict[str, str]:
    """This process's environment on the simulator's cards, where no outer quota has a say."""
    outer = ("RAYQUOTA_QUOTA", "RAYQUOTA_LEADER")
    ours = process.inherited_environment()
    environ = simulator.environment({k: v for k, v in ours.items() if k not in outer})
    environ.setdefault("RAYQUOTA_DIR", str(simulator.directory / "ledger"))
    return environ
