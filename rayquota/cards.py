"""This node's physical cards, read from NVML. Nothing here starts CUDA in this process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pynvml

from rayquota import ledger, shim
from rayquota.errors import CardError

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


class Card(NamedTuple):
    """A physical GPU. `capacity` is what CUDA can use of it, and `used` is anyone's."""

    index: int  # type: ignore[assignment]
    uuid: str
    name: str
    capacity: int
    used: int
    unsupported: str | None = None
    """Why this card can't be held to a quota, if it can't."""


@contextmanager
def physical_nvml() -> Iterator[list[Any]]:
    """Yield NVML's handles, and let this thread see past its own quota meanwhile."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value not in _NO_DRIVER:
            raise CardError(f"NVML would not start: {error}; check `nvidia-smi`") from None
        yield []
        return
    shim.library().rayquota_see_physical(True)
    try:
        yield [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError as error:
        raise CardError(f"NVML could not read the cards: {error}; check `nvidia-smi`") from None
    finally:
        shim.library().rayquota_see_physical(False)
        pynvml.nvmlShutdown()


def node_cards() -> list[Card]:
    """Every card of this node, in NVML's order. A node with no driver has none."""
    with physical_nvml() as handles:
        return [_read(index, handle) for index, handle in enumerate(handles)]


def _read(index: int, handle: Any) -> Card:
    card = Card(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), 0, 0)
    if _in_mig_mode(handle):
        return card._replace(unsupported="it is split into MIG slices, which have fixed sizes")
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
    except pynvml.NVMLError_NotSupported:
        return card._replace(unsupported="it has integrated memory, which NVML does not report")
    capacity = memory.total - memory.reserved
    # Not `memory.used`: NVIDIA's header says both that it includes the reserve and that it doesn't.
    return card._replace(capacity=capacity, used=max(capacity - memory.free, 0))


def _in_mig_mode(handle: Any) -> bool:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except pynvml.NVMLError_NotSupported:
        return False


def supported(card: Card) -> Card:
    """Return `card`, or raise `CardError` if it can't be held to a quota."""
    if card.unsupported:
        raise CardError(f"{card.name} {card.uuid} cannot have a quota: {card.unsupported}")
    return card


def resolve(ids: Sequence[str]) -> list[Card]:
    """The cards that CUDA would take these `CUDA_VISIBLE_DEVICES` entries to mean."""
    cards = node_cards()
    entries = [str(entry).strip() for entry in ids]
    ordered = _in_cuda_order(cards) if any(map(str.isdecimal, entries)) else cards
    return [supported(_match(entry, ordered)) for entry in entries]


def _match(entry: str, cards: list[Card]) -> Card:
    if entry.startswith("MIG-"):
        raise CardError(f"{entry} cannot have a quota: it is a MIG slice, which has a fixed size")
    if entry.isdecimal():
        found = cards[int(entry) : int(entry) + 1]
    else:
        found = [card for card in cards if card.uuid.lower().startswith(entry.lower())]
    if len(found) != 1:
        known = ", ".join(card.uuid for card in cards) or "none"
        raise CardError(f"{entry!r} does not name one card of this node (its cards: {known})")
    return found[0]


def _in_cuda_order(cards: list[Card]) -> list[Card]:
    """CUDA numbers cards fastest first, by a rule that it doesn't publish. So ask it, once."""
    if len(cards) < 2 or all(card.unsupported for card in cards):
        return cards
    by_uuid = {card.uuid: card for card in cards}
    cache = ledger.side_file("order", os.environ.get("CUDA_DEVICE_ORDER", ""), *by_uuid)
    if not os.path.exists(cache):
        draft = ledger.draft_file()
        with ledger.explaining_failure(), open(draft, "w") as file:
            file.write(_ask_cuda_for_order())
        os.replace(draft, cache)
    with open(cache) as file:
        return [by_uuid[uuid] for uuid in file.read().split() if uuid in by_uuid]


_LIST_CARDS = """
import ctypes, sys, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if error := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
    sys.exit(f"cuInit failed with CUDA error {error}")
for ordinal in range(count.value):
    cuda.cuDeviceGetUuid(raw, ordinal)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def _ask_cuda_for_order() -> str:
    """List the cards from a throwaway process. It creates no context, so it takes no memory."""
    import subprocess

    hidden = ("CUDA_VISIBLE_DEVICES", "RAYQUOTA_QUOTA")
    environ = {key: value for key, value in os.environ.items() if key not in hidden}
    command = [sys.executable, "-I", "-S", "-c", _LIST_CARDS]
    done = subprocess.run(command, env=environ, capture_output=True, text=True)
    if done.returncode:
        raise CardError(f"cannot learn CUDA's order of the cards: {done.stderr.strip()[-200:]}")
    return done.stdout
