"""Running a user's command as if rayquota weren't there: same environment and exit status."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

import click

_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


def inherited_environment() -> dict[str, str]:
    """This process's environment, less the locale that Python sets for itself where it has none."""
    environ = dict(os.environ)
    with suppress(PermissionError), open("/proc/self/environ", "rb") as file:
        first = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
        environ.pop("LC_CTYPE", None)
        if "LC_CTYPE" in first:
            environ["LC_CTYPE"] = first["LC_CTYPE"]
    return environ


def say(text: str) -> None:
    """Print on standard error. If that is broken, the command must still get its due."""
    with suppress(OSError):
        click.echo(text, err=True)


def replace_with(command: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    """Become `command`."""
    for number in _IGNORED_BY_PYTHON:
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], list(command), environ)
    except (OSError, ValueError) as error:
        exit_unable(command, error)


def exit_unable(command: Sequence[str], error: OSError | ValueError) -> NoReturn:
    """End as a shell does when it can't start a command."""
    reason = error.strerror if command[0] and isinstance(error, OSError) else "the name is empty"
    say(f"rayquota: cannot run {command[0]!r}: {reason}")
    exit_like(126 if command[0] and not isinstance(error, FileNotFoundError) else 127)


def exit_like(status: int) -> NoReturn:
    """End as a command with this status did: negative means killed by that signal."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no other disposition
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    # Python's own exit would change the status if standard error is broken.
    os._exit(status if status >= 0 else 128 - status)


def describe(status: int) -> str:
    """How a command ended, to follow its name in a sentence."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was ended by signal {-status} ({signal.strsignal(-status)})"
