"""What a framework's error shows by itself."""

from __future__ import annotations

from collections.abc import Callable

from rayquota.explain.messages import Kind, Message, telling
from rayquota.explain.shortage import ROUNDING, Shortage, judge
from rayquota.explain.verdict import Figure, Verdict, as_option
from rayquota.sizes import GIB, format_size

_CONTEXT = GIB  # what a process may hold outside torch without anyone else being there
_MORE_WONT_HELP = "More GPU memory won't help, and nor will gpu_memory_utilization."


def explain(message: Message) -> Verdict:
    return _EXPLAINERS[message.kind](message)


def explain_all(messages: list[Message]) -> list[Verdict]:
    """The latest verdict of each sort, oldest first. Every rank tends to log the same error."""
    latest: dict[str, Verdict] = {}
    for verdict in map(explain, telling(messages)):
        latest.pop(verdict.headline, None)
        latest[verdict.headline] = verdict
    return list(latest.values())


def follows_a_refusal(message: Message) -> bool:
    """Whether the driver said no, as opposed to a library running into a limit of its own."""
    return message.kind == "bare" or (message.kind == "torch" and not _is_capped(message.figures))


def unallocated(figures: dict[str, int]) -> int | None:
    if "reserved" in figures and "allocated" in figures:
        return max(figures["reserved"] - figures["allocated"], 0)
    return figures.get("unallocated")


def _held_by_torch(figures: dict[str, int]) -> int:
    return figures.get("allocated", 0) + (unallocated(figures) or 0)


def _is_capped(figures: dict[str, int]) -> bool:
    """Whether torch's cap stopped a request that there was room for."""
    if not figures.keys() >= {"cap", "requested", "free"}:
        return False
    wanted = _held_by_torch(figures) + figures["requested"]
    return wanted + ROUNDING > figures["cap"] and figures["requested"] < figures["free"]


def _figures(message: Message, **rows: tuple[str, str]) -> list[Figure]:
    """A row, given as its label and remark, for each of these figures that the message has."""
    return [
        Figure(label, message.figures[key], remark)
        for key, (label, remark) in rows.items()
        if key in message.figures
    ]


def _torch(message: Message) -> Verdict:
    figures = message.figures
    if _is_capped(figures):
        return _torch_cap(message)
    if not figures.keys() >= {"requested", "total", "free"}:
        return _bare(message)
    used = max(figures["total"] - figures["free"], 0)
    own = figures.get("own", _held_by_torch(figures))
    others = max(used - own, 0)
    shortage = Shortage(
        "the card",
        figures["total"],
        used,
        figures["requested"],
        asker=f"on cuda:{message.name}" if message.name else "",
        unallocated=unallocated(figures),
    )
    if own:
        whose = "this process" if "own" in figures else "torch, in this process"
        shortage.holders.append(Figure("Held by", own, whose))
    if others > ROUNDING:
        whose = "other processes" if "own" in figures else "other processes, or outside torch"
        shortage.holders.append(Figure("Held by", others, whose))

    if figures["requested"] + ROUNDING < figures["free"]:
        return Verdict(
            "torch's figures don't show why it failed.",
            _figures(message, requested=("Requested", ""), free=("Free", "just afterwards")),
            ["Another process may have freed memory between the failure and the message."],
            "run it under `rayquota run --observe`, which records the moment itself.",
        )
    certain = others if "own" in figures else others - _CONTEXT
    if certain >= shortage.blameworthy and "allocated" in figures:
        return shortage.verdict(
            "Others held the memory."
            if "own" in figures
            else "The memory was held outside torch's tensors.",
            "find who else is on the card with `rayquota status` or `nvidia-smi`, and stop them "
            "or give each a quota.",
            "Without them the request would have fitted."
            if "own" in figures
            else "The error doesn't say whether by other processes or by this one's libraries.",
        )
    libraries = own - _held_by_torch(figures)
    if libraries - _CONTEXT >= shortage.blameworthy and "allocated" in figures:
        verdict = shortage.verdict(
            "The memory was held outside torch's tensors.",
            "look at the process's other users of the card, such as NCCL, TensorRT or a second "
            "framework that takes memory in advance.",
        )
        verdict.figures.append(Figure("Outside torch", libraries, "in this process"))
    else:
        verdict = judge(shortage)
    verdict.remarks.append("If it ran under a quota, what torch takes for the card is the quota.")
    return verdict


def _torch_cap(message: Message) -> Verdict:
    figures = message.figures
    change = "remove the cap, or raise it"
    need = _held_by_torch(figures) + figures.get("requested", 0)
    if need < figures.get("total", 0):
        change += f" to at least {min(need * 100 // figures['total'] + 1, 100) / 100:g}"
    return Verdict(
        "torch's own cap stopped the request.",
        _figures(
            message,
            requested=("Requested", ""),
            allocated=("In tensors", ""),
            cap=("Cap", "torch's per-process memory fraction"),
            free=("Free", "beyond the cap's reach"),
        ),
        ["Under a quota the fraction is a share of the quota, not of the card."],
        f"{change} (torch.cuda.set_per_process_memory_fraction; in vLLM, gpu_memory_utilization).",
    )


def _flashinfer(message: Message) -> Verdict:
    part = f"for {message.name}" if message.name else ""
    return Verdict(
        "FlashInfer's own workspace buffer overflowed.",
        _figures(message, requested=("Requested", part), free=("Left", "in the buffer")),
        [
            f"The buffer has a fixed size, and FlashInfer's AlignedAllocator divides it up without "
            f"asking the driver. {_MORE_WONT_HELP}"
        ],
        "check the batch shapes and page tables that FlashInfer is given, as bad ones overflow any "
        "buffer. If they are right, pass a larger workspace buffer (in vLLM, set "
        "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE).",
    )


def _vllm_workspace(message: Message) -> Verdict:
    return Verdict(
        "vLLM's own workspace buffer overflowed.",
        _figures(message, requested=("Requested", ""), total=("Buffer", "fixed after warm-up")),
        [f"A batch needed more than warm-up had foreseen. {_MORE_WONT_HELP}"],
        "lower --max-num-batched-tokens or --max-num-seqs, and report the error to vLLM.",
    )


def _vllm_startup(message: Message) -> Verdict:
    free, total = (message.figures.get(key, 0) for key in ("free", "total"))
    change = "stop whatever else is on the card"
    if fraction := free * 100 // max(total, 1):
        change = f"set --gpu-memory-utilization to {fraction / 100:g} or less, or {change}"
    return Verdict(
        "vLLM wanted a larger share than was free, and didn't start.",
        _figures(
            message,
            requested=("Wanted", "gpu_memory_utilization times the total"),
            free=("Free", f"of {format_size(total)}"),
        ),
        change=f"{change}.",
    )


def _vllm_cache(message: Message) -> Verdict:
    figures = message.figures
    change = (
        "give vLLM more (a larger quota, or a higher gpu_memory_utilization if you set one), or "
        "use a smaller or quantized model."
    )
    if figures.get("fitting"):
        change = f"set --max-model-len to {figures['fitting']} or less."
    elif figures.keys() >= {"requested", "free"}:
        change = f"give vLLM {as_option(figures['requested'] - figures['free'])} more"
        hopeless = "fitting" in figures or not figures["free"]
        change += ", or use a smaller model." if hopeless else ", or lower --max-model-len."
    tokens = f"for one request of {figures.get('length', 'all its')} tokens"
    return Verdict(
        "vLLM's own budget left too little for its KV cache.",
        _figures(message, requested=("Needed", tokens), free=("Left", "after weights and warm-up")),
        [
            "The budget is the total that vLLM sees, less a margin of 1 GiB or more, or else "
            "gpu_memory_utilization times that total. Under a quota the total is the quota. "
            "Without one, vLLM also counts what its neighbours take meanwhile."
        ],
        change,
    )


def _vllm_profiling(message: Message) -> Verdict:
    return Verdict(
        "Another process freed memory while vLLM was measuring its own.",
        change="give each engine a quota (`rayquota run --gpu-memory SIZE`), so that it sees only "
        "its own memory.",
    )


def _host(message: Message) -> Verdict:
    return Verdict(
        "The machine ran out of main memory, not GPU memory.",
        change="run fewer workers on the node, or give it more RAM. A GPU quota has no effect.",
    )


def _bare(message: Message) -> Verdict:
    return Verdict(
        "It ran out of GPU memory, but the error has too few figures to say why.",
        _figures(message, requested=("Requested", "")),
        change="run it under `rayquota run --observe`, which records each refusal.",
    )


_EXPLAINERS: dict[Kind, Callable[[Message], Verdict]] = {
    "torch": _torch,
    "torch_cap": _torch_cap,
    "flashinfer": _flashinfer,
    "vllm_workspace": _vllm_workspace,
    "vllm_startup": _vllm_startup,
    "vllm_cache": _vllm_cache,
    "vllm_profiling": _vllm_profiling,
    "host": _host,
    "bare": _bare,
}
