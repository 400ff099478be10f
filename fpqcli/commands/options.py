"""The options that commands share, declared once."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(*names: str, metavar: str | None = None, help: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, show_default=False, **more)


Location = Annotated[
    str | None,
    typer.Argument(
        metavar="PATH",
        show_default=False,
        help="A checkpoint file, shard index, folder or hf://org/model. Default: the "
        "configuration's, else the one in this folder.",
    ),
]
Formats = Annotated[
    list[str] | None,
    option(
        "--format",
        metavar="FORMAT",
        help="Repeated or comma-separated; see `fpq formats`. Default: mxfp8,nvfp4.",
    ),
]
Include = Annotated[
    list[str] | None,
    option("--tensor", metavar="GLOB", help="Only tensors that match. Repeatable."),
]
Exclude = Annotated[
    list[str] | None,
    option("--exclude", metavar="GLOB", help="Leave out tensors that match. Repeatable."),
]
Rules = Annotated[
    list[str] | None,
    option(
        "--rule",
        metavar="GLOB=FORMAT",
        help="A format, or skip, for tensors that match. The first wins.",
    ),
]
Orientation = Annotated[
    str | None,
    option("--orientation", metavar="WAY", help="rowwise (default), columnwise or both."),
]
Reference = Annotated[
    str | None,
    option(
        "--reference", metavar="ORIGINAL", help="The checkpoint that this one is compared with."
    ),
]
DumpFolder = Annotated[
    Path | None,
    option("--dump", metavar="DIR", help="Layer inputs and gradients, from `fpq capture`."),
]
WeightOnly = Annotated[
    bool, option("--weight-only", help="Leave the dump's inputs in high precision.")
]
Requantize = Annotated[
    bool,
    option("--requantize", help="With no original, simulate other formats on the decoded values."),
]
StoredScaleLayout = Annotated[
    str | None,
    option(
        "--stored-scale-layout",
        metavar="LAYOUT",
        help="compact, padded or swizzled, where the file does not say.",
    ),
]
Amax = Annotated[
    float | None,
    option(
        "--amax", metavar="VALUE", help="Fix the tensor scale, to see what a stale range clips."
    ),
]
Metrics = Annotated[
    list[str] | None,
    option("--metrics", metavar="KEYS", help="The columns to show, comma-separated, or all."),
]
Sort = Annotated[
    str | None, option("--sort", metavar="KEY", help="Order rows by this, worst first.")
]
Seed = Annotated[int, option("--seed", metavar="N", help="For stochastic rounding. Default: 0.")]
Device = Annotated[
    str, option("--device", metavar="DEVICE", help="auto (default), cpu, cuda or cuda:N.")
]
BackendName = Annotated[
    str | None,
    option("--backend", metavar="NAME", help="cpu, triton or reference. Default: the fastest."),
]
Threads = Annotated[
    int | None,
    option("--threads", metavar="N", min=1, max=4096, help="Default: every core allowed."),
]
ConfigFile = Annotated[
    Path | None,
    option("--config", metavar="FILE", help="Default: the nearest fpq.toml or pyproject.toml."),
]
Everything = Annotated[bool, option("--all", help="List everything, not one screenful.")]
Json = Annotated[bool, option("--json", help="Print one JSON document.")]
Output = Annotated[
    list[Path] | None,
    option("--output", metavar="FILE", help="Also write a .json or .csv file. Repeatable."),
]
VerdictOutput = Annotated[
    list[Path] | None,
    option(
        "--output",
        metavar="FILE",
        help="Also write .json, .csv, .html, .md or JUnit .xml. Repeatable.",
    ),
]
Debug = Annotated[bool, option("--debug", help="Show a traceback for an error.")]
