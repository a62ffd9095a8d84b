"""What the launchers share."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rayquota.cluster import groups
from rayquota.errors import RayquotaError

if TYPE_CHECKING:
    from typing_extensions import Self


class Launched:
    """An engine, and the `group` whose quota it runs in. Close it to free the cards."""

    group: groups.Group

    def close(self) -> None:
        """End the engine and free its cards."""
        self.group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def count_ranks(arguments: Mapping[str, Any], degrees: Sequence[str], replicas: str) -> int:
    """How many cards an engine takes, given the names of its arguments that multiply them."""
    if arguments.get(replicas, 1) != 1:
        raise RayquotaError(f"Instead of {replicas}, launch the model once for each replica.")
    sizes = {degree: arguments.get(degree, 1) for degree in degrees}
    for degree, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise RayquotaError(f"{degree} must be a whole number, 1 or more, not {size!r}.")
    return math.prod(sizes.values())


@contextmanager
def reserving(
    model: str, gpu_memory: int | str, ranks: int, name: str | None, options: Mapping[str, Any]
) -> Iterator[groups.Group]:
    """Reserve an engine's cards, and give them back if the block fails."""
    label = name or os.path.basename(model.rstrip("/"))
    group = groups.group(gpu_memory, ranks, **{"name": label, **options})
    try:
        yield group
    except BaseException:
        group.close()
        raise
