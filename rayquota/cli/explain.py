"""`rayquota explain`: why a program ran out of GPU memory, and what to change."""

from __future__ import annotations

from typing import BinaryIO

import click

from rayquota import ledger, records
from rayquota.explain import from_message, from_quota, messages
from rayquota.explain.messages import Message
from rayquota.explain.verdict import Verdict
from rayquota.records import QuotaRecord
from rayquota.text import printable

_ID_DIGITS = 8
_MOST_LISTED = 8


@click.command()
@click.argument("name", required=False)
@click.option(
    "--log",
    type=click.File("rb"),
    metavar="FILE",
    help="A torch, vLLM or FlashInfer log, or - for standard input.",
)
def explain(name: str | None, log: BinaryIO | None) -> None:
    """Say why a program ran out of GPU memory.

    It explains the latest failure on this node, or in the quota with this NAME or id, even if the
    program has ended. With --log alone it reads only the log, which may come from any machine.
    """
    if name is None and log:
        verdicts = from_message.explain_all(messages.scan(log)) or [_no_error_in_log()]
        click.echo(f"\n\n{'-' * 80}\n\n".join(verdict.render() for verdict in verdicts))
        return

    quotas, errors = records.read_all(ended=True)
    for error in errors:
        click.echo(f"rayquota: {printable(error)}", err=True)
    if name is not None:
        quotas = _named(quotas, name)
    message = messages.most_telling(messages.scan(log)) if log else None
    if log and not message:
        click.echo(f"{_no_error_in_log().headline}\n")
    if quotas:
        _explain_latest(quotas, message)
    else:
        click.echo(_no_quotas().render())


def _explain_latest(quotas: list[QuotaRecord], message: Message | None) -> None:
    troubled = [(when, quota) for quota in quotas if (when := from_quota.last_trouble(quota))]
    troubled.sort(key=lambda pair: pair[0], reverse=True)
    when, quota = troubled[0] if troubled else (0, quotas[-1])
    verdict = from_quota.explain(quota, message)
    if not troubled and len(quotas) > 1:
        verdict.remarks.append(
            f"None of the {len(quotas) - 1} earlier quotas had a failure either."
        )
    elif when and any(q["name"] == quota["name"] and q["created"] > when for q in quotas):
        verdict.remarks.append("A later quota of this name has had no failure.")
    click.echo(verdict.render())

    if troubled[1:]:
        click.echo("\nEarlier failures, for `rayquota explain ID`:")
    for when, quota in troubled[1 : 1 + _MOST_LISTED]:
        click.echo(f"{_row(quota)}, {from_quota.ago(when)}")


def _named(quotas: list[QuotaRecord], name: str) -> list[QuotaRecord]:
    found = (
        [quota for quota in quotas if name in (quota["name"], printable(quota["name"]))]
        or [quota for quota in quotas if len(name) >= _ID_DIGITS and quota["id"].startswith(name)]
        or [quota for quota in quotas if name.casefold() in quota["name"].casefold()]
    )
    if not found:
        latest = "".join(f"\n{_row(quota)}" for quota in quotas[: -_MOST_LISTED - 1 : -1])
        raise click.ClickException(
            f"no quota in {ledger.location()} is named {name!r}. Run this on the node where it "
            f"ran, or give a log as --log FILE.{latest and ' The latest quotas are:'}{latest}"
        )
    return found


def _row(quota: QuotaRecord) -> str:
    return f"  {quota['id'][:_ID_DIGITS]}  {printable(quota['name'])}"


def _no_quotas() -> Verdict:
    return Verdict(
        "No quota has run on this node, so there is nothing to explain.",
        remarks=[
            f"The ledger in {ledger.location()} is empty. Run this on the node where the program "
            "ran, or give its log with --log FILE."
        ],
    )


def _no_error_in_log() -> Verdict:
    return Verdict(
        "No out-of-memory error was found in this log.",
        remarks=["The errors of torch, vLLM, FlashInfer and the CUDA driver were looked for."],
    )
