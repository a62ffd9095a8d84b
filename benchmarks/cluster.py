"""What rayquota adds to Ray, on a loopback cluster with eight simulated cards.

python benchmarks/cluster.py [--rounds N]     medians of interleaved runs, and their ratios
python benchmarks/cluster.py --soak MINUTES   actors starting, allocating and dying
"""

import argparse
import ctypes
import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

import rayquota
from rayquota.sizes import format_size

CARDS = "8x48GiB"
CALLS = 200
Timer = Callable[[], float]


def _actor_class() -> type:
    class Actor:  # Defined here so that Ray sends it by value.
        def pid(self) -> int:
            return os.getpid()

        def allocate(self, size: int) -> None:
            cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
            failed = (
                cuda.cuInit(0)
                or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
                or cuda.cuCtxSetCurrent(context)
                or cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(size))
            )
            if failed:
                raise RuntimeError(f"CUDA error {failed}")

    return Actor


Plain: Any = ray.remote(num_gpus=0.25, runtime_env={"env_vars": {"A": "a"}})(_actor_class())
Limited: Any = rayquota.remote(gpu_memory="12GiB")(_actor_class())


def _settle() -> None:
    while ray.available_resources().get("GPU") != ray.cluster_resources()["GPU"]:
        time.sleep(0.05)


def _start(actor_class: Any) -> float:
    _settle()
    began = time.perf_counter()
    actor = actor_class.remote()
    ray.get(actor.pid.remote())
    return time.perf_counter() - began


def _call(actor: Any) -> float:
    began = time.perf_counter()
    for _ in range(CALLS):
        ray.get(actor.pid.remote())
    return (time.perf_counter() - began) / CALLS


def _reserve_group() -> float:
    _settle()
    began = time.perf_counter()
    with rayquota.group("4GiB", ranks=8):
        return time.perf_counter() - began


def _medians(baseline: Timer, ours: Timer, rounds: int) -> tuple[float, float]:
    times: dict[Timer, list[float]] = {baseline: [], ours: []}
    for index in range(rounds + 1):
        for timer in (baseline, ours) if index % 2 else (ours, baseline):
            times[timer].append(timer())
    # The first round warms the cluster.
    return statistics.median(times[baseline][1:]), statistics.median(times[ours][1:])


def measure(rounds: int = 9) -> list[tuple[str, float, float, str]]:
    """Rows of what was timed, plain Ray's seconds, rayquota's seconds and the target ratio."""
    with rayquota.testing.cluster(gpus=CARDS):
        start = _medians(lambda: _start(Plain), lambda: _start(Limited), rounds)
        group = _medians(lambda: _start(Plain), _reserve_group, rounds)
        plain, limited = Plain.remote(), Limited.remote()
        call = _medians(lambda: _call(plain), lambda: _call(limited), 10 * rounds)
    return [
        ("Starting a decorated actor", *start, "within 1.2×"),
        ("An actor's method call", *call, "within 1.02×"),
        ("Reserving a group of 8, against one actor's start", *group, "under 4×"),
    ]


def soak(minutes: float) -> None:
    """Print the ledger's size, and the long-lived processes' open files and memory, over time."""
    rng = random.Random(0)
    with rayquota.testing.cluster(gpus=CARDS) as cluster:
        ray.get(Limited.remote().pid.remote())
        job = ray.get_runtime_context().get_job_id()
        sweeper = ray.get_actor(f"sweeper-{job}", "rayquota")
        pids = [os.getpid(), ray.get(sweeper.__ray_call__.remote(lambda _: os.getpid()))]
        print("minutes  actors  ledger files, size  driver files, memory  sweeper files, memory")
        began, count = time.monotonic(), 0
        for tenth in range(1, 11):
            while time.monotonic() < began + 6 * minutes * tenth:
                actor = Limited.remote()
                ray.get(actor.allocate.remote(rng.randint(1, 11) << 30))
                if rng.random() < 0.5:
                    os.kill(ray.get(actor.pid.remote()), signal.SIGKILL)
                count += 1
            files = [path.stat().st_blocks * 512 for path in cluster.nodes[0].ledger.iterdir()]
            figures = [(len(files), sum(files)), *map(_footprint, pids)]
            cells = (f"{number:>7} {format_size(size):>12}" for number, size in figures)
            print(f"{(time.monotonic() - began) / 60:7.1f} {count:7}", *cells, flush=True)


def _footprint(pid: int) -> tuple[int, int]:
    process = Path(f"/proc/{pid}")
    pages = int((process / "statm").read_text().split()[1])
    return len(list((process / "fd").iterdir())), pages * os.sysconf("SC_PAGE_SIZE")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    arguments = parser.parse_args()
    if arguments.soak:
        soak(arguments.soak)
        return
    for row, baseline, ours, target in measure(arguments.rounds):
        print(
            f"{row:<50} {baseline * 1e3:9.3f} ms {ours * 1e3:9.3f} ms "
            f"{ours / baseline:5.2f}×  (target: {target})"
        )


if __name__ == "__main__":
    main()
