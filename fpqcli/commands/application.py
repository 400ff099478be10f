"""Builds the Typer application from the commands' modules."""

import re
from importlib import import_module
from itertools import chain, pairwise
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from fpqcli.commands.help import QUESTIONS, WATCHING, examples_of
from fpqcli.runtime.paths import expanded

_COMMANDS = tuple(chain(*QUESTIONS.values()))
#: `--output` or `-o`, which may have its file joined to it.
_OUTPUT = re.compile(r"--output(?:=(.*))?|-q*o(.+)?", re.DOTALL)


class _Command(TyperCommand):
    """Voids an earlier JUnit file before the flags are parsed, since a wrong one ends the run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from fpqcli.render.files.writers import void_verdicts

        if not ctx.resilient_parsing and {"-h", "--help"}.isdisjoint(args):
            flags = ((_OUTPUT.fullmatch(word), after) for word, after in pairwise([*args, ""]))
            outputs = (expanded(flag[1] or flag[2] or after) for flag, after in flags if flag)
            void_verdicts(outputs, str(self.name))
        return super().parse_args(ctx, args)


class _Questions(TyperGroup):
    """Lists the commands under the questions that they answer."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, _COMMANDS))
        for question, names in QUESTIONS.items():
            formatter.write(f"\n{question}\n")
            with formatter.indentation():
                summaries = [self.commands[name].get_short_help_str(200) for name in names]
                if names:
                    formatter.write_dl(
                        list(zip((n.ljust(width) for n in names), summaries, strict=True))
                    )
                else:
                    formatter.write_text(WATCHING)


def make_app(first_word: str = "") -> typer.Typer:
    """Builds the application. If `first_word` names a command, only that one is imported."""
    app = typer.Typer(
        name="fpq",
        no_args_is_help=True,
        cls=_Questions,
        epilog="`fpq COMMAND --help` gives a command's options, with examples.",
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_fpq)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        function = getattr(import_module(f"fpqcli.commands.{name}"), name)
        app.command(cls=_Command, epilog=examples_of(name))(function)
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
