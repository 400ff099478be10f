"""`fpq capture` runs a language model over text, and saves its layers' inputs and gradients."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from fpqcli.checkpoints.dumps import Dump, open_dump, why_not_a_dump
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.models.text.corpus import Corpus, open_corpus
from fpqcli.runtime.devices import Compute, require_gpu
from fpqcli.runtime.drafts import Destination
from fpqcli.runtime.progress import Stages, silently
from fpqcli.workflows.request import Texts


@dataclass(frozen=True, kw_only=True)
class CaptureRequest:
    """The options of `fpq capture`. `folder` is its `--output`."""

    options = (
        "model texts column folder steps length max_tokens tensors exclude no_gradients force "
        "device"
    )

    model: str
    texts: Sequence[Path]
    folder: Path
    column: str | None = None
    steps: int = 16
    length: int = 512
    max_tokens: int = 64
    tensors: Texts = ()
    exclude: Texts = ()
    no_gradients: bool = False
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
    text = open_corpus(request.texts, request.column)
    destination = Destination(request.folder, request.force, why_not_a_dump)
    record = _capture_inputs if request.no_gradients else _capture_with_gradients
    with destination.claimed(text.paths), destination.staged() as draft:
        counts = record(request, text, draft, compute.device, stage)
    return Captured(open_dump(request.folder), *counts)


def _capture_with_gradients(
    request: CaptureRequest, text: Corpus, draft: Path, device: str, stage: Stages
) -> tuple[int, int]:
    """Loads the whole model, which the backward pass needs."""
    from fpqcli.models.language_model import Calibration, capture_model

    sizes = request.steps, request.length, request.max_tokens
    wanted = Calibration(text, *sizes, request.tensors, request.exclude)
    with stage("ran", "sequences") as progress:
        return capture_model(request.model, draft, wanted, device, progress)


def _capture_inputs(
    request: CaptureRequest, text: Corpus, draft: Path, device: str, stage: Stages
) -> tuple[int, int]:
    """Runs the model a block at a time, as `fpq eval` does."""
    checkpoint = open_checkpoint(request.model)

    from fpqcli.models.linear_layers import name_filter
    from fpqcli.models.streaming.capturing import capture_inputs
    from fpqcli.models.streaming.model import plain_model
    from fpqcli.models.streaming.tokens import tokens_of_text

    model = plain_model(checkpoint, device)
    tokens = tokens_of_text(text, model, request.steps, request.length)
    names = [layer.name for layer in model.linears if layer.block is not None]
    takes = name_filter(names, request.tensors, request.exclude)
    with stage("ran", "blocks") as progress:
        capture_inputs(model, tokens, draft, takes, request.max_tokens, progress)
    checkpoint.confirm_unchanged()
    return tokens.shape[0], tokens.shape[1]
