"""`rayquota doctor`: prove that quotas are enforced here."""

from __future__ import annotations

import os
import sys

import click

from rayquota.doctor.node import Findings, examine_node
from rayquota.doctor.probe import Finding
from rayquota.errors import CardError
from rayquota.text import printable


@click.command()
@click.option("--address", help="Check every node of this Ray cluster: HOST:PORT or auto.")
def doctor(address: str | None) -> None:
    """Prove that quotas are enforced on this node's cards.

    On each card it takes a quota of up to 2 GiB for a few seconds, and checks that every kind of
    allocation is refused at the limit and charged as NVML sees it. It exits with 1 if not.
    """
    nodes = {os.uname().nodename: examine_node()} if address is None else _examine_cluster(address)
    for node, findings in nodes.items():
        for subject, results in findings.items():
            click.secho(printable(node if subject == "node" else subject), bold=True)
            for finding in results:
                _print(finding)

    failed = sum(bool(f.cure) for node in nodes.values() for some in node.values() for f in some)
    examined = sum(len(findings) - 1 for findings in nodes.values())
    if failed:
        click.echo(f"\n{failed} check{'s' * (failed > 1)} failed.")
        sys.exit(1)
    if not examined:
        raise CardError(
            "NVML finds no card; check nvidia-smi or, to try rayquota with no GPU, run "
            "`rayquota simulate -- rayquota doctor`"
        )
    click.echo(f"\nQuotas are enforced on {examined} card{'s' * (examined > 1)}.")


def _examine_cluster(address: str) -> dict[str, Findings]:
    from rayquota.cluster.nodes import connect, on_every_node

    with connect(address):
        answers = on_every_node(examine_node)
    cure = "give the node the same rayquota as this one, and check that it is up"
    return {
        node: {"node": [Finding("reach", str(answer), cure)]}
        if isinstance(answer, Exception)
        else answer
        for node, answer in answers.items()
    }


def _print(finding: Finding) -> None:
    mark = click.style("FAIL", fg="red") if finding.cure else click.style("ok  ", fg="green")
    click.echo(f"  {mark} {finding.check:<10} {printable(finding.detail)}")
    if finding.cure:
        click.echo(f"       {'cure':<10} {printable(finding.cure)}")
