"""The ledger's folder: finding it, checking that it is ours, and keeping it tidy.

Paths here are plain strings, as importing pathlib would slow every `rayquota run`.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rayquota import shim
from rayquota.errors import LedgerError

MAX_QUOTAS = 4096
HISTORY = 128
"""How many ended quotas are kept for `rayquota explain`."""

_GRACE_SECONDS = 5  # a quota also looks ended for a moment while its only member calls exec
_DRAFT_SECONDS = 60
_QUOTA, _DRAFT = ".quota", ".draft"
CURE = "set RAYQUOTA_DIR to a folder of your own on a local file system"


def location() -> str:
    """The folder's path, whether or not it exists."""
    chosen = os.environ.get("RAYQUOTA_DIR") or f"/dev/shm/rayquota-{os.geteuid()}"
    return os.path.abspath(os.path.expanduser(chosen))


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Turn the file system's errors into a `LedgerError` that names the folder and the cure."""
    try:
        yield
    except OSError as error:
        raise LedgerError(
            f"cannot use the ledger folder {location()}: {error.strerror}; {CURE}"
        ) from None


def folder() -> str:
    """The folder's path, created if need be. Whoever controls it controls every limit in it."""
    path = location()
    with explaining_failure():
        if not os.path.lexists(path):
            os.makedirs(path, mode=0o700, exist_ok=True)
        status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        raise LedgerError(f"the ledger folder {path} is a symbolic link; {CURE}")
    if not stat.S_ISDIR(status.st_mode):
        raise LedgerError(f"the ledger folder {path} is not a folder; {CURE}")
    if status.st_uid != os.geteuid():
        raise LedgerError(f"the ledger folder {path} belongs to user {status.st_uid}; {CURE}")
    return path


def side_file(kind: str, *key: str) -> str:
    """The path of the folder's file for `key`, which may be any text."""
    import hashlib

    digest = hashlib.blake2b(repr(key).encode(), digest_size=16).hexdigest()
    return os.path.join(folder(), f"{digest}.{kind}")


def draft_file() -> str:
    """A fresh path at which to prepare a file before moving it into place."""
    return os.path.join(folder(), os.urandom(16).hex() + _DRAFT)


def quota_file(key: str) -> str:
    """The path of the quota with this key."""
    return side_file(_QUOTA[1:], key)


def quota_files() -> list[str]:
    """The path of every quota, live or ended. Reading creates no folder."""
    return _listing(_QUOTA) if os.path.lexists(location()) else []


def _listing(suffix: str) -> list[str]:
    path = folder()
    with explaining_failure():
        return [f"{path}/{name}" for name in os.listdir(path) if name.endswith(suffix)]


def make_room() -> None:
    """Remove all but the latest ended quotas, and refuse if there are too many live ones."""
    library, now, live = shim.library(), time.time(), 0
    ended: list[tuple[int, bytes]] = []
    for path in map(os.fsencode, quota_files()):
        if when := library.rayquota_ended(path):
            ended.append((when, path))
        else:
            live += 1
    for when, path in sorted(ended, reverse=True)[HISTORY:]:
        if abs(now - when / 1e9) > _GRACE_SECONDS:
            library.rayquota_remove(path)
    for draft in _listing(_DRAFT):
        with suppress(OSError):
            if now - os.stat(draft).st_mtime > _DRAFT_SECONDS:
                os.unlink(draft)
    if live >= MAX_QUOTAS:
        raise LedgerError(
            f"{location()} already has {MAX_QUOTAS} live quotas, the most it can hold"
        )
