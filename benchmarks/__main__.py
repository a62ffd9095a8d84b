"""`make bench`: the bare driver, rayquota and optionally a peer, side by side, as Markdown."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

import click

from benchmarks import commands, driver
from benchmarks.contenders import Environments, contenders
from rayquota import cards, simulator
from rayquota.sizes import format_size

Rows = Iterator[Sequence[str]]

_CALLS = {
    "plain": "Allocate and free 2 MiB",
    "small": "Allocate and free 4 KiB",
    "async": "Allocate and free, stream-ordered",
    "vmm": "Create and release, VMM",
    "info": "`cuMemGetInfo`",
    "launch": "Kernel launch",
    "synchronize": "`cuStreamSynchronize`",
}


def _time(seconds: float) -> str:
    for unit, name in (1, "s"), (1e-3, "ms"), (1e-6, "µs"):
        if seconds >= unit:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds * 1e9:.0f} ns"


def _added(figures: dict[str, float], unit: str) -> list[str]:
    limiters = [name for name in figures if name != "bare"]
    return [f"{figures[name] - figures['bare']:+,.0f}{unit}" for name in limiters]


def _calls(environments: Environments) -> Rows:
    limiters = [name for name in environments if name != "bare"]
    yield "Call", "Bare", *limiters, *(f"{name}, instructions" for name in limiters)
    for call, title in _CALLS.items():
        (times,) = driver.per_call(environments, call)
        counts = _added(driver.instructions(environments, call), "") or ["no valgrind"] * len(
            limiters
        )
        yield title, _time(times["bare"] / 1e9), *_added(times, " ns"), *counts


def _growth(environments: Environments) -> Rows:
    yield "Allocate and free 2 MiB, with", *environments
    lives = 0, 10_000, 100_000
    for live, times in zip(lives, driver.per_call(environments, "plain", lives), strict=True):
        yield f"{live:,} live allocations", *(_time(ns / 1e9) for ns in times.values())
    for title, crowd in ("8 threads", (8, 1)), ("64 processes", (1, 64)):
        (times,) = driver.per_call(environments, "plain", (0,), *crowd)
        yield title, *(f"{1e9 / ns:,.0f}/s ({times['bare'] / ns:.2g}×)" for ns in times.values())


def _footprint(environments: Environments) -> Rows:
    yield "Measure", *(name for name in environments if name != "bare")
    idle, busy = (driver.memory(environments, live) for live in (0, 100_000))
    yield (
        "Memory a process",
        *(format_size(int(idle[n] - idle["bare"])) for n in idle if n != "bare"),
    )
    yield "Memory a live allocation", *_added({n: (busy[n] - idle[n]) / 1e5 for n in idle}, " B")


def _starts(environments: Environments) -> Rows:
    yield "Starting at once", *environments
    seconds = driver.start_together(environments, 32)
    yield "32 processes", *(f"{_time(s)} ({s / seconds['bare']:.3g}×)" for s in seconds.values())


def _compared(title: str, bare: float, ours: float) -> Sequence[str]:
    return title, _time(bare), _time(ours), f"{ours / bare:.3g}×"


def _commands() -> Rows:
    yield "Command", "`python -c pass`", "Time", "Ratio"
    with commands.installed() as pythons:
        yield _compared("Python, rayquota unused", *commands.against_python(pythons).values())
        for count in 0, 100, 1000:
            with commands.live_quotas(count):
                for words in "run --gpu-memory 1GiB -- true", "status", "status --json":
                    times = commands.against_python(pythons, *words.split())
                    yield _compared(f"`{words}`, {count:,} quotas", *times.values())
                for call, seconds in commands.library_calls().items():
                    yield f"{call}, {count:,} quotas", "", _time(seconds), ""


def _ray() -> Rows:
    from benchmarks import cluster

    yield "On Ray", "Plain", "rayquota", "Ratio", "Target"
    for title, bare, ours, target in cluster.measure():
        yield *_compared(title, bare, ours), target


def _print(rows: Rows) -> None:
    heading = next(rows)
    print(f"\n| {' | '.join(heading)} |\n|{'---|' * len(heading)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


_TABLES = ("calls", "growth", "footprint", "starts", "commands", "ray")


@click.command()
@click.option(
    "--peer", type=click.Path(exists=True, resolve_path=True), help="HAMi-core's library."
)
@click.argument("tables", nargs=-1, type=click.Choice(_TABLES))
def main(peer: str | None, tables: Sequence[str]) -> None:
    """Measure on the first card, or on a simulated one if there is none."""
    if not cards.node_cards():
        # The loader reads its settings once, so each simulated table gets a process of its own.
        for table in tables or _TABLES:
            _simulate(table, peer)
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.environ["RAYQUOTA_DIR"] = folder
        for table in tables or _TABLES:
            _measure(table, peer)


def _simulate(table: str, peer: str | None) -> None:
    delay = 0.1 if table == "starts" else 0
    with simulator.Simulator("1x80GiB", context_delay=delay) as simulated:
        command = [sys.executable, "-m", "benchmarks", table, *(["--peer", peer] if peer else [])]
        subprocess.run(command, env=simulated.environment(), check=True)


def _measure(table: str, peer: str | None) -> None:
    print(f"\n### {table}, on {cards.node_cards()[0].name}, {os.cpu_count()} cores")
    if table in ("commands", "ray"):
        _print(_commands() if table == "commands" else _ray())
        return
    with contenders(peer) as environments:
        driver.require_limits(environments)
        rows = {"calls": _calls, "growth": _growth, "footprint": _footprint, "starts": _starts}
        _print(rows[table](environments))


main()
