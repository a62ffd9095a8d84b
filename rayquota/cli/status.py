"""`rayquota status`: every card, quota and member."""

from __future__ import annotations

import contextlib
import json
import sys
import time
from collections.abc import Callable

import click

from rayquota import table
from rayquota.cluster.status import status as read_status
from rayquota.report import Status

_WATCH_SECONDS = 1


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes.")
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@click.option("--address", help="Show every node of this Ray cluster: HOST:PORT or auto.")
def status(as_json: bool, watch: bool, address: str | None) -> None:
    """Show cards, quotas and their members.

    Without --address it reads this node's ledger, and needs no Ray.
    """
    show: Callable[[Status], None] = _print_json if as_json else table.print_status
    with contextlib.ExitStack() as stack:
        if address is not None:
            from rayquota.cluster.nodes import connect

            stack.enter_context(connect(address))
        if not watch:
            show(read_status())
            return
        if sys.stdout.isatty() and not as_json:
            show = _full_screen(stack)
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                show(read_status())
                time.sleep(_WATCH_SECONDS)


def _print_json(status: Status) -> None:
    print(json.dumps(status), flush=True)


def _full_screen(stack: contextlib.ExitStack) -> Callable[[Status], None]:
    from rich.live import Live
    from rich.text import Text

    live = stack.enter_context(Live(screen=True, auto_refresh=False))

    def show(status: Status) -> None:
        width, height = live.console.size
        lines = table.render(status, width).split("\n")
        if len(lines) > height:
            lines[height - 1 :] = [f"… and {len(lines) - height + 1} more lines"]
        live.update(Text.from_ansi("\n".join(lines), no_wrap=True), refresh=True)

    return show
