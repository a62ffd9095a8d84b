"""Simulated NVIDIA cards, for processes started with `Simulator.environment()`."""

import ctypes
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from rayquota.errors import RayquotaError
from rayquota.sizes import format_size, parse_size

VARIABLE = "RAYQUOTA_SIMULATOR"
"""Set to the simulation's directory in every process that runs on simulated cards."""

_LIBRARIES = Path(__file__).parent / "lib" / "simulator"
# A wheel's RPATH beats LD_LIBRARY_PATH, so what stands in for a wheel's library is preloaded.
_PRELOADED = ("libcudart.so.13", "libcublas-stand-in.so.1", "libnccl.so.2")
_DRIVER_VERSIONS = (13000, 12020)
_PID_VIEWS = ("local", "host", "mixed")
_MAX_CARDS = 32
_MAX_HOLDERS = 4096
_MAX_CAPACITY = 1 << 40
_KiB, _MiB, _GiB = 1 << 10, 1 << 20, 1 << 30


class Simulator:
    """One machine's cards, such as "2x48GiB" or "24GiB,2x80GiB", and their books.

    A size is the capacity that CUDA sees. docs/simulator.md describes the options.
    """

    def __init__(
        self,
        gpus: str,
        *,
        context_cost: int = 300 * _MiB,
        reserve: int = 512 * _MiB,
        page_size: int = 2 * _MiB,
        pool_step: int = 32 * _MiB,
        cuda_order: Sequence[int] | None = None,
        nvml_pids: str = "local",
        alloc_delay: float = 0,
        context_delay: float = 0,
        driver_version: int = 13000,
        mig: bool = False,
        integrated: bool = False,
        libraries: Path = _LIBRARIES,
    ) -> None:
        self.capacities = _parse_cards(gpus)
        indices = list(range(len(self.capacities)))
        order = indices if cuda_order is None else list(cuda_order)
        _check(sorted(order) == indices, f"cuda_order must hold each of {indices} once")
        _check(nvml_pids in _PID_VIEWS, f"nvml_pids must be one of {_PID_VIEWS}")
        _check(
            driver_version in _DRIVER_VERSIONS, f"driver_version must be one of {_DRIVER_VERSIONS}"
        )
        for name, size in (("page_size", page_size), ("pool_step", pool_step)):
            _check(
                size.bit_count() == 1 and 64 * _KiB <= size <= _GiB,
                f"{name} must be a power of two from 64 KiB to 1 GiB",
            )
        settings = {
            "context_cost": context_cost,
            "reserve": reserve,
            "page_size": page_size,
            "pool_step": pool_step,
            "nvml_pids": _PID_VIEWS.index(nvml_pids),
            "alloc_delay_ns": round(alloc_delay * 1e9),
            "context_delay_ns": round(context_delay * 1e9),
            "driver_version": driver_version,
            "mig": mig,
            "integrated": integrated,
        }
        for name, value in settings.items():
            _check(value >= 0, f"{name.removesuffix('_ns')} can't be negative")

        self._library = _load_books_library()
        self.directory = Path(tempfile.mkdtemp(prefix="rayquota-simulator-", dir="/dev/shm"))
        self._handle: int | None = self._library.books_create(bytes(self.directory))
        if not self._handle:
            self.close()
            raise RayquotaError(
                f"Can't create {self.directory}/books: {os.strerror(ctypes.get_errno())}"
            )
        (self.directory / "started").touch()
        self._link_libraries(libraries.resolve(), driver_version)
        for name, value in settings.items():
            self._library.books_set(self._books, name.encode(), value)
        self.uuids = [
            self._add_card(capacity, order.index(index))
            for index, capacity in enumerate(self.capacities)
        ]

    def __enter__(self) -> "Simulator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Remove the simulation. Processes that have already started CUDA carry on."""
        if self._handle:
            self._library.books_close(self._handle)
            self._handle = None
        shutil.rmtree(self.directory, ignore_errors=True)

    def environment(self, base: Mapping[str, str] | None = None) -> dict[str, str]:
        """A copy of `base`, or of this process's environment, that sees only these cards."""
        environment = dict(os.environ if base is None else base)
        outer = environment.get(VARIABLE)
        links = self.directory / "lib"

        def prepend(name: str, paths: list[Path], separators: str) -> None:
            inherited = re.findall(f"[^{separators}]+", environment.get(name, ""))
            kept = [path for path in inherited if not (outer and Path(path).is_relative_to(outer))]
            environment[name] = ":".join([*map(str, paths), *kept])

        prepend("LD_LIBRARY_PATH", [links], ":")
        prepend("LD_PRELOAD", [links / name for name in _PRELOADED], ": ")
        environment[VARIABLE] = str(self.directory)
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        return environment

    def used(self, card: int) -> int:
        """The bytes held on a card, which is named by its NVML index."""
        return int(self._library.books_used(self._books, self._index(card)))

    def peak(self, card: int) -> int:
        """The most that has ever been held on a card."""
        return int(self._library.books_peak(self._books, self._index(card)))

    def processes(self, card: int) -> dict[int, int]:
        """Bytes by PID, as this process's namespace numbers them, whatever NVML shows."""
        entries = (_Usage * _MAX_HOLDERS)()
        count = self._library.books_processes(self._books, self._index(card), entries)
        held: dict[int, int] = {}
        for entry in entries[:count]:
            held[entry.pid] = held.get(entry.pid, 0) + entry.bytes
        return held

    def initialized_pids(self) -> list[int]:
        """Every process that has called cuInit, living or dead, by the PID that it had itself."""
        return [int(pid) for pid in (self.directory / "started").read_text().split()]

    def contexts_created(self) -> int:
        """How many contexts have ever been created, on all cards."""
        return int(self._library.books_contexts_created(self._books))

    def add_stranger(self, card: int, size: int, *, pid: int) -> None:
        """Hold memory for a process outside the simulation, which NVML lists under `pid`."""
        added = self._library.books_add_stranger(self._books, self._index(card), size, pid)
        _check(added, f"Card {card} has no room for {format_size(size)}")

    def remove_strangers(self) -> None:
        self._library.books_remove_strangers(self._books)

    @property
    def _books(self) -> int | None:
        _check(bool(self._handle), "The simulator is closed")
        return self._handle

    def _index(self, card: int) -> int:
        _check(0 <= card < len(self.capacities), f"There is no simulated card {card}")
        return card

    def _add_card(self, capacity: int, cuda_rank: int) -> str:
        identity = uuid.uuid4()
        # Ray takes the word after the maker as the accelerator type.
        size = f"{capacity // _GiB}G" if capacity % _GiB == 0 else f"{capacity}B"
        name = f"Simulated SIM{size}".encode()
        self._library.books_add_card(self._books, capacity, identity.bytes, name, cuda_rank)
        return f"GPU-{identity}"

    def _link_libraries(self, libraries: Path, driver_version: int) -> None:
        """Links give the loader the names it expects, on a path without spaces or colons."""
        links = self.directory / "lib"
        links.mkdir()
        for library in [*libraries.glob("*.so.*"), libraries / f"{driver_version}/libcuda.so.1"]:
            (links / library.name).symlink_to(library)
            (links / library.stem).symlink_to(library)


def _check(condition: bool, message: str) -> None:
    if not condition:
        raise RayquotaError(f"{message}.")


def _parse_cards(text: str) -> list[int]:
    capacities: list[int] = []
    for group in text.split(","):
        match = re.fullmatch(r"\s*(?:(\d{1,9})\s*[x×*]\s*)?(\d.*)", group, re.IGNORECASE)
        if not match:
            raise RayquotaError(
                f"Can't read the cards {text!r}. Write them as in 2x48GiB or 24GiB,2x80GiB."
            )
        count, capacity = int(match[1] or 1), parse_size(match[2])
        _check(
            1 <= count <= _MAX_CARDS - len(capacities),
            f"Can't simulate {text!r}: a machine has from 1 to {_MAX_CARDS} cards",
        )
        _check(
            capacity <= _MAX_CAPACITY,
            f"Can't simulate {text!r}: a card holds at most {format_size(_MAX_CAPACITY)}",
        )
        capacities += [capacity] * count
    return capacities


class _Usage(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint64), ("pid", ctypes.c_uint32), ("host_pid", ctypes.c_uint32))


def _load_books_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(_LIBRARIES / "libbooks.so"), use_errno=True)
    books, text, size, number = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint64, ctypes.c_int
    for name, result, *arguments in (
        ("create", books, text),
        ("close", None, books),
        ("set", ctypes.c_bool, books, text, size),
        ("add_card", ctypes.c_bool, books, size, text, text, number),
        ("add_stranger", ctypes.c_bool, books, number, size, ctypes.c_uint32),
        ("remove_strangers", None, books),
        ("used", size, books, number),
        ("peak", size, books, number),
        ("processes", number, books, number, ctypes.POINTER(_Usage)),
        ("contexts_created", size, books),
    ):
        function = getattr(library, f"books_{name}")
        function.restype, function.argtypes = result, arguments
    return library
