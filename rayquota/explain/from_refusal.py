"""What one of the ledger's refusals shows: who was in the way."""

from __future__ import annotations

import pynvml

from rayquota import cards, records
from rayquota.explain import from_message
from rayquota.explain.messages import Message
from rayquota.explain.shortage import ROUNDING, Shortage, judge
from rayquota.explain.verdict import Figure, Verdict
from rayquota.records import Holder, Member, QuotaCard, QuotaRecord, Refusal
from rayquota.sizes import MIB, format_size, largest_within

_MOST_LISTED = 8
_OWN_CARD = (
    "call torch.cuda.set_device with each rank's own card before anything else touches CUDA, and "
    'pass map_location="cpu" to torch.load.'
)


def explain(quota: QuotaRecord, refusal: Refusal, message: Message | None) -> Verdict:
    """The verdict on a refusal. `message` is the error that torch made of it, if that is known."""
    if refusal["cause"] == "foreign":
        return _foreign(quota, refusal)
    capacity = next(card["capacity"] for card in quota["cards"] if card["uuid"] == refusal["uuid"])
    if refusal["cause"] == "promise":
        return _promised(quota, refusal, capacity)

    shortage = _measure(refusal, capacity, message)
    if refusal["cause"] == "card" and (verdict := _outsiders(quota, refusal, shortage)):
        return verdict
    return _orphans(refusal, shortage) or _visitors(quota, refusal, shortage) or judge(shortage)


def _measure(refusal: Refusal, capacity: int, message: Message | None) -> Shortage:
    """The figures as they stood before the request began."""
    limit, requested, taken = refusal["limit"], refusal["requested"], refusal["pieces"]
    if limit is not None and refusal["call"] == "cuMemAllocAsync" and refusal["used"] > limit:
        taken = min(requested, refusal["own"])  # The pool grew, and can't shrink until a sync.
    if refusal["cause"] == "quota" and limit is not None:
        shortage = Shortage("the quota", limit, refusal["used"] - taken, requested)
        shortage.ceiling = capacity
    else:
        shortage = Shortage(
            "the card", capacity, capacity - refusal["card_free"] - taken, requested
        )

    shortage.asker = f"by pid {refusal['pid']}"
    for holder in sorted(refusal["holders"], key=lambda holder: -holder["used"]):
        used = holder["used"]
        if holder["pid"] == refusal["pid"]:
            shortage.asker, used = f"by {_name(holder)}", used - taken
        remark = _name(holder) + (", an orphan" if holder["orphan"] else "")
        if holder["elsewhere"]:
            remark += f", with {format_size(holder['elsewhere'])} on other cards"
        shortage.holders.append(Figure("Held by", used, remark))
    if rest := max(refusal["used"] - sum(holder["used"] for holder in refusal["holders"]), 0):
        shortage.holders.append(Figure("Held by", rest, "the quota's other members"))

    shortage.piecemeal = refusal["pieces"] > 0
    shortage.exact = not shortage.piecemeal
    if message and "requested" in message.figures:
        shortage.unallocated = from_message.unallocated(message.figures)
        if refusal["call"] == "cuMemCreate":
            shortage.requested = max(message.figures["requested"], requested)
            shortage.exact = shortage.piecemeal = True
    return shortage


def _name(process: Holder | Member) -> str:
    pid = f"pid {process['pid']} ({process['program']})"
    return pid if process["rank"] is None else f"rank {process['rank']}, {pid}"


def _kill(pids: list[int]) -> str:
    return f"end what was left behind, if it is still running: kill {' '.join(map(str, pids))}"


def _orphans(refusal: Refusal, shortage: Shortage) -> Verdict | None:
    pids = [h["pid"] for h in refusal["holders"] if h["orphan"] and h["pid"] != refusal["pid"]]
    # When a launcher exits, all of its workers are orphans, and none is in the others' way.
    asker_too = any(h["orphan"] and h["pid"] == refusal["pid"] for h in refusal["holders"])
    if not pids or asker_too or refusal["orphaned"] < shortage.short:
        return None
    return shortage.verdict(
        "An orphan held the memory.",
        _kill(pids),
        "It outlived the actor or command that started it, and is still charged to the quota.",
    )


def _visitors(quota: QuotaRecord, refusal: Refusal, shortage: Shortage) -> Verdict | None:
    """Blame members that belong on another card, if one asked or they held enough to matter."""
    holders = refusal["holders"]
    residents = [holder for holder in holders if not holder["elsewhere"]]
    if not residents:
        return None
    ranked = [holder for holder in residents if holder["rank"] is not None]
    owner = min(ranked, key=lambda h: h["rank"] or 0) if ranked else residents[0]
    in_use = sum(bool(card["peak"]) for card in quota["cards"])
    spare_card = in_use < min(len(quota["cards"]), refusal["visible"])

    def is_visitor(holder: Holder) -> bool:
        if owner["rank"] is not None and holder["rank"] not in (None, owner["rank"]):
            return bool(holder["elsewhere"]) or spare_card
        # With no ranks to go by, this could be one model spread over several cards on purpose.
        return bool(holder["elsewhere"]) and any(
            resident["pid"] == refusal["pid"] or resident["used"] > holder["used"]
            for resident in residents
        )

    visitors = list(filter(is_visitor, holders))
    asked = any(visitor["pid"] == refusal["pid"] for visitor in visitors)
    if not asked and sum(visitor["used"] for visitor in visitors) < shortage.short:
        return None
    return shortage.verdict(
        "A rank put memory on another rank's card.",
        _OWN_CARD,
        f"Out of place on this card: {'; '.join(map(_name, visitors))}.",
    )


def _outsiders(quota: QuotaRecord, refusal: Refusal, shortage: Shortage) -> Verdict | None:
    """The driver refused what the quota allowed. Blame whoever else was on the card."""
    neighbours = max(refusal["managed"] - refusal["used"], 0)
    unmanaged = max(shortage.total - refusal["card_free"] - refusal["managed"], 0)
    for size, remark in ((neighbours, "other quotas"), (unmanaged, "unmanaged processes")):
        if size >= MIB:
            shortage.holders.append(Figure("Held by", size, remark))

    if shortage.requested and shortage.free > shortage.requested + ROUNDING:
        return Verdict(
            "The driver refused, and the ledger doesn't show why.",
            [
                Figure("Requested", shortage.requested, f"through {refusal['call']}"),
                Figure("Free", shortage.free, "on the card, just afterwards"),
            ],
            ["Someone may have freed memory in that instant, or a pool had a maximum size."],
            "watch the card with `rayquota status --watch` while it runs again.",
        )
    limited = refusal["limit"] is not None
    if neighbours + unmanaged < (shortage.short if limited else shortage.blameworthy):
        return None
    promised = "The quota had room, but the card didn't. " if limited else ""
    # However much they hold, neighbours that keep to their limits leave room for this one's.
    if unmanaged >= (min(shortage.short, neighbours) if limited else neighbours):
        verdict = shortage.verdict(
            "Unmanaged processes took the card.",
            "stop them, or start them under `rayquota run --gpu-memory SIZE`.",
            f"{promised}rayquota can't limit a process that is in no quota.",
        )
        verdict.figures += _strangers(refusal["uuid"])
    else:
        verdict = shortage.verdict(
            "Other quotas were using the card.",
            "give every program on the card a limit, or use another card.",
            f"{promised}A quota that only observes is promised nothing, and is refused nothing.",
        )
        verdict.figures += [
            Figure("There now", card["used"], f'quota "{other["name"]}"')
            for other, card in _neighbours(quota, refusal["uuid"], "used")
        ][:_MOST_LISTED]
    return verdict


def _neighbours(quota: QuotaRecord, uuid: str, having: str) -> list[tuple[QuotaRecord, QuotaCard]]:
    """The other live quotas that have this figure on the card, largest first."""
    found = [
        (other, card)
        for other in records.read_all()[0]
        for card in other["cards"]
        if other["id"] != quota["id"] and card["uuid"] == uuid and card.get(having)
    ]
    return sorted(found, key=lambda pair: -(pair[1]["limit"] or pair[1]["used"]))


def _strangers(uuid: str) -> list[Figure]:
    """The card's processes that are in no quota, if NVML's PIDs are comparable with ours."""
    members = [member for quota in records.read_all()[0] for member in quota["members"]]
    if any(share["estimated"] for member in members for share in member["cards"]):
        return []
    ours = {member["pid"] for member in members}
    with cards.physical_nvml() as handles:
        listed = [
            process
            for handle in handles
            if pynvml.nvmlDeviceGetUUID(handle) == uuid
            for process in _processes(handle)
        ]
    found = [
        Figure("There now", process.usedGpuMemory, f"pid {process.pid}, in no quota")
        for process in listed
        if process.pid not in ours and process.usedGpuMemory
    ]
    return sorted(found, reverse=True)[:_MOST_LISTED]


def _processes(handle: object) -> list[pynvml.nvmlFriendlyObject]:
    try:
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses(handle))
    except pynvml.NVMLError:
        return []


def _promised(quota: QuotaRecord, refusal: Refusal, capacity: int) -> Verdict:
    limit = refusal["limit"] or 0
    verdict = Verdict(
        "The card was already promised to other quotas.",
        [Figure("Needed", limit, "this quota's limit"), Figure("Capacity", capacity)],
    )
    left, orphans, orphaned = capacity, [], 0
    for other, card in _neighbours(quota, refusal["uuid"], "promised"):
        remark = f'to "{other["name"]}"'
        left -= card["limit"] or 0
        if other["members"] and all(member["orphan"] for member in other["members"]):
            remark += f", kept by orphan {_name(other['members'][0])}"
            orphans += [member["pid"] for member in other["members"]]
            orphaned += card["limit"] or 0
        if len(verdict.figures) < 2 + _MOST_LISTED:
            verdict.figures.append(Figure("Promised now", card["limit"] or 0, remark))

    if limit > capacity:
        verdict.headline = "The quota is larger than this card."
        verdict.change = f"use a larger card, or a quota of at most {largest_within(capacity)}."
    elif limit <= left:
        verdict.remarks.append("The quotas that were in the way have ended since.")
        verdict.change = "run it again."
    elif limit <= left + orphaned:
        verdict.headline = "An orphan held the memory."
        verdict.remarks.append("A quota keeps its promise until the last of its processes exits.")
        verdict.change = _kill(orphans)
    else:
        verdict.change = "end one of them, or use another card"
        verdict.change += f", or ask for at most {largest_within(left)}." if left >= MIB else "."
    return verdict


def _foreign(quota: QuotaRecord, refusal: Refusal) -> Verdict:
    figures = [Figure("Requested", refusal["requested"], f"by pid {refusal['pid']}")]
    figures = figures if refusal["requested"] else []
    if not quota["cards"]:
        return Verdict(
            "A worker with no card tried to use one.",
            figures,
            ["Ray assigned it no GPU, so its quota is zero on every card."],
            "give that actor or task gpu_memory, or num_gpus.",
        )
    return Verdict(
        "It tried to use a card that isn't its own.",
        figures
        + [Figure("Its own", card["limit"] or 0, f"on {card['uuid']}") for card in quota["cards"]],
        [f"Pid {refusal['pid']} went to {refusal['uuid']}, where its quota is zero."],
        f"leave CUDA_VISIBLE_DEVICES as Ray set it. If you must widen it, {_OWN_CARD}",
    )
