"""Sizes as people write them, and as rayquota prints them."""

from __future__ import annotations

import operator
import re
from contextlib import suppress

from rayquota.errors import SizeError

MIB = 2**20
GIB = 2**30
_LARGEST = 2**60

_PREFIXES = "kmgtp"
_UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **{f"{p}b": 1000**n for n, p in enumerate(_PREFIXES, 1)},
    **{f"{p}{end}": 1024**n for n, p in enumerate(_PREFIXES, 1) for end in ("i", "ib")},
}
_SPELLING = "write a number and a unit, such as '20GiB', '1.5 GiB' or '500MB'"


def parse_size(value: int | str) -> int:
    """Return `value` in bytes: an integer is bytes already, and text needs a unit.

    `20GiB` and `20Gi` are binary and `20GB` is decimal, in any case and spacing.

    Raises:
        SizeError: `value` could be read two ways, is no size at all, or is under 1 MiB.
    """
    size = _from_text(value) if isinstance(value, str) else _from_number(value)
    if size < MIB:
        hint = ""
        if not isinstance(value, str) and size > 0:
            hint = f"; a number counts bytes, so {_offer(f'{size}GiB', f'{size}MiB')}"
        raise SizeError(f"{value!r} is under 1 MiB, the smallest quota{hint}")
    if size > _LARGEST:
        raise SizeError(f"that size is over {format_size(_LARGEST)}, far more than any card holds")
    return size


def _from_number(value: object) -> int:
    if isinstance(value, float) and 0 < value < MIB:
        raise SizeError(
            f"{value!r} is under 1 MiB: a number counts bytes, not GiB or a share of a card; "
            + _offer(f"{value:g}GiB")
        )
    if isinstance(value, float) and MIB <= value <= _LARGEST:  # as from 1.5 * 2**30, or 8e9
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise SizeError(f"{value!r} is not a size; {_SPELLING}")
    return operator.index(value)


def _from_text(text: str) -> int:
    match = re.fullmatch(r"(\d[\d.,_\s]{0,40}|\.\d{1,40}\s*)([a-z]*)", text.strip().lower())
    if not match:
        raise SizeError(f"{text!r} is not a size; {_SPELLING}")
    number, unit = match[1].strip(), match[2]
    shown = unit.upper().replace("I", "i") or "GiB"
    meanings = [f"{shown}iB", f"{shown}B"] if unit in list(_PREFIXES) else [shown]

    if "," in number:
        readings = [number.replace(",", "")]
        if number.count(",") == 1 and "." not in number:
            readings.append(number.replace(",", "."))
        offer = _offer(*(reading + name for reading in readings for name in meanings))
        raise SizeError(f"the comma in {text!r} could be read two ways; {offer}")
    if not re.fullmatch(r"(\d+|\d{1,3}([\s_]\d{3})+)?(\.\d*)?", number):
        raise SizeError(f"{text!r} is not a size; {_SPELLING}")
    if not unit:
        offer = _offer(*(number + name for name in ("GiB", "MiB", "B")))
        raise SizeError(f"{text!r} has no unit; {offer}")
    if len(meanings) > 1:
        offer = _offer(*(number + name for name in meanings))
        raise SizeError(f"{text!r} could be read two ways, binary or decimal; {offer}")
    if unit not in _UNITS:
        raise SizeError(f"{text!r} has an unknown unit; use MiB, GiB, TiB, MB, GB, TB or B")

    whole, _, fraction = re.sub(r"[\s_]", "", number).partition(".")
    return int(int(whole + fraction) * _UNITS[unit] // 10 ** len(fraction))


def _offer(*spellings: str) -> str:
    """Advice to write one of these, less any that would be refused in its turn."""
    working = []
    for spelling in spellings:
        with suppress(SizeError):
            parse_size(spelling)
            working.append(repr(spelling))
    return f"write {' or '.join(working)}" if working else _SPELLING


def format_size(size: int) -> str:
    """Return `size` for people to read, such as `23.07 GiB`."""
    for unit, name in ((2**40, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (2**10, "KiB")):
        if size >= unit:
            return f"{size / unit:.2f}".rstrip("0").rstrip(".") + f" {name}"
    return f"{size} B"


def largest_within(size: int) -> str:
    """Return the largest whole-MiB size that is at most `size`, spelled for `parse_size`."""
    return f"{size // GIB}GiB" if size % GIB < MIB else f"{size // MIB}MiB"
