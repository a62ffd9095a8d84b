"""Other people's text, made safe to print."""

from __future__ import annotations


def printable(text: str) -> str:
    """Spell out newlines, escape codes and whatever else would steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def fit(text: str, columns: int) -> str:
    """Make `text` printable and exactly `columns` wide. Names tend to differ at their ends."""
    text = printable(text)
    if text.isascii():
        if len(text) <= columns:
            return text.ljust(columns)
        tail = columns // 3
        return f"{text[: columns - tail - 1]}…{text[-tail:]}"

    from rich.cells import cell_len, set_cell_size

    if cell_len(text) <= columns:
        return set_cell_size(text, columns)
    return set_cell_size(text, columns - 1) + "…"
