"""The `fpq` command."""

from typing import Annotated

import typer

from fpqcli.commands.capture import capture
from fpqcli.commands.check import check
from fpqcli.commands.formats import formats
from fpqcli.commands.inspect import inspect
from fpqcli.commands.lint import lint
from fpqcli.commands.options import option
from fpqcli.commands.plan import plan
from fpqcli.commands.quantize import quantize
from fpqcli.commands.selftest import selftest
from fpqcli.commands.size import size
from fpqcli.commands.stats import stats

app = typer.Typer(
    name="fpq",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (inspect, stats, size, check, lint, capture, plan, quantize, formats, selftest):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"fpq {version('fpqcli')}")
        raise typer.Exit


@app.callback()
def _fpq(
    version: Annotated[
        bool, option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """What MXFP8 and NVFP4 do to your tensors: scales, errors, blocks and sizes.

    Exit status: 0 fine, 1 a gate failed, 2 could not run.
    """
