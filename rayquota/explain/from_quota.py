"""One quota's verdict: which of its refusals were failures, and which error goes with which."""

from __future__ import annotations

import time

from rayquota import cards
from rayquota.explain import from_message, from_refusal, messages
from rayquota.explain.messages import Message
from rayquota.explain.shortage import ROUNDING
from rayquota.explain.verdict import Figure, Verdict
from rayquota.records import QuotaRecord, Refusal
from rayquota.sizes import format_size

_RETRY_SECONDS = 30  # Before it retries, torch waits for the card's work to finish.
_RAISE_SECONDS = 120  # from a refusal to the note of its error, which may wait for the exit


def failures(quota: QuotaRecord) -> list[Refusal]:
    """The last refusal of each request that its process didn't recover from, oldest first.

    torch empties its cache and asks again. So a failure is two refusals, and a recovery is one.
    """
    failed: list[Refusal] = []
    previous: dict[tuple[int, str], Refusal] = {}
    for refusal in quota["refusals"]:
        first = previous.get((refusal["pid"], refusal["uuid"]))
        previous[refusal["pid"], refusal["uuid"]] = refusal
        in_vain = False
        if first and _is_retry(first, refusal):
            failed = [other for other in failed if other is not first]
            # Had torch found more to free, it might have asked a third time. It had not.
            in_vain = _held(first) == _held(refusal)
        recovered = refusal["recovered"]
        if in_vain or not recovered or recovered - refusal["time"] > _RETRY_SECONDS:
            failed.append(refusal)
    return failed


def _is_retry(first: Refusal, second: Refusal) -> bool:
    same = first["requested"] == second["requested"] and not first["recovered"]
    # A retry in pieces counts as a recovery as soon as it gets further than the first try.
    further = second["pieces"] > 0 and _held(second) < _held(first)
    return (same or further) and second["time"] - first["time"] < _RETRY_SECONDS


def _held(refusal: Refusal) -> int:
    return refusal["own"] - refusal["pieces"]


def last_trouble(quota: QuotaRecord) -> float | None:
    """When the quota last had a failure, or a member last raised a memory error."""
    times = [refusal["time"] for refusal in failures(quota)] + [quota["note_time"] or 0]
    return max(times) or None


def explain(quota: QuotaRecord, message: Message | None = None, pid: int | None = None) -> Verdict:
    """The verdict on the quota's last failure, or on `message`, which `pid` has just raised."""
    failed, when = failures(quota), time.time() if pid else None
    if message is None and quota["note_time"] and quota["note_time"] == last_trouble(quota):
        message, when = messages.most_telling(messages.parse(quota["note"])), quota["note_time"]

    refusal = failed[-1] if failed else None
    if message:
        refusal = _behind(message, quota, pid, when)
    if refusal:
        verdict, when = from_refusal.explain(quota, refusal, message), refusal["time"]
    elif message:
        verdict = from_message.explain(message)
        verdict.figures += _peaks(quota)
        verdict.remarks.insert(0, _on_refusals(quota, failed))
    else:
        verdict = _no_failure(quota)

    state = "" if quota["live"] else " (ended)"
    place = f" on {card_name(refusal['uuid'])}" if refusal else ""
    verdict.subject = f'Quota "{quota["name"]}"{state}{place}{f", {ago(when)}" if when else ""}:'
    return verdict


def _behind(
    message: Message, quota: QuotaRecord, pid: int | None, when: float | None
) -> Refusal | None:
    """The refusal that led to this error: the latest of its size, by preference from `pid`."""
    if not from_message.follows_a_refusal(message):
        return None
    size = message.figures.get("requested")

    def matches(refusal: Refusal) -> bool:
        if when and when - refusal["time"] > _RAISE_SECONDS:
            return False
        if size is None or refusal["cause"] in ("promise", "foreign"):
            return True
        slack = ROUNDING + size // 100
        least = 0 if refusal["call"] == "cuMemCreate" else size - slack
        return least <= refusal["requested"] <= size + slack

    found = list(filter(matches, failures(quota) if size is None else quota["refusals"]))
    found = [refusal for refusal in found if refusal["pid"] == pid] or found
    return found[-1] if found else None


def _on_refusals(quota: QuotaRecord, failed: list[Refusal]) -> str:
    if failed:
        return "None of the quota's recorded refusals goes with this error."
    refused = "No request failed" if quota["refusals"] else "Nothing was refused"
    if any(card["peak"] >= (card["limit"] or card["capacity"]) * 0.95 for card in quota["cards"]):
        return f"{refused}, by the quota or by the card."
    return f"{refused}: neither the quota nor the card was full."


def _no_failure(quota: QuotaRecord) -> Verdict:
    verdict = Verdict("Nothing was refused.", _peaks(quota))
    if count := len(quota["refusals"]):
        verdict.headline = "No request failed."
        verdict.remarks.append(
            f"{'One was' if count == 1 else f'The last {count} were'} refused and then granted, as "
            "when torch empties its cache and asks again. That costs only time."
        )
    else:
        verdict.remarks.append("Neither the quota nor the card stopped any request.")
    verdict.remarks.append(
        "If it reported a memory error, that came from a limit of its own, such as a library's "
        "workspace or torch's cap. The ledger can't see those: add the error with --log FILE."
    )
    return verdict


def _peaks(quota: QuotaRecord) -> list[Figure]:
    return [
        Figure(
            "Peak",
            card["peak"],
            f"of {format_size(card['limit'] or card['capacity'])} on {card_name(card['uuid'])}",
        )
        for card in quota["cards"]
        if card["peak"]
    ]


def card_name(uuid: str) -> str:
    """The card as `rayquota status` and `nvidia-smi` number it, if this process can see it."""
    return next((f"GPU {card.index}" for card in cards.node_cards() if card.uuid == uuid), uuid)


def ago(when: float) -> str:
    seconds = time.time() - when
    for unit, name in ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds")):
        if seconds >= 2 * unit:
            return f"{seconds // unit:.0f} {name} ago"
    return "just now"
