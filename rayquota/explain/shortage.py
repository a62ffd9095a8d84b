"""A request that didn't fit: was memory full, in pieces, or just smaller than the request?"""

from __future__ import annotations

from dataclasses import dataclass, field

from rayquota.explain.verdict import Figure, Verdict, as_option, round_up
from rayquota.sizes import MIB, format_size

ROUNDING = 32 * MIB
"""What torch's two decimals, and the driver's pages and pools, may add to a request."""

_NEARLY_FULL = 0.9
_LARGE_REQUEST = 0.25
_MUCH_CACHE = 0.05


@dataclass
class Shortage:
    """The figures of one failed request."""

    room: str
    """What it had to fit in, such as "the quota"."""
    total: int
    used: int
    requested: int
    asker: str = ""
    holders: list[Figure] = field(default_factory=list)
    exact: bool = True
    """False if the request may have been larger than `requested`."""
    unallocated: int | None = None
    """What torch held but had no tensor in, if that is known."""
    piecemeal: bool | None = None
    """Whether torch was already using expandable segments, if that is known."""
    ceiling: int | None = None
    """The largest quota that the card could hold, if it was a quota that refused."""

    @property
    def free(self) -> int:
        return max(self.total - self.used, 0)

    @property
    def short(self) -> int:
        """At least a page: the driver rounds requests up."""
        return max(self.used + self.requested - self.total, 2 * MIB)

    @property
    def blameworthy(self) -> int:
        """What others must hold to be the cause. A desktop's few hundred MiB seldom are."""
        return max(self.short, self.total // 10)

    def verdict(self, headline: str, change: str, *remarks: str) -> Verdict:
        bound = "" if self.exact else "or more"
        figures = [
            Figure("Requested", self.requested, ", ".join(filter(None, (bound, self.asker)))),
            Figure("Free", self.free, f"of {self.room}'s {format_size(self.total)}"),
            Figure("Short by", self.short, bound),
            *self.holders,
        ]
        if not self.requested:  # a new context, whose cost is known only afterwards
            figures = [figures[1], *self.holders]
            remarks = (f"The request was for a CUDA context, {self.asker}.", *remarks)
        return Verdict(headline, figures, list(remarks), change)


def judge(shortage: Shortage) -> Verdict:
    """The verdict when no one but the program itself is to blame."""
    total, unallocated = shortage.total, shortage.unallocated or 0
    full = shortage.used >= total * _NEARLY_FULL and shortage.requested <= total * _LARGE_REQUEST
    if unallocated >= shortage.short and (unallocated >= total * _MUCH_CACHE or not full):
        return _fragmented(shortage, unallocated)
    if full:
        return shortage.verdict(
            f"{shortage.room.capitalize()} was full.",
            f"hold less at once (a smaller batch, cache or model), or {_more(shortage)}.",
        )
    if not shortage.requested:
        return shortage.verdict(
            f"{shortage.room.capitalize()} had no room for a CUDA context.",
            f"start fewer processes on it, or {_more(shortage)}.",
        )
    shrink = f"shrink that request by at least {format_size(shortage.short)}"
    if shortage.short >= shortage.requested:
        shrink = f"free {format_size(shortage.short)} before that request"
    return shortage.verdict(
        "One request was larger than all that was free.",
        f"{shrink} (it often grows with a batch size or a number of sequences), "
        f"or {_more(shortage)}.",
        _on_fragmentation(shortage),
    )


def _fragmented(shortage: Shortage, unallocated: int) -> Verdict:
    change = "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
    otherwise = f"allocate long-lived tensors before short-lived ones, or {_more(shortage)}."
    if shortage.piecemeal:
        change = otherwise
    elif shortage.piecemeal is None:
        change += f" If that was set already, {otherwise}"
    verdict = shortage.verdict(
        "torch's cache was fragmented.",
        change,
        "The cache would have covered the shortfall, but it lies in gaps between live tensors, "
        "which torch can neither join nor give back.",
    )
    verdict.figures.append(Figure("Cached", unallocated, "held by torch, with no tensor in it"))
    return verdict


def _on_fragmentation(shortage: Shortage) -> str:
    if not shortage.exact:
        return (
            "It was taken in pieces, so only torch's own error gives its full size. "
            "Add that with --log."
        )
    if shortage.requested > shortage.total:
        return f"It is not fragmentation: the request is larger than all of {shortage.room}."
    if shortage.unallocated is None:
        return (
            f"It is not fragmentation, unless the framework had {format_size(shortage.short)} "
            "cached and unused. Nothing here shows its cache."
        )
    cached = f"only {format_size(shortage.unallocated)}" if shortage.unallocated else "nothing"
    return f"It is not fragmentation: torch had {cached} cached and unused."


def _more(shortage: Shortage) -> str:
    need = shortage.total + shortage.short
    if not shortage.exact or not shortage.requested:
        tool = "`rayquota run --observe`" if shortage.ceiling else "`rayquota plan` on larger cards"
        return f"find the full need with {tool}"
    if shortage.ceiling is None:
        return f"use a card with at least {format_size(round_up(need))} for it"
    if round_up(need) > shortage.ceiling:
        return f"move to a larger card, with a quota of at least {as_option(need)}"
    return (
        f"raise the quota to at least {as_option(need)} for this request "
        "(`rayquota run --observe` finds the whole need)"
    )
