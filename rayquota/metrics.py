"""A worker's quota as gauges on Ray's own Prometheus endpoint.

Of the workers that share a quota on a node, whichever holds a lock on its file reports it. The
series belong to that worker, so Ray drops them when it exits, and another worker takes over.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import threading
import time
from typing import TYPE_CHECKING, BinaryIO

from rayquota import quota, records
from rayquota.errors import RayquotaError
from rayquota.text import printable

if TYPE_CHECKING:
    from ray.util.metrics import Gauge

_SECONDS = 2
_LABELS = ("quota", "quota_id", "kind", "card")
_GAUGES = {
    "limit": ("rayquota_limit_bytes", "A quota's limit on a card."),
    "used": ("rayquota_used_bytes", "What a quota's members hold on a card."),
    "peak": ("rayquota_peak_bytes", "The most that a quota's members have held on a card."),
    "refusals": ("rayquota_refusals", "How many of a quota's requests a card has seen refused."),
}


class _Reporter:
    def __init__(self) -> None:
        self.thread = threading.Thread(target=self._run, name="rayquota-metrics", daemon=True)
        self._file: BinaryIO | None = None
        self._gauges: dict[str, Gauge] = {}

    def _run(self) -> None:
        os.register_at_fork(after_in_child=self._resign)  # or a child would keep the lock
        while True:
            time.sleep(_SECONDS)
            with contextlib.suppress(OSError, RayquotaError):  # not our turn, or the quota ended
                if path := self._take_turn():
                    self._report(records.read(path))

    def _take_turn(self) -> str | None:
        path = quota.current()
        if self._file and self._file.name != path:
            self._resign()
        if path:
            self._file = self._file or open(path, "rb", buffering=0)  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return path

    def _resign(self) -> None:
        file, self._file = self._file, None
        if file:
            file.close()

    def _report(self, record: records.QuotaRecord) -> None:
        from ray.util.metrics import Gauge  # here, to keep it out of the worker's start

        self._gauges = self._gauges or {
            field: Gauge(metric, description, _LABELS)
            for field, (metric, description) in _GAUGES.items()
        }
        # Ray takes only ASCII in a label.
        name = printable(record["name"]).encode("ascii", "backslashreplace").decode()
        for card in record["cards"]:
            # A worker that has yet to use its card may go through any number of tasks' quotas.
            if card["peak"] or card["refusals"] or (card["promised"] and record["kind"] != "task"):
                values = (name, record["id"][:8], record["kind"], card["uuid"])
                for field, gauge in self._gauges.items():
                    if isinstance(value := card.get(field), int):
                        gauge.set(value, dict(zip(_LABELS, values, strict=True)))


_reporter = _Reporter()


def start() -> None:
    """Report this worker's quota, whichever it is in, from now on. Returns at once."""
    if _reporter.thread.ident is None:
        _reporter.thread.start()
