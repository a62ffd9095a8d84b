"""What the shim adds to driver calls, to starting a process, and to its memory."""

from __future__ import annotations

import itertools
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.contenders import Environments, medians

PROGRAM = Path(__file__).parent.parent / "build/editable/benchmarks/benchmark_calls"
_ROUND_NS = 30e6

Crowd = Sequence["subprocess.Popen[str]"]


@contextmanager
def _started(
    environ: Mapping[str, str],
    call: str,
    count: int,
    live: int = 0,
    threads: int = 1,
    size: int = 1,
) -> Iterator[Crowd]:
    command = [str(word) for word in (PROGRAM, call, count, live, threads)]
    pipe = subprocess.PIPE
    with ExitStack() as stack:
        crowd = [
            stack.enter_context(
                subprocess.Popen(command, env=environ, stdin=pipe, stdout=pipe, text=True)
            )
            for _ in range(size)
        ]
        for process in crowd:
            _answer(process)
        yield crowd


def _answer(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    if line := process.stdout.readline():
        return str(line)
    raise RuntimeError(f"{process.args!r} ended with {process.wait()}")


def _round(crowd: Crowd) -> float:
    """The nanoseconds that one round takes the whole crowd."""
    start = time.perf_counter_ns()
    for process in crowd:
        print(file=process.stdin, flush=True)
    own_clock = [int(_answer(process)) for process in crowd]
    return own_clock[0] if len(crowd) == 1 else time.perf_counter_ns() - start


def require_limits(environments: Environments) -> None:
    """Raise unless every limiter is in force. One that failed to load would look very fast."""
    command = [str(PROGRAM), "plain", "1", "0", "1"]
    totals = {
        name: int(subprocess.check_output(command, env=environ, input=b""))
        for name, environ in environments.items()
    }
    if idle := [name for name in totals if name != "bare" and totals[name] >= totals["bare"]]:
        raise RuntimeError(f"{' and '.join(idle)} loaded but limits nothing")


def per_call(
    environments: Environments,
    call: str,
    lives: Sequence[int] = (0,),
    threads: int = 1,
    processes: int = 1,
) -> list[dict[str, float]]:
    """For each count of live allocations, the median wall-clock nanoseconds per call.

    That is over all threads and processes together.
    """
    workers = threads * processes
    with ExitStack() as stack:
        crowds = {}
        for live, (name, environ) in itertools.product(lives, environments.items()):
            with _started(environ, call, 200, live) as trial:
                each = min(_round(trial), _round(trial)) / 200
            count = max(int(_ROUND_NS * min(workers, 10) / each / workers), 20)
            crowd = stack.enter_context(_started(environ, call, count, live, threads, processes))
            crowds[f"{name} {live}"] = crowd, count * workers
        times = medians(
            crowds, lambda entry: _round(entry[0]) / entry[1], 31 if workers == 1 else 5
        )
    return [{name: times[f"{name} {live}"] for name in environments} for live in lives]


def instructions(environments: Environments, call: str) -> dict[str, float]:
    """Instructions per call in user space, by callgrind. Empty where that isn't installed."""
    if not shutil.which("valgrind"):
        return {}

    def count(environ: Mapping[str, str], calls: int = 20000) -> float:
        with tempfile.NamedTemporaryFile("r") as output:
            command = ["valgrind", "-q", "--tool=callgrind", "--toggle-collect=measured*"]
            command += [
                f"--callgrind-out-file={output.name}",
                str(PROGRAM),
                call,
                str(calls),
                "0",
                "1",
            ]
            subprocess.run(command, env=environ, input=b"\n", capture_output=True, check=True)
            return int(re.findall(r"^totals: (\d+)", output.read(), re.MULTILINE)[0]) / calls

    return medians(environments, count, 1)


def start_together(environments: Environments, processes: int) -> dict[str, float]:
    """The median seconds until a crowd that starts at once all have contexts."""

    def start(environ: Mapping[str, str]) -> float:
        began = time.perf_counter()
        with _started(environ, "plain", 1, size=processes):
            return time.perf_counter() - began

    return medians(environments, start, 5)


def memory(environments: Environments, live: int) -> dict[str, float]:
    """A process's resident bytes while it has `live` allocations."""

    def resident(environ: Mapping[str, str]) -> float:
        with _started(environ, "plain", 1, live) as (process,):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            return int(re.findall(r"^Rss: +(\d+)", rollup, re.MULTILINE)[0]) * 1024

    return medians(environments, resident, 3)
