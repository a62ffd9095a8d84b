"""An answer to "why did it run out of memory?", and how it is printed."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import click

from rayquota.sizes import GIB, MIB, format_size
from rayquota.text import printable

_WIDTH = 80
_STEP = 256 * MIB


class Figure(NamedTuple):
    label: str
    size: int
    remark: str = ""


@dataclass
class Verdict:
    """A cause, the evidence for it, and one thing to change."""

    headline: str
    figures: list[Figure] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    change: str = ""
    subject: str = ""

    def render(self) -> str:
        """The verdict with bold headings. `click.echo` drops them off a terminal."""
        heading = click.style(paragraph(self.headline), bold=True)
        parts = [f"{paragraph(self.subject)}\n{heading}" if self.subject else heading]
        if self.figures:
            parts.append(render_figures(self.figures))
        parts += map(paragraph, self.remarks)
        if self.change:
            change = paragraph(f"Change: {self.change}").removeprefix("Change:")
            parts.append(click.style("Change:", bold=True) + change)
        return "\n\n".join(parts)


def render_figures(figures: list[Figure]) -> str:
    """Aligned rows. A label that repeats is shown once."""
    width = max(len(figure.label) for figure in figures)
    rows, previous = [], None
    for label, size, remark in figures:
        shown = "" if label == previous else label
        rows.append(f"  {shown:<{width}} {format_size(size):>11}  {printable(remark)}".rstrip())
        previous = label
    return "\n".join(rows)


def paragraph(text: str) -> str:
    """Wrap printable text, but never between a size and its unit."""
    text = printable(text)
    for unit in ("KiB", "MiB", "GiB", "TiB"):
        text = text.replace(f" {unit}", f"\0{unit}")
    wrapped = textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
    return wrapped.replace("\0", " ")


def round_up(size: int) -> int:
    """The next quarter of a GiB."""
    return -(-size // _STEP) * _STEP


def as_option(size: int) -> str:
    """A round size of at least `size`, as `gpu_memory` takes it."""
    return f"{round_up(size) / GIB:.2f}".rstrip("0").rstrip(".") + "GiB"
