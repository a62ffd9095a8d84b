"""`usage()`, and one node's part of `status()`."""

from __future__ import annotations

import os
from collections import Counter
from typing import TypedDict

from rayquota import cards, quota, records, shim
from rayquota.records import QuotaRecord

STATUS_VERSION = 1


class CardStatus(TypedDict):
    uuid: str
    name: str
    capacity: int
    promised: int
    used: int
    """What the ledger's quotas hold."""
    unmanaged: int
    """What everyone else holds."""
    unsupported: str | None


class NodeStatus(TypedDict):
    node: str
    cards: list[CardStatus]
    quotas: list[QuotaRecord]
    errors: list[str]


class Status(TypedDict):
    version: int
    nodes: list[NodeStatus]


def usage() -> QuotaRecord | None:
    """This process's quota, or None if it is in none.

    Each of its `cards` has the `limit`, `used` and `peak` bytes of the whole quota:

        >>> rayquota.usage()["cards"][0]["used"]
        24696061952
    """
    path = quota.current()
    if path is None:
        return None
    shim.library().rayquota_refresh()
    return records.read(path)


def node_status() -> NodeStatus:
    """Every card, live quota and member of this node."""
    quotas, errors = records.read_all()
    present = cards.node_cards()
    position = {card.uuid: card.index for card in present}
    promised: Counter[str] = Counter()
    used: Counter[str] = Counter()
    for record in quotas:
        record["cards"].sort(key=lambda entry: position.get(entry["uuid"], len(position)))
        for entry in record["cards"]:
            used[entry["uuid"]] += entry["used"]
            promised[entry["uuid"]] += (entry["promised"] and entry["limit"]) or 0
    return NodeStatus(
        node=os.uname().nodename,
        cards=[
            CardStatus(
                uuid=card.uuid,
                name=card.name,
                capacity=card.capacity,
                promised=promised[card.uuid],
                used=used[card.uuid],
                unmanaged=max(card.used - used[card.uuid], 0),
                unsupported=card.unsupported,
            )
            for card in present
        ],
        quotas=quotas,
        errors=errors,
    )
