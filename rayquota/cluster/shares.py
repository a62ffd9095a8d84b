"""Bytes as Ray's fractions of a card, which it counts in ten-thousandths."""

UNITS = 10_000


def fraction_for(size: int, capacity: int) -> float:
    """The smallest fraction that covers `size` bytes and survives Ray's truncation."""
    units = -(-size * UNITS // capacity)
    while int(units / UNITS * UNITS) != units:
        units += 1
    return units / UNITS


def bytes_of(fraction: float, capacity: int) -> int:
    """The bytes in a fraction that Ray has assigned."""
    return round(fraction * UNITS) * capacity // UNITS
