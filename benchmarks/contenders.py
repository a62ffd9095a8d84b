"""The environments under comparison, and how their runs are interleaved."""

from __future__ import annotations

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from rayquota import cards
from rayquota.quota import Quota
from rayquota.sizes import MIB

T = TypeVar("T")
Environments = Mapping[str, Mapping[str, str]]


@contextmanager
def contenders(peer: str | None = None) -> Iterator[Environments]:
    """The bare driver, rayquota and the peer: each limiter set to 3/4 of the first card."""
    card = cards.node_cards()[0]
    limit = card.capacity * 3 // 4
    bare = {**os.environ, "CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    with (
        Quota("bench", "run", {card.uuid: limit}) as quota,
        tempfile.TemporaryDirectory() as folder,
    ):
        environments = {"bare": bare, "rayquota": quota.environment(bare)}
        if peer:
            os.makedirs("/tmp/vgpulock", exist_ok=True)  # where HAMi-core insists on locking
            environments["peer"] = {
                **bare,
                "LD_PRELOAD": f"{peer} {bare.get('LD_PRELOAD', '')}",
                "CUDA_DEVICE_MEMORY_LIMIT": f"{limit // MIB}m",
                "CUDA_DEVICE_MEMORY_SHARED_CACHE": f"{folder}/peer.cache",
                "LIBCUDA_LOG_LEVEL": "0",
            }
        yield environments


def medians(
    subjects: Mapping[str, T], measure: Callable[[T], float], rounds: int
) -> dict[str, float]:
    """Measure each subject in turn, round after round, so that drift affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in subjects}
    for _ in range(rounds):
        for name, subject in subjects.items():
            samples[name].append(measure(subject))
    return {name: statistics.median(values) for name, values in samples.items()}
