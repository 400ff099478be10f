"""`fpq capture`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from fpqcli.checkpoints.dumps import open_dump, why_not_a_dump
from fpqcli.commands import options as o
from fpqcli.commands.running import guarded, standard_output
from fpqcli.errors import FileError
from fpqcli.render.terminal.progress import ProgressBar
from fpqcli.render.text import byte_size, counted
from fpqcli.runtime.devices import Compute, require_gpu
from fpqcli.runtime.drafts import Destination
from fpqcli.runtime.text_files import read_text

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        show_default=False,
        help="A causal language model: its folder, or its name on the hub.",
    ),
]
Texts = Annotated[
    list[Path],
    o.option("--text", metavar="FILE", help="Text like what the model will see. Repeatable."),
]
Folder = Annotated[Path, o.option("--output", metavar="DIR", help="The folder to write.")]
Force = Annotated[bool, o.option("--force", help="Replace an earlier result in that folder.")]
Steps = Annotated[
    int, o.option("--steps", metavar="N", min=1, help="The most sequences to run. Default: 16.")
]
Length = Annotated[
    int, o.option("--length", metavar="N", min=2, help="Tokens in a sequence. Default: 512.")
]
MaxTokens = Annotated[
    int,
    o.option("--max-tokens", metavar="N", min=1, help="Tokens kept of each one. Default: 64."),
]


@guarded
def capture(
    model: Model,
    texts: Texts,
    output: Folder,
    steps: Steps = 16,
    length: Length = 512,
    max_tokens: MaxTokens = 64,
    include: o.Include = None,
    exclude: o.Exclude = None,
    force: Force = False,
    device: o.Device = "auto",
    debug: o.Debug = False,
) -> None:
    """Record a language model's layer inputs and gradients."""
    where = Compute(device.lower())
    if where.required_gpu:
        require_gpu(where.required_gpu)
    text = "\n\n".join(map(_read_text, texts))
    destination = Destination(output, force, why_not_a_dump)
    destination.check(texts)

    from fpqcli.models.language_model import Calibration, capture_model

    wanted = Calibration(text, steps, length, max_tokens, include or (), exclude or ())
    with destination.staged() as draft, ProgressBar(sys.stderr, "ran", "sequences") as progress:
        count, tokens = capture_model(model, draft, wanted, where.device, progress)
    dump = open_dump(output)
    size = byte_size(sum(file.size for file in dump.files))
    checkpoint = model if model.startswith("hf://") or Path(model).is_dir() else f"hf://{model}"
    with standard_output() as screen:
        screen.title(str(output), f"{counted(len(dump.layers), 'layer')}, {size}")
        ran = f"Ran {counted(count, 'sequence')} of {tokens:,} tokens"
        short = f" The text is too short for {steps:,}." * (count < steps)
        screen.paragraph(f"{ran}, and kept {min(tokens, max_tokens):,} tokens of each.{short}")
        command = ["fpq", "plan", checkpoint, "--dump", str(output), "--bits", "5.5"]
        screen.line(f"Next: {shlex.join(command)} --output plan.toml", "dim")


def _read_text(path: Path) -> str:
    text = read_text(path.expanduser(), "the text")
    if not text.strip():
        raise FileError(path, "it holds no text.")
    return text.replace("\r\n", "\n")
