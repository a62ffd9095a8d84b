"""Memory errors on their way out of a member: noted in the ledger, and given their verdict."""

from __future__ import annotations

import os
import re
import traceback

import click

from rayquota import quota, report
from rayquota.explain import from_quota, messages
from rayquota.explain.messages import Message

_LONGEST_ERROR = 8  # lines
_SOURCE_CODE = re.compile(r" {4}[^\s|]")  # which may mention errors that were never raised


def with_verdict(text: str) -> str:
    """A traceback, followed by the verdict if it is of a memory error in this process's quota."""
    if (message := _note(text)) and (record := report.usage()):
        verdict = from_quota.explain(record, message, os.getpid())
        return f"{text.rstrip()}\n\nrayquota: {click.unstyle(verdict.render())}\n"
    return text


def note_uncaught(error: BaseException) -> None:
    """Keep the error that is ending this process for `rayquota explain`, if it is about memory."""
    _note("".join(traceback.format_exception(error)))


def _note(text: str) -> Message | None:
    lines = [line for line in text.splitlines() if not _SOURCE_CODE.match(line)]
    if not quota.current() or any(line.startswith("ray.exceptions.") for line in lines):
        return None  # An error that Ray passed on belongs to another worker's quota.
    message = messages.most_telling(messages.parse("\n".join(lines)))
    if message:
        for start in reversed(range(len(lines))):
            excerpt = "\n".join(lines[start : start + _LONGEST_ERROR])
            if message in messages.parse(excerpt):
                quota.note(excerpt)
                break
    return message
