"""Builds the Typer application from the commands' modules."""

from importlib import import_module
from typing import Annotated

import typer

#: Each is a function in the module of its name.
_COMMANDS = (
    *("inspect", "stats", "size", "check", "lint"),
    *("capture", "plan", "quantize", "formats", "selftest"),
)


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
        app.command()(getattr(import_module(f"fpqcli.commands.{name}"), name))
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
