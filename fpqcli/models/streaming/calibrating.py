"""Runs a model over calibration tokens a block at a time, and chooses its weights' bytes."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.internal import Format
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.errors import FileError
from fpqcli.models.moments import Chosen, InputMoments, choose_bytes
from fpqcli.models.smoothing import smoothed_norm
from fpqcli.models.sources import whole_tensor
from fpqcli.models.streaming.layers import StreamedLinear
from fpqcli.models.streaming.lockstep import Pass, batches_of, by_block, running
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.runtime.progress import Progress

_HEAD_TOKENS = 128


class Fused(NamedTuple):
    """Layers that have one input and one tensor scale."""

    layers: Sequence[StreamedLinear]
    format: Format
    #: The checkpoint's name for each layer's weight.
    names: Sequence[str]
    #: The norm that feeds them and nothing else, if their inputs are to be smoothed.
    norm: TensorInfo | None = None


@dataclass
class CalibratedBlock:
    """What one block gave. The layers after the last block, such as the head, count as one more."""

    number: int
    #: For each group that any token reached, the largest magnitude of its inputs.
    amaxes: list[tuple[Fused, float]] = field(default_factory=list)
    chosen: list[tuple[Fused, Chosen]] = field(default_factory=list)
    #: The bytes of the new weight of each norm that was smoothed, by its name.
    norms: dict[str, bytes] = field(default_factory=dict)
    #: The largest magnitudes of the keys and of the values.
    cache: tuple[float, float] | None = None


def calibrate_blocks(
    model: StreamedModel,
    tokens: Tensor,
    groups: Sequence[Fused],
    method: str,
    with_cache: bool,
    done: Container[int],
    progress: Progress,
) -> Iterator[CalibratedBlock]:
    """Yields each block that is not already `done`. Only one block's moments exist at a time."""
    last, seen = len(model.blocks), dict[StreamedLinear, InputMoments]()
    by_number: dict[int, list[Fused]] = {}
    for group in groups:
        block = group.layers[0].block
        by_number.setdefault(last if block is None else block, []).append(group)
    for group in (g for number, own in by_number.items() if number not in done for g in own):
        seen[group.layers[0]] = InputMoments(method == "gptq")
    ranges: dict[int, tuple[float, float]] = {}

    def observe(layer: StreamedLinear, x: Tensor, _: object) -> None:
        try:
            if layer in seen:
                seen[layer].add(x)
        except ValueError as error:
            raise FileError(model.label, f"{layer.name}: {error}. Run `fpq lint` on it.") from None

    def widen(block: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        k, v = ranges.get(block, (0.0, 0.0))
        ranges[block] = max(k, float(keys.abs().max())), max(v, float(values.abs().max()))
        return keys, values

    def finished(number: int) -> CalibratedBlock:
        result = CalibratedBlock(number, cache=ranges.get(number))
        for group in by_number.get(number, ()):
            moments = seen.pop(group.layers[0])
            if method != "nearest":
                result.chosen.append((group, _chosen(group, moments, model, result.norms)))
            result.amaxes += [(group, moments.amax)] * (moments.tokens > 0)
        return result

    model.context.observer = observe
    if with_cache:
        model.tap_kv_cache(widen)
    passes = [Pass(model, batch) for batch in batches_of(tokens, model)]
    with torch.inference_mode():
        for number, _ in by_block([passes]):
            if number not in done:
                yield finished(number)
            progress(1, last)
        if last in by_number and last not in done:
            with running(model):
                for each, n in ((p, k) for p in passes for k in range(len(p.tokens))):
                    for start in range(0, tokens.shape[1], _HEAD_TOKENS):
                        each.logits(n, slice(start, start + _HEAD_TOKENS))
            yield finished(last)


def _chosen(
    group: Fused, moments: InputMoments, model: StreamedModel, norms: dict[str, bytes]
) -> Chosen:
    """Any smoothing changes `moments`, and adds the new norm to `norms`."""
    sources = (layer.source for layer in group.layers)
    weights = [s.read(band).to(model.context.device) for s in sources for band in s.bands]
    if group.norm and moments.upper is not None:
        weight, dtype = torch.cat(weights).float(), getattr(torch, group.norm.dtype)
        old = whole_tensor(group.norm).to(weight.device, dtype)
        new, factors = smoothed_norm(old, weight, moments.upper.diagonal())
        norms[group.norm.name] = new.view(torch.uint8).cpu().numpy().tobytes()
        moments.divide(factors)
        weights = [weight.mul_(factors)]
    try:
        return choose_bytes(weights, moments, group.format)
    except ValueError as error:
        advice = "Mend the checkpoint, or leave it as it is with --exclude."
        raise FileError(model.label, f"{group.names[0]}: {error}. {advice}") from None
