"""Running a command as a child, for when rayquota has work to do after it."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from rayquota import process

_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_JOB_CONTROL = {signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT}
_FORWARDED = signal.valid_signals() - _JOB_CONTROL - {signal.SIGKILL, signal.SIGCHLD}
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_SECONDS = 5
_SENDER_SECONDS = 0.05  # for a sender that goes through a group process by process, as systemd does


class _Witness:
    """An idle process in our process group. A signal that it has too was sent to the whole group.

    Nothing else tells such a signal from one for us alone, and many programs take a second
    interrupt as an order to skip their clean-up.
    """

    def __init__(self) -> None:
        theirs, self._ours = os.pipe()  # so that it ends with us. It inherits our blocked signals.
        actions = [(os.POSIX_SPAWN_DUP2, theirs, 0)]
        self._pid = 0
        with suppress(OSError):
            self._pid = os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions)
        os.close(theirs)

    def dismiss(self) -> set[int]:
        """End it, and return the signals that it was sent."""
        pending = 0
        with suppress(OSError), open(f"/proc/{self._pid}/status") as file:
            pending = sum(int(line.split()[1], 16) for line in file if line.startswith("ShdPnd:"))
        os.close(self._ours)
        with suppress(ChildProcessError):
            if self._pid and not os.waitpid(self._pid, os.WNOHANG)[0]:
                os.kill(self._pid, signal.SIGKILL)  # It may be stopped.
                os.waitpid(self._pid, 0)
        return {number for number in _FORWARDED if pending >> (number - 1) & 1}


class Supervisor:
    """Runs commands as children, passing signals on, and adopts whatever they leave behind.

    Create it before any thread starts, since it takes signals by blocking them.
    """

    def __init__(self) -> None:
        self.interrupted = False
        """Whether we have been asked to end."""
        self.timed_out = False
        self._child: int | None = None
        self._witness: _Witness | None = None
        self._status = 0
        self._passed = {n for n in _FORWARDED if signal.getsignal(n) != signal.SIG_IGN}
        self._signals = self._passed | {signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        # A shell that became us may have left children, such as a sidecar or the log's `tee`.
        self._inherited = _descendants()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def run(
        self, command: Sequence[str], environ: Mapping[str, str], timeout: float | None = None
    ) -> int:
        """Run `command` to its end, or end its whole tree after `timeout`. Returns its status."""
        try:
            child = subprocess.Popen(
                command, env=environ, close_fds=False, preexec_fn=self._prepare_child
            )
        except OSError as error:
            process.exit_unable(command, error)
        self._child = child.pid
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        self._witness = _Witness()
        while self._child and time.monotonic() < deadline:
            self.pause(min(max(deadline - time.monotonic(), 0), 3600))
        self._witness.dismiss()
        self._witness = None
        while self._child:
            self.timed_out = True
            self.end_descendants()
        child.returncode = self._status
        return self._status

    def _prepare_child(self) -> None:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that we can't pass on
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def pause(self, seconds: float) -> None:
        """Wait for a signal or a child's end, for up to `seconds`."""
        event = signal.sigtimedwait(self._signals, seconds)
        if event and event.si_signo in self._passed:
            self._pass_on(event.si_signo)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self._inherited.discard(ended[0])
                if ended[0] == self._child:
                    self._child, self._status = None, os.waitstatus_to_exitcode(ended[1])

    def _pass_on(self, first: int) -> None:
        """Send the command this signal, and any that came with it, unless it had them too."""
        time.sleep(_SENDER_SECONDS)
        numbers = [first]
        while event := signal.sigtimedwait(self._passed, 0):
            numbers.append(event.si_signo)
        self.interrupted |= not _ENDING.isdisjoint(numbers)
        if not (self._child and self._witness):
            return
        witness, self._witness = self._witness, _Witness()
        to_the_group, group = witness.dismiss(), os.getpgid(self._child)
        for number in dict.fromkeys(numbers):
            if number not in to_the_group:
                os.kill(self._child, number)
            elif group != os.getpgrp():  # It has made a group of its own, as `timeout` does.
                os.killpg(group, number)

    def end_descendants(self) -> None:
        """End every process that our commands started: politely at first."""
        deadline = time.monotonic() + _GRACE_SECONDS
        asked: set[int] = set()
        while left := _descendants(sparing=self._inherited):
            overdue = time.monotonic() > deadline
            for pid in left if overdue else left - asked:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL if overdue else signal.SIGTERM)
            asked |= left
            self.pause(0.05)
            if time.monotonic() > deadline + _GRACE_SECONDS:
                return  # stuck in the kernel, or another user's


def _descendants(sparing: Collection[int] = ()) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            if int(pid) not in sparing:
                children.setdefault(parent, []).append(int(pid))
    found = list(children.get(os.getpid(), []))
    for descendant in found:
        found += children.pop(descendant, [])
    return set(found)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
