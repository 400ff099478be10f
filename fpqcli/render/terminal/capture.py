"""`fpq capture` on the terminal."""

import shlex
from pathlib import Path

from fpqcli.render.screen import Screen
from fpqcli.render.text import byte_size, counted
from fpqcli.workflows.capture import Captured, CaptureRequest


def show_captured(screen: Screen, request: CaptureRequest, captured: Captured) -> None:
    """Says what was recorded, and gives the command that plans with it."""
    (dump, count, tokens), model, folder = captured, request.model, str(request.folder)
    size = byte_size(sum(file.size for file in dump.files))
    screen.title(folder, f"{counted(len(dump.layers), 'layer')}, {size}")
    ran = f"Ran {counted(count, 'sequence')} of {tokens:,} tokens"
    short = f" The text is too short for {request.steps:,}." * (count < request.steps)
    screen.paragraph(f"{ran}, and kept {min(tokens, request.max_tokens):,} tokens of each.{short}")
    checkpoint = model if model.startswith("hf://") or Path(model).is_dir() else f"hf://{model}"
    command = ["fpq", "plan", checkpoint, "--dump", folder, "--bits", "5.5"]
    screen.line(f"Next: {shlex.join(command)} --output plan.toml", "dim")
