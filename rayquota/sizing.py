"""How much a program needs: the report that ends `run --observe` and `plan`."""

from __future__ import annotations

import time
from collections.abc import Sequence

import click

from rayquota import process, records
from rayquota.cards import node_cards
from rayquota.cluster import observing
from rayquota.explain import from_quota
from rayquota.explain.verdict import as_option, paragraph, round_up
from rayquota.records import QuotaCard, QuotaRecord
from rayquota.sizes import format_size, largest_within
from rayquota.text import printable

_MARGIN = 0.05
_GREEDY = 0.85
_MOST_NAMED = 8
_EXIT_SECONDS = 1  # for workers and helpers to follow the command out


def print_report(path: str, status: int) -> None:
    """Print an observing quota's peaks and a quota that fits them, on standard error."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while (record := records.read(path))["members"] and time.monotonic() < deadline:
        time.sleep(0.02)
    reached = f", {how_far(status)}." if status else ""
    parts = [paragraph(f'rayquota: observed "{record["name"]}"{reached}')]
    parts += describe(record, whole=not (status or record["members"]))
    if pids := [str(member["pid"]) for member in record["members"]]:
        parts.append(paragraph(f"It may yet need more. Still running: pid {', '.join(pids)}."))
    if names := list(dict.fromkeys(f'"{other["name"]}"' for other in begun_since(record))):
        parts.append(
            paragraph(
                "Any part of it that has a quota of its own is left out. These began meanwhile: "
                f"{', '.join(names[:_MOST_NAMED])}{', and more' if names[_MOST_NAMED:] else ''}."
            )
        )
    process.say("\n" + "\n\n".join(parts))


def how_far(status: int) -> str:
    """How much of a command the figures cover."""
    return f"only up to where it {process.describe(status)}" if status else "up to its end"


def begun_since(record: QuotaRecord) -> list[QuotaRecord]:
    """The ledger's later quotas that have asked for memory."""
    return [
        other
        for other in records.read_all(ended=True)[0]
        if other["created"] > record["created"] and any(map(_was_used, other["cards"]))
    ]


def describe(record: QuotaRecord, inner: Sequence[QuotaRecord] = (), *, whole: bool) -> list[str]:
    """The report's paragraphs, which take in the quota's Ray workers on other nodes.

    Args:
        record: The observing quota.
        inner: Quotas that the command made for itself. They are shown, but get no advice.
        whole: Whether the command ran to its end.
    """
    elsewhere, problems = observing.on_other_nodes(record)
    return [*_findings({"": record, **elsewhere}, inner, whole), *map(paragraph, problems)]


def _findings(
    observed: dict[str, QuotaRecord], inner: Sequence[QuotaRecord], whole: bool
) -> list[str]:
    here = {card.uuid: card.index for card in node_cards()}
    rows = [row for node, part in observed.items() for row in _rows(node, part, here)]
    theirs = [row for part in inner for row in _rows(f'"{part["name"]}"', part, here)]
    if not rows + theirs:
        return ["It used no GPU memory."]
    busiest = dict(sorted(theirs, key=lambda row: row[1]["peak"]))  # of each name and card
    table = _table(rows + sorted(busiest.items()))
    if failed := [part for part in (*observed.values(), *inner) if from_quota.last_trouble(part)]:
        return [
            table,
            from_quota.explain(failed[0]).render(),
            "No quota is suggested, as a memory error may have hidden its real peak.",
        ]
    return [table, *(_advice([card for _, card in rows], whole) if rows else [])]


def _rows(label: str, record: QuotaRecord, here: dict[str, int]) -> list[tuple[str, QuotaCard]]:
    """A card is numbered as in `here`. Another node's quota has all of its cards, in order."""
    return [
        (printable(f"{label} GPU {here.get(card['uuid'], index)}".lstrip()), card)
        for index, card in enumerate(record["cards"])
        if _was_used(card)
    ]


def _was_used(card: QuotaCard) -> bool:
    return bool(card["peak"] or card["refusals"])


def _table(rows: list[tuple[str, QuotaCard]]) -> str:
    width = max(len(label) for label, _ in rows)
    lines = [f"  {'':{width}}{'PEAK':>13}{'LARGEST REQUEST':>18}{'CAPACITY':>13}"]
    for label, card in rows:
        peak, capacity = format_size(card["peak"]), format_size(card["capacity"])
        largest = format_size(card["largest_request"])
        lines.append(f"  {label:<{width}}{peak:>13}{largest:>18}{capacity:>13}")
    return "\n".join(lines)


def _advice(cards: list[QuotaCard], whole: bool) -> list[str]:
    peak = max(card["peak"] for card in cards)
    need = max(peak, *(card["joint_peak"] for card in cards))
    smallest = min(card["capacity"] for card in cards)
    if peak > smallest:
        return [
            paragraph(
                f"A quota is the same on every card, and the smallest here can't hold "
                f"{format_size(peak)}. Keep to the larger cards, or give each part its own quota."
            )
        ]

    wanted = round_up(int(need * (1 + _MARGIN)))
    size = as_option(wanted) if wanted <= smallest else largest_within(smallest)
    reason = f"That is the peak, with the CUDA context, plus {_MARGIN:.0%} and rounded up."
    if wanted > smallest:
        reason = "That is the whole card."
    elif need > peak * (1 + _MARGIN):
        reason = (
            f"Its processes peaked at different times. Together they could reach "
            f"{format_size(need)}, so that is what this covers."
        )
    if peak > smallest * _GREEDY:
        reason += " A program that takes whatever is free, as vLLM does, may need far less."
    if not whole:
        reason += " It is a lower bound: what the command didn't reach may need far more."
    option = click.style(f"--gpu-memory {size}", bold=True)
    ask = "Ask for" if whole else "Ask for at least"
    return [f'{ask} {option}, or gpu_memory="{size}".\n{paragraph(reason)}']
