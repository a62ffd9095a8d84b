"""How much a program needs: the report that ends `run --observe` and `plan`."""

from __future__ import annotations

import click

from rayquota.cluster import observing
from rayquota.explain import from_quota
from rayquota.explain.verdict import as_option, paragraph, round_up
from rayquota.records import QuotaCard, QuotaRecord
from rayquota.sizes import format_size, largest_within
from rayquota.text import printable

_MARGIN = 0.05
_GREEDY = 0.85


def print_report(record: QuotaRecord) -> None:
    """Print an observing quota's peaks and a quota that fits them, on standard error."""
    parts = [f'rayquota: observed "{printable(record["name"])}"', *describe(record)]
    click.echo("\n" + "\n\n".join(parts), err=True)


def describe(record: QuotaRecord) -> list[str]:
    """The report's paragraphs, which take in the quota's Ray workers on other nodes."""
    elsewhere, problems = observing.on_other_nodes(record)
    return [*_findings(record, elsewhere), *map(paragraph, problems)]


def _findings(record: QuotaRecord, elsewhere: dict[str, QuotaRecord]) -> list[str]:
    rows = [
        (printable(f"{node} GPU {index}".lstrip()), card)
        for node, part in {"": record, **elsewhere}.items()
        for index, card in enumerate(part["cards"])
        if card["peak"] or card["refusals"]
    ]
    if not rows:
        return ["It used no GPU memory."]
    failed = [part for part in (record, *elsewhere.values()) if from_quota.last_trouble(part)]
    if failed:
        return [
            _table(rows),
            from_quota.explain(failed[0]).render(),
            "No quota is suggested, as a memory error may have hidden its real peak.",
        ]
    return [_table(rows), *_advice([card for _, card in rows])]


def _table(rows: list[tuple[str, QuotaCard]]) -> str:
    width = max(len(label) for label, _ in rows)
    lines = [f"  {'':{width}}{'PEAK':>13}{'LARGEST REQUEST':>18}{'CAPACITY':>13}"]
    for label, card in rows:
        peak, capacity = format_size(card["peak"]), format_size(card["capacity"])
        largest = format_size(card["largest_request"])
        lines.append(f"  {label:<{width}}{peak:>13}{largest:>18}{capacity:>13}")
    return "\n".join(lines)


def _advice(cards: list[QuotaCard]) -> list[str]:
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
    option = click.style(f"--gpu-memory {size}", bold=True)
    return [f'Ask for {option}, or gpu_memory="{size}".\n{paragraph(reason)}']
