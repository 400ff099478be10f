"""Builds the Typer application from the commands' modules."""

import os
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

#: Each is a function in the module of its name.
_COMMANDS = (
    *("inspect", "stats", "size", "check", "lint", "diff"),
    *("eval", "capture", "plan", "quantize", "formats", "selftest"),
)


class _Command(TyperCommand):
    """Voids an earlier JUnit file before the flags are parsed, since a wrong one ends the run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from fpqcli.render.files.writers import void_verdicts

        words = [part for arg in args for part in (arg.split("=", 1) if arg[:2] == "--" else [arg])]
        if not ctx.resilient_parsing and {"-h", "--help"}.isdisjoint(words):
            outputs = (file for flag, file in pairwise(words) if flag in ("--output", "-o"))
            void_verdicts((Path(os.path.expanduser(file)) for file in outputs), str(self.name))  # noqa: PTH111
        return super().parse_args(ctx, args)


def make_app(first_word: str = "") -> typer.Typer:
    """Builds the application. If `first_word` names a command, only that one is imported."""
    app = typer.Typer(
        name="fpq",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_fpq)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        app.command(cls=_Command)(getattr(import_module(f"fpqcli.commands.{name}"), name))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fpq {version('fpqcli')}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Print the version.", callback=_print_version, is_eager=True
)


def _fpq(version: Annotated[bool, _VERSION] = False) -> None:
    """What MXFP8 and NVFP4 do to your tensors: scales, errors, blocks and sizes.

    Exit status: 0 fine, 1 a gate or lint failed, 2 could not run.
    """
