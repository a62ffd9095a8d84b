"""Runs inside a small quota on one card, and prints a line of JSON for each thing it checks."""

from __future__ import annotations

import ctypes
import json
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pynvml

from rayquota import cards, report, shim
from rayquota.doctor.driver import OUT_OF_MEMORY, CudaError, Driver
from rayquota.records import QuotaRecord, Share
from rayquota.sizes import MIB, format_size

_STEP = 64 * MIB  # a multiple of every unit that the driver rounds to
_TOLERANCE = 8 * MIB
_NOT_SUPPORTED = 801
_REPORT_IT = "don't rely on quotas here; report it with this output and nvidia-smi's"


class Finding(NamedTuple):
    """One check's result. It passed unless it has a cure."""

    check: str
    detail: str
    cure: str | None = None


class _Failure(Exception):
    """Its arguments are what went wrong, and the cure."""


class Probe:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._driver = Driver()

    def checks(self) -> dict[str, Callable[[], str]]:
        families = {family: partial(self._family, family) for family in Driver.FAMILIES}
        return {"context": self._context, "view": self._view, "routes": self._routes, **families}

    def _record(self) -> QuotaRecord:
        record = report.usage()
        if record is None:
            raise _Failure("the shim was not preloaded", f"check that {shim.PATH} can be loaded")
        return record

    def _share(self) -> Share:
        (member,) = self._record()["members"]
        nothing = Share(uuid=self._uuid, used=0, overhead=0, estimated=False)
        return member["cards"][0] if member["cards"] else nothing

    def _context(self) -> str:
        self._record()
        self._driver.use()
        share = self._share()
        if self._driver.memory()[0] < 4 * _STEP:
            raise _Failure(
                f"after a context of {format_size(share['used'])}, too little is left to test with",
                "run the doctor when the card has 2 GiB free and unpromised",
            )
        how = "estimated, as NVML shows other PIDs" if share["estimated"] else "measured by NVML"
        return f"{format_size(share['overhead'])}, {how}"

    def _view(self) -> str:
        limit = self._record()["cards"][0]["limit"] or 0
        pynvml.nvmlInit()
        nvml = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(self._uuid))
        totals = {self._driver.memory()[1], self._driver.get("cuDeviceTotalMem_v2", 0), nvml.total}
        if totals != {limit}:
            raise _Failure(f"CUDA and NVML report totals of {sorted(totals)} bytes", _REPORT_IT)
        return f"CUDA and NVML report the limit, {format_size(limit)}, as the card's size"

    def _routes(self) -> str:
        resolved = ctypes.c_void_p()
        self._driver.cuGetProcAddress_v2(b"cuMemAlloc", ctypes.byref(resolved), 12000, 0, None)
        routes = ctypes.CDLL(None).cuMemAlloc_v2, self._driver.library.cuMemAlloc_v2, resolved
        addresses = {ctypes.cast(route, ctypes.c_void_p).value for route in routes}
        if len(addresses) > 1:
            raise _Failure(
                "another library takes over some of the ways to the driver",
                "remove other GPU limiters from LD_PRELOAD and /etc/ld.so.preload",
            )
        return "linking, dlsym and cuGetProcAddress all reach the shim"

    def _family(self, family: str) -> str:
        take = getattr(self._driver, family)
        size = self._driver.memory()[0] // 2 // _STEP * _STEP
        try:
            take(_STEP)()  # the first use may load code, which is not this family's memory
        except CudaError as error:
            if error.code != _NOT_SUPPORTED:
                raise
            return "this card lacks it"

        for _ in range(5):  # where only the whole card can be measured, neighbours add noise
            before = self._ledger_and_nvml()
            release = take(size)
            try:
                charged, grew = (
                    a - b for a, b in zip(self._ledger_and_nvml(), before, strict=True)
                )
                self._expect_refusal(take)
            finally:
                release()
            # Managed pages reach the card only when they are touched.
            if charged >= size and (abs(charged - grew) <= _TOLERANCE or family == "managed"):
                break
        else:
            raise _Failure(
                f"{size} bytes were charged as {charged}, and NVML saw {grew}",
                f"try again when the card is quiet; if it persists, {_REPORT_IT}",
            )
        if (kept := self._ledger_and_nvml()[0] - before[0]) > _TOLERANCE:
            raise _Failure(f"{format_size(kept)} stayed charged after the free", _REPORT_IT)
        seen = format_size(max(grew, 0))
        return f"refused at the limit; charged {format_size(charged)}, NVML saw {seen}"

    def _expect_refusal(self, take: Callable[[int], Callable[[], object]]) -> None:
        (card,) = self._record()["cards"]
        room = (card["limit"] or 0) - card["used"]
        try:
            take((room // _STEP + 1) * _STEP)()
        except CudaError as error:
            refusals = self._record()["refusals"]
            if error.code == OUT_OF_MEMORY and refusals and refusals[-1]["cause"] == "quota":
                return
            raise
        raise _Failure("a request past the limit succeeded", _REPORT_IT)

    def _ledger_and_nvml(self) -> tuple[int, int]:
        """Our tracked charge, leaving out the overhead that is itself from NVML; and NVML's."""
        share = self._share()
        tracked = share["used"] - share["overhead"]
        if share["estimated"]:
            return tracked, cards.resolve([self._uuid])[0].used
        handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return tracked, sum(entry.usedGpuMemory for entry in processes if entry.pid == os.getpid())


def _run(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, check())
    except _Failure as failure:
        return Finding(name, *failure.args)
    except CudaError as error:
        if error.code == OUT_OF_MEMORY:
            return Finding(name, str(error), "run the doctor when the card has 2 GiB free")
        return Finding(name, str(error), "check that CUDA programs run here without rayquota")


def main() -> None:
    for name, check in Probe(os.environ["CUDA_VISIBLE_DEVICES"]).checks().items():
        finding = _run(name, check)
        print(json.dumps(finding), flush=True)
        if finding.cure and name == "context":
            return
