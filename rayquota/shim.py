"""The shim library: where it is, how to preload it, and its control interface."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Mapping

from rayquota.errors import LedgerError

_FILE_NAME = "librayquota.so"
PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib", _FILE_NAME)

_TEXT, _HANDLE, _U64 = ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint64
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "error": (_TEXT, []),
    "create": (ctypes.c_bool, [_TEXT, _TEXT, _TEXT, _U64]),
    "ended": (_U64, [_TEXT]),
    "remove": (None, [_TEXT]),
    "read": (_HANDLE, [_TEXT]),
    "free": (None, [_HANDLE]),
    "hold": (_HANDLE, [_TEXT]),
    "release": (None, [_HANDLE]),
    "add_card": (ctypes.c_int, [_HANDLE, _TEXT, _U64, _U64]),
    "promise": (ctypes.c_int, [_HANDLE, ctypes.c_int]),
    "shrink": (None, [_HANDLE]),
    "bind": (ctypes.c_bool, [_TEXT, ctypes.c_int32]),
    "current": (_TEXT, []),
    "note": (None, [_TEXT]),
    "refresh": (None, []),
    "cuda_started": (ctypes.c_bool, []),
    "see_physical": (None, [ctypes.c_bool]),
}


def is_preloaded() -> bool:
    """Whether the shim stands between this process and the driver."""
    return hasattr(ctypes.CDLL(None), "rayquota_bind")


def preload(environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with the shim first in `LD_PRELOAD`, and the caller's libraries after it.

    Raises:
        LedgerError: the loader couldn't preload the shim. It would only warn, and run unlimited.
    """
    _require_file()
    if " " in PATH or ":" in PATH:
        raise LedgerError(
            f"LD_PRELOAD cannot name {PATH!r}; install rayquota under a path with no space or colon"
        )
    others = environ.get("LD_PRELOAD", "").replace(":", " ").split()
    others = [library for library in others if os.path.basename(library) != _FILE_NAME]
    return {**environ, "LD_PRELOAD": ":".join([PATH, *others])}


@functools.cache
def library() -> ctypes.CDLL:
    """The shim's control interface: the preloaded copy if there is one, as it holds the state."""
    if is_preloaded():
        loaded = ctypes.CDLL(None)
    else:
        _require_file()
        try:
            loaded = ctypes.CDLL(PATH)
        except OSError as error:
            raise LedgerError(f"cannot load the shim: {error}; reinstall rayquota") from None
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"rayquota_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def last_error() -> str:
    """Why this thread's last call into the shim failed."""
    return bytes(library().rayquota_error()).decode(errors="replace")


def _require_file() -> None:
    if not os.access(PATH, os.R_OK):
        raise LedgerError(
            f"the shim {PATH} is missing; install rayquota with pip, which compiles it, and run "
            "from outside its source folder"
        )
