"""`status()` as a table. It is laid out here, as rich takes seconds over a thousand quotas."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Iterator

import click

from rayquota.records import Member, QuotaCard, QuotaRecord
from rayquota.report import CardStatus, NodeStatus, Status
from rayquota.sizes import format_size
from rayquota.text import fit, printable

_NARROWEST, _WIDEST = 72, 120
_USED, _PROMISED, _UNMANAGED, _FREE = "█", "░", "▒", "·"
_COLOURS = {_USED: "green", _PROMISED: "cyan", _UNMANAGED: "magenta", _FREE: "bright_black"}
_GAUGE = 8
_NEARLY_FULL = 0.9


def print_status(status: Status) -> None:
    """Print `rayquota.status()`: in colour on a terminal, and as plain text elsewhere."""
    table = render(status, shutil.get_terminal_size().columns)
    click.echo(table, color=False if os.environ.get("NO_COLOR") else None)


def render(status: Status, width: int) -> str:
    """The table, with colour codes, for a terminal of `width` columns."""
    width = min(max(width, _NARROWEST), _WIDEST)
    return "\n\n".join("\n".join(_node(node, width)) for node in status["nodes"])


def _node(node: NodeStatus, width: int) -> Iterator[str]:
    models = Counter(card["name"] for card in node["cards"])
    summary = ", ".join(f"{count} × {model}" for model, count in models.items())
    if not models and not node["errors"]:
        summary = "no cards"
    yield f"{click.style(printable(node['node']), bold=True)}  {printable(summary)}".rstrip()
    for error in node["errors"]:
        yield click.style(f"error: {printable(error)}", fg="red")
    if node["cards"]:
        yield from _cards(node["cards"], width)
    if node["quotas"]:
        yield from _quotas(node, width)
    elif node["cards"]:
        yield from ("", "No quotas.")


def _cards(cards: list[CardStatus], width: int) -> Iterator[str]:
    room = width - 54
    keys = ((_USED, "USED", 11), (_PROMISED, "PROMISED", 12), (_UNMANAGED, "UNMANAGED", 13))
    legend = "".join(
        f"{' ' * (size - len(word) - 2)}{_run(glyph, 1)} {_dim(word)}" for glyph, word, size in keys
    )
    yield ""
    yield f"{_dim('GPU  ' + 'MEMORY'.ljust(room))} {legend}{_dim('CAPACITY'.rjust(12))}"
    for index, card in enumerate(cards):
        if card["unsupported"]:
            yield f"{index:>3}  no quotas: {card['unsupported']}"
            continue
        yield (
            f"{index:>3}  {_card_bar(card, room)} {format_size(card['used']):>11}"
            f"{format_size(card['promised']):>12}{format_size(card['unmanaged']):>13}"
            f"{format_size(card['capacity']):>12}"
        )


def _card_bar(card: CardStatus, room: int) -> str:
    """Unmanaged memory fills from the right, and covers whatever promised space it has taken."""
    used = _cells(card["used"], card["capacity"], room)
    unmanaged = min(_cells(card["unmanaged"], card["capacity"], room), room - used)
    promised = min(max(_cells(card["promised"], card["capacity"], room), used), room - unmanaged)
    return (
        _run(_USED, used)
        + _run(_PROMISED, promised - used)
        + _run(_FREE, room - promised - unmanaged)
        + _run(_UNMANAGED, unmanaged)
    )


def _quotas(node: NodeStatus, width: int) -> Iterator[str]:
    room = width - 56
    gpus = {card["uuid"]: str(index) for index, card in enumerate(node["cards"])}
    yield ""
    yield _dim(
        f"{'QUOTA':<{room + _GAUGE}}   GPU{'USED':>11}{'LIMIT':>11}{'PEAK':>11}{'REFUSED':>9}"
    )
    for quota in node["quotas"]:
        name = click.style(fit(quota["name"], room), bold=True)
        active = [c for c in quota["cards"] if c["promised"] or c["peak"] or c["refusals"]]
        for card in active:
            yield f"{name}  {_figures(card, gpus.get(card['uuid'], '?'))}"
            name = " " * room
        if not active:
            limit = next((_limit(card) for card in quota["cards"]), "")
            yield f"{name}  {'-':>{_GAUGE + 4}}{'idle':>11}{limit:>11}"
        yield from _members(quota, gpus, room + 2 + _GAUGE)


def _figures(card: QuotaCard, gpu: str) -> str:
    whole = card["capacity"] if card["limit"] is None else card["limit"]
    cells = _cells(card["used"], whole, _GAUGE)
    colour = "yellow" if card["used"] >= whole * _NEARLY_FULL else "green"
    refusals = f"{card['refusals']:>9}"
    return (
        f"{click.style(_USED * cells, fg=colour)}{_run(_PROMISED, _GAUGE - cells)}{gpu:>4}"
        f"{format_size(card['used']):>11}{_limit(card):>11}{format_size(card['peak']):>11}"
        f"{click.style(refusals, fg='red', bold=True) if card['refusals'] else refusals}"
    )


def _members(quota: QuotaRecord, gpus: dict[str, str], room: int) -> Iterator[str]:
    """A row for each charge. A job may have hundreds of members with none, so they share a row."""
    idle = []
    for member in sorted(quota["members"], key=lambda m: (m["rank"] or 0, m["pid"])):
        label = fit(f"  {_identify(member)}", room)
        for share in member["cards"]:
            used = ("~" if share["estimated"] else "") + format_size(share["used"])
            row = _dim(f"{label}{gpus.get(share['uuid'], '?'):>4}{used:>11}")
            yield row + _orphan(member)
        if not member["cards"]:
            idle.append(member)
    if len(idle) == 1:
        yield _dim(fit(f"  {_identify(idle[0])}", room).rstrip()) + _orphan(idle[0])
    elif idle:
        yield _dim(f"  {len(idle)} members with no GPU memory")


def _identify(member: Member) -> str:
    rank = "" if member["rank"] is None else f"rank {member['rank']} "
    return f"{rank}pid {member['pid']} {member['program']}"


def _orphan(member: Member) -> str:
    return click.style("  orphan", fg="red") if member["orphan"] else ""


def _limit(card: QuotaCard) -> str:
    return "none" if card["limit"] is None else format_size(card["limit"])


def _cells(part: int, whole: int, room: int) -> int:
    """Any memory at all gets a cell."""
    return min(max(round(room * part / max(whole, 1)), part > 0), room)


def _run(glyph: str, count: int) -> str:
    return click.style(glyph * count, fg=_COLOURS[glyph]) if count else ""


def _dim(text: str) -> str:
    return click.style(text, dim=True)
