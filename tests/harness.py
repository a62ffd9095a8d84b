"""A node with cards, and processes on it that a test can steer."""

import json
import os
import pickle
import select
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

from rayquota import cards, records, shim
from rayquota.simulator import Simulator

KiB, MiB, GiB = 2**10, 2**20, 2**30
OOM = 2
ROOT = Path(__file__).parent.parent
REAL_GPU = os.environ.get("RAYQUOTA_TEST_REAL_GPU") == "1"
DEADLINE = 120
HEADERS = next(
    folder for entry in sys.path if (folder := Path(entry, "nvidia/cu13/include")).is_dir()
)

TORCH = """
    import torch
    def take(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")
    def fits(size):
        try:
            take(size)
        except torch.OutOfMemoryError:
            return False
        return True
"""


def eventually(condition):
    """Wait until `condition()` is true, and return it."""
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Process:
    """A `puppet.py`. Calling it runs Python there, and returns the last expression's value."""

    def __init__(self, environ, log, prefix=()):
        self._log = log
        with log.open("wb") as stderr:
            self.popen = subprocess.Popen(
                [*prefix, sys.executable, ROOT / "tests/puppet.py"],
                env=environ,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
            )
        self.pid = self.popen.pid

    def send(self, source, **variables):
        pickle.dump((textwrap.dedent(source), variables), self.popen.stdin)
        self.popen.stdin.flush()

    def receive(self):
        assert select.select([self.popen.stdout], [], [], DEADLINE)[0], f"hung: {self.stderr}"
        assert self.popen.stdout.peek(1), f"died with {self.popen.wait()}: {self.stderr}"
        succeeded, value = pickle.load(self.popen.stdout)
        if not succeeded:
            raise value
        return value

    def __call__(self, source, **variables):
        self.send(source, **variables)
        return self.receive()

    @property
    def stderr(self):
        return self._log.read_text(errors="replace")

    def kill(self):
        self.popen.kill()
        self.popen.wait()
        self.popen.stdout.close()
        with suppress(BrokenPipeError):
            self.popen.stdin.close()


class Member(Process):
    """A process in a quota. `record()` reads that quota from outside, through the ledger."""

    path: str

    def record(self):
        return records.read(self.path)

    def card(self, index=0):
        return self.record()["cards"][index]

    def used(self, index=0):
        return self.card(index)["used"]


class Node:
    """Simulated cards or, given no `gpus`, this machine's own; with a ledger of its own."""

    def __init__(self, folder, gpus=None, **options):
        self.folder, self.ledger, self._processes = folder, folder / "ledger", []
        self.simulator = Simulator(gpus, **options) if gpus else None
        self.environ = self.simulator.environment() if gpus else dict(os.environ)
        self.environ["RAYQUOTA_DIR"] = str(self.ledger)
        if gpus:
            self.uuids, self.capacities = self.simulator.uuids, self.simulator.capacities
        else:
            card = cards.node_cards()[0]
            self.uuids, self.capacities = [card.uuid], [card.capacity]
            self.environ["CUDA_VISIBLE_DEVICES"] = card.uuid

    def _start(self, kind, environ, prefix):
        self._processes.append(kind(environ, self.folder / f"{len(self._processes)}.log", prefix))
        return self._processes[-1]

    def process(self, *, preload=False, prefix=(), **variables):
        """A process in no quota."""
        environ = {**self.environ, **variables}
        return self._start(Process, shim.preload(environ) if preload else environ, prefix)

    def member(self, limit=4 * GiB, *, name="test", context=True, prefix=(), **variables):
        """The first member of a new quota of `limit` on every card, with a context on CUDA's 0."""
        member = self._start(Member, shim.preload({**self.environ, **variables}), prefix)
        member.path = member(
            """
            from rayquota import quota
            with quota.Quota(name, "run", quota.every_card(limit)) as made:
                made.bind()
            made.path
            """,
            name=name,
            limit=limit,
        )
        if context:
            member("cu.use()")
        return member

    def join(self, first, *, context=True, **variables):
        """Another member of `first`'s quota."""
        environ = {**self.environ, "RAYQUOTA_QUOTA": first.path, **variables}
        member = self._start(Member, shim.preload(environ), ())
        member.path = first.path
        if context:
            member("cu.use()")
        return member

    def run(self, *command, **options):
        """Run a command to its end, and return the `CompletedProcess` with its output as text."""
        options = {"env": self.environ, "timeout": DEADLINE, **options}
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)

    def cli(self, *arguments, **options):
        return self.run(sys.executable, "-m", "rayquota", *arguments, **options)

    def status(self):
        done = self.cli("status", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["nodes"][0]

    def close(self):
        for process in self._processes:
            process.kill()
        if self.simulator:
            self.simulator.close()


def compile_c(source, output, *flags):
    """Build a C program, or a library given `-shared`, against NVIDIA's headers."""
    command = ["cc", "-x", "c", "-", "-x", "none", "-o", output, "-D_GNU_SOURCE", "-fPIC"]
    command += ["-Wall", "-Werror", "-isystem", HEADERS, *flags, "-ldl", "-pthread"]
    subprocess.run(command, input=source, text=True, check=True)
    return output


def build_native(folder, *options, targets=("rayquota",)):
    """Build the project's C with other CMake options, and return the libraries' folder."""
    python = f"-DPython_EXECUTABLE={sys.executable}"
    for arguments in (
        ["-S", ROOT, "-B", folder, "-GNinja", "-DRAYQUOTA_WERROR=ON", python, *options],
        ["--build", folder, "--target", *targets],
    ):
        done = subprocess.run(["cmake", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "lib"
