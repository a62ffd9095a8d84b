"""The `rayquota` command. Each subcommand is a module here, imported only when it is used."""

from __future__ import annotations

import importlib
import io
import sys
from typing import Any

import click

from rayquota.errors import RayquotaError, SizeError
from rayquota.sizes import parse_size

_COMMANDS = ("run", "status", "explain", "plan", "doctor", "simulate")

WRAPS_A_COMMAND = {"allow_interspersed_args": False}
"""Context settings under which options after COMMAND are the command's own, even with no `--`."""


class Size(click.ParamType):  # type: ignore[type-arg]
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return parse_size(value)
        except SizeError as error:
            self.fail(str(error), param, ctx)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__name__}.{cmd_name}"), cmd_name
        )
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RayquotaError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rayquota")
def main() -> None:
    """GPU memory quotas in bytes, for Ray actors or any command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A name may hold what the locale can't spell.
