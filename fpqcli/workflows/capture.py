"""`fpq capture` runs a language model over text, and saves its layers' inputs and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fpqcli.checkpoints.dumps import Dump, open_dump, why_not_a_dump
from fpqcli.errors import FileError
from fpqcli.runtime.devices import Compute, require_gpu
from fpqcli.runtime.drafts import Destination
from fpqcli.runtime.progress import Stages, silently
from fpqcli.runtime.text_files import read_text
from fpqcli.workflows.request import Texts


@dataclass(frozen=True, kw_only=True)
class CaptureRequest:
    """The options of `fpq capture`. `folder` is its `--output`."""

    model: str
    texts: Sequence[Path]
    folder: Path
    steps: int = 16
    length: int = 512
    max_tokens: int = 64
    tensors: Texts = ()
    exclude: Texts = ()
    force: bool = False
    device: str = "auto"


class Captured(NamedTuple):
    """The dump that was written, how many sequences were run, and the tokens in each."""

    dump: Dump
    sequences: int
    tokens: int


def run_capture(request: CaptureRequest, stage: Stages = silently) -> Captured:
    """Checks the device, the text and the folder first, since importing torch takes seconds."""
    compute = Compute(request.device.lower())
    if compute.required_gpu:
        require_gpu(compute.required_gpu)
    text = "\n\n".join(map(_read_text, request.texts))
    destination = Destination(request.folder, request.force, why_not_a_dump)
    destination.check(request.texts)

    from fpqcli.models.language_model import Calibration, capture_model

    sizes = request.steps, request.length, request.max_tokens
    wanted = Calibration(text, *sizes, request.tensors, request.exclude)
    with destination.staged() as draft, stage("ran", "sequences") as progress:
        counts = capture_model(request.model, draft, wanted, compute.device, progress)
    return Captured(open_dump(request.folder), *counts)


def _read_text(path: Path) -> str:
    text = read_text(path, "the text")
    if not text.strip():
        raise FileError(path, "it holds no text.")
    if text.startswith("version https://git-lfs.github.com/spec/"):
        raise FileError(path, "it is a Git LFS pointer, not the text. Run `git lfs pull`.")
    return text.replace("\r\n", "\n")
