"""Finding torch's, vLLM's and FlashInfer's memory errors in text, however it was mangled.

Lines get wrapped anywhere, even inside a number. So patterns are matched against *squeezed* text:
lower case, with no colour codes, line prefixes, white space or characters outside ASCII.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

from rayquota.errors import RayquotaError

Kind = Literal[
    "torch",
    "torch_cap",
    "flashinfer",
    "vllm_workspace",
    "vllm_startup",
    "vllm_cache",
    "vllm_profiling",
    "host",
    "bare",
]


class Message(NamedTuple):
    """One error. Its figures are bytes or counts, and any that the text lacks is absent."""

    kind: Kind
    figures: dict[str, int]
    name: str = ""
    """The buffer that overflowed, or the device's ordinal."""


class _Wording(NamedTuple):
    kind: Kind
    start: str
    fields: tuple[str, ...] = ()
    """Patterns in which `<label>` stands for a figure."""


_WORDINGS = (
    _Wording(
        "torch",
        r"cudaoutofmemory\.triedtoallocate(?=\d)",
        (
            "triedtoallocate<requested>",
            r"gpu(?P<name>\d+)(?:hasa|;)",
            # Since torch 2.1, which misspelled "capacity".
            "capaci?tyof<total>",
            "ofwhich<free>",
            "thisprocesshas<own>",
            "<allocated>isallocatedbypytorch",
            "<unallocated>isreservedbypytorch",
            "<cap>allowed",
            # Before that.
            ";<total>totalcapacity",
            ";<allocated>alreadyallocated",
            ";<free>free",
            ";<reserved>reservedintotal",
            ";<unallocated>cached",
        ),
    ),
    _Wording(
        "torch",
        r"allocationondevice\d+wouldexceedallowedmemory",
        (
            r"ondevice(?P<name>\d+)",
            "currentlyallocated:<allocated>",
            "requested:<requested>",
            "devicelimit:<total>",
            r"accordingtocuda\):<free>",
            r"memoryfraction\):<cap>",
        ),
    ),
    _Wording(
        "torch_cap",
        r"cudaoutofmemory\.allocationwaspreemptivelyrejected",
        ("requestedsize:<requested>", r"memorylimit\(<cap>"),
    ),
    _Wording(
        "flashinfer",
        r"outofworkspacememory|(?:bufferoverflowwhenallocating|failedtoallocate)memoryfor"
        r"(?=\w+?withsize\d+andalignment)",
        (r"memoryfor(?P<name>\w+?)withsize<requested>", "butonly<free>"),
    ),
    _Wording(
        "vllm_workspace",
        "workspaceislockedbutallocationfrom",
        ("requires<requested>", "currentsizeis<total>"),
    ),
    _Wording(
        "vllm_startup",
        r"freememoryondevice[\w:]*\([\d./]+gib\)onstartupisless",
        (r"\(<free>/", r"/<total>\)", r"\([\d.]+,<requested>\)"),
    ),
    _Wording(
        "vllm_cache",
        r"noavailablememoryforthecacheblocks|model'?s?'?smaxseqlen\(\d+\)(?:,\(|islarger)",
        (
            r"maxseqlen\(<length>\)",
            r"\(<requested>kvcacheisneeded",
            r"availablekvcachememory\(<free>",
            "maximummodellengthis<fitting>",
            r"storedinkvcache\(<fitting>",
        ),
    ),
    _Wording("vllm_profiling", r"errorinmemoryprofiling\.initialfreememory"),
    _Wording(
        "host",
        "noderunninglowonmemory|outofmemory:killedprocess"
        "|defaultcpuallocator:(?:can'tallocate|notenough)memory",
    ),
    _Wording(
        "bare",
        r"error:cudaoutofmemory(?!\.triedtoallocate\d|\.allocationwas)"
        r"|(?:cuda(?:driver|runtime)?error(?:\(2\))?|\[cuda\]|cu(?:mem|ctx)\w{1,20}failed):outofmemory"
        r"|outofmemoryerror:(?:allocationondevice(?!\d+would)|outofmemoryallocating\d)"
        r"|cudafailure\d*'outofmemory|failedtocudacalloc|resource_exhausted:outofmemory"
        r"|cuda_error_out_of_memory|cudaerrormemoryallocation|status_alloc_failed",
    ),
)
_START = re.compile("|".join(f"({wording.start})" for wording in _WORDINGS))
_LONGEST = 1000

# Clues find the few parts of a log that are worth squeezing in full. Each pattern starts with a
# literal, which keeps it quick. A line's prefix may split one clue, so most errors have two.
_CLUES = (
    re.compile(
        rb"""memory(?: (\.triedtoallocate) | (inuse\.) | (\.allocationwas) | (limit\()
        | (?<=allowedmemory)() | (fraction\):) | (?<=workspacememory)() | (for\w{1,80}withsize)
        | (ondevice) | (utilization\(\d) | (forthecache) | (?<=noavailablememory)()
        | (?<=errorinmemory)() | (profiling\.initial) | (?<=lowonmemory)() | (:killed)
        | (?<=tallocatememory)() | (?<=enoughmemory)() | (?<=cudaoutofmemory)()
        | (?<=kvcachememory)() | (_utilization`)
        | (?<=_of_memory)() | (?<=errormemory)() | (?<=ofmemory)() )""",
        re.VERBOSE,
    ),
    re.compile(
        rb"""allo(?: (c_failed) | (?<=alignedallo)() | (?<=butallo)() | (wedafterlocking)
        | (cationondevice) | (?<=memoryerror:allo)() | (?<=cudacallo)() | (c\d+bytes)
        | (?<=cpuallo)() )""",
        re.VERBOSE,
    ),
    re.compile(rb"maxseqlen\(\d"),
    re.compile(
        rb":out(?:(?<=failed:out)()|(?<=cuda\]:out)()|(?<=cudaerror:out)()|(?<=error:out)())"
    ),
)

_LOWER = bytes(range(256)).lower()
_INVISIBLE = bytes([*range(ord("!")), *range(ord("~") + 1, 256)])
_COLOUR = re.compile(rb"(?:\x1b|\\u001b|\\x1b|\\033|\^\[|\xe2\x90\x9b|\xef\xbf\xbd)?\[[\d;]{1,20}m")
_PREFIXES = re.compile(
    rb"""^(?:[ \t>|]                                         # quoting and indentation
        | \([^()\n]{0,200}pid=\d+[^()\n]{0,200}\)            # Ray's and vLLM's workers
        | \[(?:rank|default)\d+\]:                           # torchrun
        | [A-Z]{4,8}\ \d\d-\d\d\ [\d:.]{8,15}\ [^\]\n]{0,80}\]  # vLLM's logger
        | \[?\d{4}-\d\d-\d\d[T\ ][\d:.,+-]{8,30}Z?\]?(?:\ std(?:out|err)\ [FP])?  # time stamps
        | [\w.-]{1,60}\ +\|                                  # docker compose
    )+""",
    re.MULTILINE | re.VERBOSE,
)

# vLLM's "MB" is binary.
_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "mb": 2**20, "gib": 2**30}
_FIGURE = rf"(?P<\1>\\d{{1,20}}(?:\\.\\d{{1,20}})?(?:{'|'.join(_UNITS)})?)"

_CHUNK, _OVERLAP, _CLUE = 2**17, 2**14, 2**9
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh")


def parse(text: str) -> list[Message]:
    """The errors in `text`, in order."""
    data = text.encode(errors="replace")
    return list(_parse(data)) if _clues(data) else []


def scan(log: BinaryIO) -> list[Message]:
    """The last errors of each sort in a log of any length, in order."""
    latest: dict[tuple[int, int | None], tuple[int, bytes, bytes]] = {}
    before, chunk, position = b"", log.read(_CHUNK), 0
    if chunk.startswith(_COMPRESSED):
        raise RayquotaError("that log is compressed; unpack it, as in: zcat FILE | ... --log -")
    while chunk:
        following = log.read(_CHUNK)
        for clue in _clues(chunk + following[:_CLUE]):
            latest[clue] = position, before + chunk, following[:_OVERLAP]
        before, chunk, position = chunk[-_OVERLAP:], following, position + 1
    windows = sorted(set(latest.values()))
    return [message for _, data, rest in windows for message in _parse(data, rest)]


def telling(messages: list[Message]) -> list[Message]:
    """The errors, less any bare "out of memory" that may be the echo of a fuller one."""
    if all(message.kind in ("bare", "host") for message in messages):
        return messages
    return [message for message in messages if message.kind != "bare"]


def most_telling(messages: list[Message]) -> Message | None:
    return telling(messages)[-1] if messages else None


def _clues(data: bytes) -> set[tuple[int, int | None]]:
    data = data.translate(_LOWER, _INVISIBLE)
    return {
        (i, match.lastindex) for i, clues in enumerate(_CLUES) for match in clues.finditer(data)
    }


def _squeeze(data: bytes) -> str:
    data = data.replace(b"\0", b"").replace(b"\r", b"\n")  # UTF-16 becomes ASCII
    data = data.replace(rb"\r", b"").replace(rb"\n", b"\n")  # as in JSON, or a repr
    data = _PREFIXES.sub(b"", _COLOUR.sub(b"", data))
    return data.translate(_LOWER, _INVISIBLE).decode()


def _parse(data: bytes, rest: bytes = b"") -> Iterator[Message]:
    """Parse the errors that start in `data` or just after it. `rest` completes the last of them."""
    text = _squeeze(data + rest)
    end = len(text) - len(_squeeze(rest[_CLUE:]))
    starts = list(_START.finditer(text))
    stops = [start.start() for start in starts[1:]] + [len(text)]
    for start, stop in zip(starts, stops, strict=False):
        if start.start() < end:
            wording = _WORDINGS[(start.lastindex or 0) - 1]
            yield _read(wording, text[start.start() : min(stop, start.start() + _LONGEST)])


def _read(wording: _Wording, text: str) -> Message:
    found: dict[str, str] = {}
    for field in wording.fields:
        if match := re.search(_pattern(field), text):
            found = {**match.groupdict(), **found}
    name = found.pop("name", "")
    if wording.kind == "vllm_startup" and "free" in found:  # as in (3.5/44.4 GiB)
        found["free"] += "gib"
    figures = {label: _number(value) for label, value in found.items()}
    if wording.kind == "torch":
        _find_own(figures, text)
    return Message(wording.kind, figures, name)


def _find_own(figures: dict[str, int], text: str) -> None:
    """In a container, torch lists its own process as a stranger. On WSL, its figure is absurd."""
    if figures.get("own", 0) > figures.get("total", 0):
        del figures["own"]
    if "own" in figures or "allocated" not in figures:
        return
    held = figures["allocated"] + figures.get("unallocated", 0)
    listed = map(_number, re.findall(_pattern(r"process\d+has<used>"), text))
    if possible := [used for used in listed if held <= used <= figures.get("total", 0)]:
        figures["own"] = min(possible)


def _pattern(field: str) -> str:
    return re.sub(r"(?<!P)<(\w+)>", _FIGURE, field)


def _number(figure: str) -> int:
    digits = figure.rstrip("".join(_UNITS))
    return round(float(digits) * _UNITS.get(figure[len(digits) :], 1))
