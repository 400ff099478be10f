"""Records a dump of inputs, with no gradients, from a model that need not fit in memory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fpqcli.checkpoints.dumps import rank_folder
from fpqcli.models.local_tensors import Weight
from fpqcli.models.steps import DumpStep, Sampling
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.taps import Seen
from fpqcli.runtime.progress import Progress

#: Each sequence holds a file open until the last block has run.
_SEQUENCES_AT_ONCE = 64


def capture_inputs(
    model: StreamedModel,
    tokens: Tensor,
    dump: Path,
    takes: Callable[[str], bool],
    max_tokens: int,
    progress: Progress,
) -> None:
    """Writes a step for each sequence, with the blocks' layers that `takes` accepts."""
    (folder := rank_folder(dump, 0)).mkdir()
    is_narrow = any(layer.source.tensor.dtype != "float32" for layer in model.linears)
    sampling = Sampling(1, max_tokens, torch.bfloat16 if is_narrow else None)
    steps: dict[Pass, list[DumpStep]] = {}

    def record(layer: StreamedLinear, x: Tensor, lengths: Sequence[int]) -> None:
        length = Pass.current().tokens.shape[1]
        weight = Weight(torch.empty(layer.source.shape, device="meta"))
        input_first = layer.source.is_transposed and layer.source.tensor.view.parts == 1
        for step, rows in zip(steps[Pass.current()], torch.split(x, list(lengths)), strict=True):
            if len(rows) and takes(layer.name):
                step.add(Seen(layer.name, rows, weight, input_first, len(rows) / length), False)

    model.context.observer = record
    for first in range(0, len(tokens), _SEQUENCES_AT_ONCE):
        numbers = iter(range(first, len(tokens)))
        batches = batches_of(tokens[first : first + _SEQUENCES_AT_ONCE], model)
        steps = {
            Pass(model, b): [DumpStep(folder, 0, next(numbers), sampling) for _ in b]
            for b in batches
        }
        with torch.inference_mode():
            for _ in by_block([list(steps)]):
                progress(sum(map(len, batches)), len(tokens) * len(model.blocks))
        for step in (step for opened in steps.values() for step in opened):
            step.write()
