"""The CUDA driver through ctypes: one way to take memory for each allocation family."""

from __future__ import annotations

import ctypes
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import Any

OUT_OF_MEMORY = 2
_PINNED = _ON_DEVICE = _ATTACH_GLOBAL = _UNSIGNED_INT8 = 1
_RELAXED_CAPTURE = 2
_ROW = 16384

Release = Callable[[], object]


class CudaError(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(call, code)
        self.call, self.code = call, code

    def __str__(self) -> str:
        return f"{self.call} returned CUDA error {self.code}"


def struct(*fields: int) -> ctypes.Array[c_int]:
    """A zeroed struct, large enough for any that we pass, that starts with these 32-bit fields."""
    return (c_int * 32)(*fields)


class Driver:
    """Calls the driver by exported name, as in `driver.cuMemFree_v2(address)`.

    Integers are passed as 64 bits, and a failure raises `CudaError`. Each family's method takes
    about `size` bytes on the current context's card, and returns what gives them back.
    """

    FAMILIES = ("plain", "pitched", "managed", "array", "mipmapped", "vmm", "pool", "graph")

    def __init__(self) -> None:
        self.library = ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(self.library, name)

        def call(*arguments: Any) -> None:
            if code := function(*(c_uint64(a) if isinstance(a, int) else a for a in arguments)):
                raise CudaError(name, code)

        return call

    def get(self, name: str, *arguments: Any) -> int:
        """Make a call whose first parameter receives its answer."""
        answer = c_uint64()
        getattr(self, name)(byref(answer), *arguments)
        return answer.value

    def uuids(self) -> list[str]:
        """The visible cards, in CUDA's order."""
        self.cuInit(0)
        raw, found = ctypes.create_string_buffer(16), []
        for ordinal in range(self.get("cuDeviceGetCount")):
            self.cuDeviceGetUuid_v2(raw, ordinal)
            found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
        return found

    def use(self, ordinal: int = 0) -> None:
        """Make a card's primary context current."""
        self.cuInit(0)
        self.cuCtxSetCurrent(self.get("cuDevicePrimaryCtxRetain", ordinal))

    def memory(self) -> tuple[int, int]:
        """The current card's free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self.cuMemGetInfo_v2(byref(free), byref(total))
        return free.value, total.value

    def plain(self, size: int) -> Release:
        return self._later("cuMemFree_v2", self.get("cuMemAlloc_v2", size))

    def pitched(self, size: int) -> Release:
        address = self.get("cuMemAllocPitch_v2", byref(c_size_t()), _ROW - 4, size // _ROW, 4)
        return self._later("cuMemFree_v2", address)

    def managed(self, size: int) -> Release:
        return self._later("cuMemFree_v2", self.get("cuMemAllocManaged", size, _ATTACH_GLOBAL))

    def array(self, size: int) -> Release:
        return self._later("cuArrayDestroy", self.get("cuArray3DCreate_v2", _shape(size)))

    def mipmapped(self, size: int) -> Release:
        array = self.get("cuMipmappedArrayCreate", _shape(size), 1)
        return self._later("cuMipmappedArrayDestroy", array)

    def vmm(self, size: int) -> Release:
        properties = struct(_PINNED, 0, _ON_DEVICE, self.get("cuCtxGetDevice"))
        return self._later("cuMemRelease", self.get("cuMemCreate", size, properties, 0))

    def pool(self, size: int) -> Release:
        address = self.get("cuMemAllocAsync", size, None)

        def release() -> None:
            self.cuMemFreeAsync(address, None)
            self.cuStreamSynchronize(None)

        return release

    def graph(self, size: int) -> Release:
        with ExitStack() as undo:
            undo.callback(self.cuDeviceGraphMemTrim, self.get("cuCtxGetDevice"))
            stream = self.get("cuStreamCreate", 1)
            undo.callback(self.cuStreamDestroy_v2, stream)
            self.cuStreamBeginCapture_v2(stream, _RELAXED_CAPTURE)
            address = self.get("cuMemAllocAsync", size, stream)
            graph = c_uint64()
            self.cuStreamEndCapture(stream, byref(graph))
            undo.callback(self.cuGraphDestroy, graph)
            executable = self.get("cuGraphInstantiateWithFlags", graph, 0)
            undo.callback(self.cuGraphExecDestroy, executable)
            self.cuGraphLaunch(executable, stream)
            self.cuStreamSynchronize(stream)
            undo.callback(self.cuMemFree_v2, address)
            return undo.pop_all().close

    def _later(self, name: str, handle: int) -> Release:
        return lambda: getattr(self, name)(handle)


def _shape(size: int) -> ctypes.Array[c_int]:
    """A two-dimensional array of four one-byte channels. Its dimensions are 64-bit fields."""
    width = _ROW if size < 4 * _ROW * _ROW else 2 * _ROW  # a mipmap's sides can't pass 32,768
    return struct(width, 0, size // (4 * width), 0, 0, 0, _UNSIGNED_INT8, 4)
