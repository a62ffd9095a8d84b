"""What the ledger says of each quota, live or ended. Sizes are bytes; times are Unix seconds."""

from __future__ import annotations

import ctypes
import json
import os
from typing import Any, Literal, TypedDict, cast

from rayquota import ledger, shim
from rayquota.errors import LedgerError
from rayquota.quota import NO_LIMIT


class Share(TypedDict):
    """One member's charge on one card."""

    uuid: str
    used: int
    overhead: int
    """The part of `used` that the driver took unasked: contexts, modules and local memory."""
    estimated: bool
    """Whether `overhead` is an estimate, because NVML doesn't show this process."""


class Member(TypedDict):
    pid: int
    program: str
    rank: int | None
    orphan: bool
    """Whether it has outlived the actor or command that started it."""
    cards: list[Share]


class QuotaCard(TypedDict):
    uuid: str
    capacity: int
    limit: int | None
    """None when the quota only observes."""
    promised: bool
    used: int
    peak: int
    joint_peak: int
    """With no limit: the peak, had the members that lived together all peaked together."""
    largest_request: int
    refusals: int


class Holder(TypedDict):
    """A member that had memory on the card when a request was refused."""

    pid: int
    program: str
    rank: int | None
    orphan: bool
    used: int
    elsewhere: int
    """What it held on the quota's other cards."""


class Refusal(TypedDict):
    """A request that got out-of-memory, with the figures of that moment."""

    time: float
    cause: Literal["quota", "card", "promise", "foreign"]
    """Over the limit; refused by the driver; no room to promise; or not the quota's card."""
    recovered: float | None
    """When the process's next request there succeeded, if that was no smaller."""
    pid: int
    rank: int | None
    visible: int
    """How many cards the asking process could see."""
    uuid: str
    call: str
    requested: int
    pieces: int
    """The part of `requested` and `used` that a request made in pieces had already got."""
    limit: int | None
    used: int
    own: int
    """The part of `used` that the asking process held."""
    orphaned: int
    """The part of `used` that orphans other than the asker held."""
    holders: list[Holder]
    """The eight largest."""
    card_free: int
    managed: int
    """What all the ledger's quotas held on the card."""


class QuotaRecord(TypedDict):
    id: str
    name: str
    kind: str
    live: bool
    created: float
    cards: list[QuotaCard]
    members: list[Member]
    refusals: list[Refusal]
    """The latest ones, oldest first."""
    note: str
    """The last out-of-memory error that a member's framework raised."""
    note_time: float | None


def read(path: str) -> QuotaRecord:
    """Read one quota's file. It takes no lock, and leaves out members that have died."""
    library = shim.library()
    text = library.rayquota_read(os.fsencode(path))
    if not text:
        raise LedgerError(shim.last_error())
    quota = json.loads(ctypes.string_at(text))
    library.rayquota_free(text)

    for card in quota["cards"]:
        card.update(used=0, limit=_limit(card), promised=card["promised"] and quota["live"])
    for member in quota["members"]:
        member.update(program=_program(member), rank=_rank(member), cards=[])
        for card, (used, overhead, guess) in zip(quota["cards"], member.pop("shares"), strict=True):
            card["used"] += used
            if used:
                share = Share(uuid=card["uuid"], used=used, overhead=overhead, estimated=guess)
                member["cards"].append(share)
    for refusal in quota["refusals"]:
        refusal.update(limit=_limit(refusal), rank=_rank(refusal))
        for holder in refusal["holders"]:
            holder.update(program=_program(holder), rank=_rank(holder))
        refusal.update(time=refusal["time"] / 1e9, recovered=refusal["recovered"] / 1e9 or None)
    quota.update(
        id=os.path.basename(path).partition(".")[0],
        name=_text(quota["name"]),
        note=_text(quota["note"]),
        created=quota["created"] / 1e9,
        note_time=quota["note_time"] / 1e9 or None,
    )
    return cast(QuotaRecord, quota)


def read_all(*, ended: bool = False) -> tuple[list[QuotaRecord], list[str]]:
    """Read this node's live quotas, and the ended ones too if asked, oldest first.

    Returns:
        The quotas, and a message for each live quota whose file can't be read.
    """
    quotas, errors = [], []
    for path in ledger.quota_files():
        try:
            quota = read(path)
        except LedgerError as error:
            if not shim.library().rayquota_ended(os.fsencode(path)):
                errors.append(str(error))
            continue
        if ended or quota["live"]:
            quotas.append(quota)
    return sorted(quotas, key=lambda quota: quota["created"]), errors


def _text(escaped: str) -> str:
    return escaped.encode("latin-1").decode(errors="replace")


def _program(record: dict[str, Any]) -> str:
    """A worker joins its quota before Ray has named it after its task."""
    return "ray worker" if record["program"] == "ray::IDLE" else _text(record["program"])


def _limit(record: dict[str, Any]) -> int | None:
    return None if record["limit"] == NO_LIMIT else int(record["limit"])


def _rank(record: dict[str, Any]) -> int | None:
    return None if record["rank"] < 0 else int(record["rank"])
