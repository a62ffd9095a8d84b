"""Creating a quota in this node's ledger, promising it, and binding a process to it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from rayquota import cards, ledger, shim
from rayquota.errors import AdmissionError, CardError, LedgerError, SizeError
from rayquota.sizes import MIB, format_size, largest_within, parse_size

NO_LIMIT = 2**64 - 1
CONTEXT_ESTIMATE = 512 * MIB
"""What a context is taken to cost where NVML can't say."""

_NAME_BYTES = 127
_ADMITTED, _NO_ROOM = 0, 1


class Quota:
    """A hold on a quota in this node's ledger.

    The quota and its promises last while it has a member or an open hold. A hold ends at
    `close` or with its process, and a forked child doesn't inherit it.

    Args:
        name: a label for people.
        kind: what the quota is for: `actor`, `task`, `group`, `job` or `run`.
        limits: bytes by card UUID, or None to observe without limiting. Other cards get zero.
        key: the quota's identity. Holds with one key share one quota; by default it is new.
    """

    def __init__(
        self, name: str, kind: str, limits: Mapping[str, int | None], key: str | None = None
    ) -> None:
        known = {card.uuid: card for card in cards.node_cards()}
        for uuid, limit in limits.items():
            if uuid not in known:
                raise CardError(f"{uuid} is not a card of this node")
            # A run or a job may never touch the smaller cards of a mixed node.
            if kind not in ("run", "job"):
                _require_fit(limit, [cards.supported(known[uuid])])

        self.name = name
        self.path = ledger.quota_file(key or os.urandom(16).hex())
        self._pid = os.getpid()
        self._hold: int | None = self._open(kind)
        self._cards: list[int] = []
        for uuid, limit in limits.items():
            index = shim.library().rayquota_add_card(
                self._hold,
                uuid.encode(),
                known[uuid].capacity,
                NO_LIMIT if limit is None else limit,
            )
            if index < 0:
                self.close()
                raise LedgerError(shim.last_error())
            self._cards.append(index)

    def _open(self, kind: str) -> int:
        for _ in range(3):  # an ended quota's file may be swept just as we reopen it
            if not os.path.exists(self.path):
                self._create(kind)
            if hold := shim.library().rayquota_hold(os.fsencode(self.path)):
                return int(hold)
        raise LedgerError(shim.last_error())

    def _create(self, kind: str) -> None:
        ledger.make_room()
        draft = ledger.draft_file()
        label = self.name.replace("\0", " ").encode(errors="replace")[:_NAME_BYTES]
        try:
            if not shim.library().rayquota_create(
                os.fsencode(draft), label, kind.encode(), _context_estimate()
            ):
                raise LedgerError(f"{shim.last_error()}; {ledger.CURE}")
            with ledger.explaining_failure(), suppress(FileExistsError):
                os.link(draft, self.path)
        finally:
            with suppress(OSError):
                os.unlink(draft)

    def promise(self, timeout: float = 30) -> None:
        """Promise each of the quota's cards, waiting up to `timeout` seconds for room.

        Raises:
            AdmissionError: other quotas still hold the room; the message names them.
        """
        if self._hold is None:
            raise LedgerError(f"the hold on quota {self.name!r} is closed")
        deadline = time.monotonic() + timeout
        for index in self._cards:
            while (verdict := shim.library().rayquota_promise(self._hold, index)) != _ADMITTED:
                if verdict != _NO_ROOM:
                    raise LedgerError(shim.last_error())
                if time.monotonic() >= deadline:
                    raise AdmissionError(f"after {timeout:g} s, {shim.last_error()}")
                time.sleep(0.02)

    def shrink_to_use(self) -> None:
        """Lower each limit, and so each promise, for good to what is in use now."""
        if self._hold:
            shim.library().rayquota_shrink(self._hold)

    def bind(self, rank: int | None = None) -> None:
        """Make this process a member, and the leader of the subprocesses that it starts."""
        if not shim.is_preloaded():
            raise LedgerError(
                f"the shim is not loaded in process {os.getpid()}, so quota {self.name!r} "
                f"could not be enforced; LD_PRELOAD must name {shim.PATH}"
            )
        _bind(self.path, rank)
        os.environ.update(self.environment(os.environ))

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """Return `base`, changed so that a process started with it is a member led by this one."""
        return {
            **shim.preload(base),
            "RAYQUOTA_QUOTA": self.path,
            "RAYQUOTA_LEADER": str(os.getpid()),
        }

    def close(self) -> None:
        """End the hold. Members stay."""
        hold, self._hold = self._hold, None
        if hold and self._pid == os.getpid():
            shim.library().rayquota_release(hold)

    def __enter__(self) -> Quota:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def every_card(limit: int | None) -> dict[str, int | None]:
    """The limits of a job or a run: `limit` on each card of this node.

    Raises:
        SizeError: no card is that large.
        CardError: the node has cards, but none that can have a quota.
    """
    present = cards.node_cards()
    usable = [card for card in present if not card.unsupported]
    if present:
        _require_fit(limit, usable or [cards.supported(present[0])])
    return {card.uuid: limit for card in usable}


def _require_fit(limit: int | None, candidates: list[cards.Card]) -> None:
    card = max(candidates, key=lambda card: card.capacity)
    if limit is not None and limit > card.capacity:
        raise SizeError(
            f"{format_size(limit)} ({limit} bytes) is more than {card.name} {card.uuid} can hold; "
            f"the largest quota that fits is {largest_within(card.capacity)} "
            f"({card.capacity} bytes)"
        )


def _context_estimate() -> int:
    text = os.environ.get("RAYQUOTA_CONTEXT_ESTIMATE")
    try:
        return parse_size(text) if text else CONTEXT_ESTIMATE
    except SizeError as error:
        raise SizeError(f"RAYQUOTA_CONTEXT_ESTIMATE: {error}") from None


def _bind(path: str, rank: int | None) -> None:
    if not shim.library().rayquota_bind(os.fsencode(path), -1 if rank is None else rank):
        raise LedgerError(shim.last_error())


def leave() -> None:
    """Take this process, and the subprocesses that it starts from now on, out of any quota."""
    _bind("", None)
    os.environ.pop("RAYQUOTA_QUOTA", None)
    os.environ.pop("RAYQUOTA_LEADER", None)


def current() -> str | None:
    """The path of this process's quota, if it is in one."""
    if not shim.is_preloaded():
        return None
    return os.fsdecode(shim.library().rayquota_current()) or None


def cuda_started() -> bool:
    """Whether CUDA has started here, and so has latched `CUDA_VISIBLE_DEVICES`."""
    return bool(shim.library().rayquota_cuda_started())


def note(error: str) -> None:
    """Keep a framework's out-of-memory error with this process's quota, for `rayquota explain`."""
    shim.library().rayquota_note(error.encode(errors="replace"))
