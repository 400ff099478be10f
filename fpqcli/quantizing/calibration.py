"""Learns what each layer's inputs are, and has the method choose the layer's bytes by them.

The inputs come from running the model on text a block at a time, or from a dump. It needs torch.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import E4M3, swap_if
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION, item_type
from fpqcli.checkpoints.layouts.rescalings import sole_norm
from fpqcli.checkpoints.names import key_of
from fpqcli.checkpoints.tensors import TensorInfo, model_config, plain_tensor
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.models.job import chosen_device
from fpqcli.models.moments import InputMoments
from fpqcli.models.sources import Source
from fpqcli.quantizing.assignment import Assignment, ScaleGroup
from fpqcli.quantizing.encoded import CacheScales, Encoded
from fpqcli.quantizing.inputs import require_enough_text
from fpqcli.quantizing.methods.smoothing import smooth
from fpqcli.quantizing.saved_work import BlockRecord, SavedWork
from fpqcli.results.rows import grouped
from fpqcli.runtime.progress import Stages

if TYPE_CHECKING:
    from fpqcli.models.streaming.layers import StreamedLinear
    from fpqcli.models.streaming.model import StreamedModel

#: The sequences and the length of a model's own text. Its seed is not that of `eval`'s own text.
_SAMPLED_SHAPE, _SEED = (32, 256), 2**31


def calibrate(assignment: Assignment, folder: Path, device: str, stage: Stages) -> None:
    """Adds input scales, smoothed norms, KV-cache scales and chosen bytes to an assignment.

    The bytes stay in `folder` until they are written. Work that an earlier run with the same inputs
    left there is not done again.
    """
    run: Callable[[SavedWork, Stages], None]
    if assignment.inputs.dump:
        run, tokens = partial(_from_dump, assignment, chosen_device(device)), None
    else:
        tokens = _tokens(assignment, _model(assignment, device), stage)
        run = partial(_from_text, assignment, device, tokens)
    work = SavedWork(folder, _fingerprint(assignment, tokens))
    if work.records:
        message = "it went on from the work that an interrupted run had saved."
        assignment.layers.findings.append(Finding("resumed", "info", None, message))
    run(work, stage)
    if work.forget_damaged():  # A long run may lose files to a cleaner of scratch space.
        run(work, stage)
    _take_results(assignment, work)


def _from_text(
    assignment: Assignment, device: str, tokens: Tensor, work: SavedWork, stage: Stages
) -> None:
    from fpqcli.models.streaming.observing import observed_blocks

    model = _model(assignment, device)
    layers, last = _layers_of_groups(assignment, model), len(model.blocks)
    by_block = grouped(layers, lambda g: last if layers[g][0].block is None else layers[g][0].block)
    # The layers of a group have one input, so the first stands for them all.
    moments = {
        layers[group][0]: InputMoments(assignment.method.needs_moments)
        for number in by_block.keys() - work.records.keys()
        for group in by_block[number]
    }
    with stage("calibrated", "blocks") as progress:
        for number, cache in observed_blocks(model, tokens, moments, assignment.inputs.kv_cache):
            if number not in work.records:
                record, weights = BlockRecord(), dict[str, Encoded]()
                for group in by_block.get(number, ()):
                    inputs = moments.pop(layers[group][0])
                    sources = [layer.source for layer in layers[group]]
                    weights |= _solved(
                        assignment, group, sources, inputs, model.context.device, record
                    )
                    record.input_amaxes |= {
                        t.name: inputs.amax for t in group.tensors if inputs.tokens
                    }
                if cache:
                    scales = (amax / E4M3.max or 1.0 for amax in cache)
                    record.cache_scales = CacheScales(number, model.attention_name(number), *scales)
                work.save(number, record, weights)
            progress(int(number < last), last)


def _from_dump(assignment: Assignment, device: str, work: SavedWork, stage: Stages) -> None:
    """A dump has no blocks, so each group is saved by itself."""
    with stage("calibrated", "layers") as progress:
        for number, group in enumerate(assignment.groups):
            if number not in work.records:
                recording, inputs = assignment.recordings.get(group.tensors[0]), InputMoments(True)
                for sample in recording.samples if recording else ():
                    rows = torch.from_numpy(np.array(sample.inputs.floats())).to(device)
                    inputs.add(rows.nan_to_num(0.0, 0.0, 0.0))
                flipped = bool(recording and recording.input_first)
                sources = [
                    Source(t, t.name, swap_if(flipped, t.view.matrix), 0, flipped)
                    for t in group.tensors
                ]
                record = BlockRecord()
                work.save(
                    number, record, _solved(assignment, group, sources, inputs, device, record)
                )
            progress(1, len(assignment.groups))


def _solved(
    assignment: Assignment,
    group: ScaleGroup,
    sources: Sequence[Source],
    inputs: InputMoments,
    device: str,
    record: BlockRecord,
) -> dict[str, Encoded]:
    """The bytes that the method chooses for a group's weights, which it takes as one matrix.

    Smoothing changes `inputs`, and adds the new norm to `record`.
    """
    if (solve := assignment.method.solve) is None:
        return {}
    weight = torch.cat([s.read(band).to(device).float() for s in sources for band in s.bands])
    if not weight.isfinite().all():
        advice = "Mend the checkpoint, or leave it as it is with --exclude."
        problem = f"{group.tensors[0].name}: it holds NaN or Inf"
        raise FileError(assignment.layers.checkpoint.label, f"{problem}. {advice}")
    if inputs.tokens and (norm := _norm_to_smooth(assignment, group)):
        record.norms[norm.name] = smooth(norm, weight, inputs)
    if (whole := solve(weight, inputs, group.scheme.format, float(weight.abs().max()))) is None:
        return {}
    ends = list(accumulate((source.shape[0] for source in sources), initial=0))
    return {
        tensor.name: whole._replace(codes=whole.codes[rows], scales=whole.scales[rows])
        for tensor, rows in zip(group.tensors, map(slice, ends, ends[1:]), strict=True)
    }


def _norm_to_smooth(assignment: Assignment, group: ScaleGroup) -> TensorInfo | None:
    """The norm that feeds a group and nothing else, if that group's inputs are to be smoothed."""
    is_wanted = assignment.method.smooths and not (assignment.weight_only or assignment.inputs.dump)
    if not (is_wanted and group.scheme.format.has_tensor_scale):
        return None
    source = assignment.source
    name = sole_norm([t.name for t in group.tensors], model_config(source))
    norm = (
        next((tensor for tensor in source.tensors if tensor.name == name), None) if name else None
    )
    return norm if norm and norm.is_vector and norm.dtype in HIGH_PRECISION else None


def _take_results(assignment: Assignment, work: SavedWork) -> None:
    tensors = {tensor.name: tensor for tensor in assignment.layers.checkpoint.tensors}
    records = [record for _, record in sorted(work.records.items())]
    if not assignment.inputs.dump:
        amaxes = {tensors[name]: amax for r in records for name, amax in r.input_amaxes.items()}
        assignment.set_input_ranges(amaxes)
    norms = {name: data for record in records for name, data in record.norms.items()}
    for old in (tensor for tensor in tensors.values() if tensor.name in norms):
        items = np.frombuffer(norms[old.name], item_type(old.dtype))
        assignment.norms[old.name] = plain_tensor(
            old.name, Array(old.dtype, items.shape, items.copy)
        )
    for name, why in (pair for record in records for pair in record.fallbacks.items()):
        message = f"{why}, so its scales were searched in place of GPTQ."
        assignment.layers.findings.append(Finding("gptq-fallback", "warning", name, message))
    assignment.cache_scales = [record.cache_scales for record in records if record.cache_scales]
    assignment.provider = work.weight


def _model(assignment: Assignment, device: str) -> "StreamedModel":
    from fpqcli.models.streaming.model import plain_model  # It needs transformers, unlike a dump.

    return plain_model(assignment.source, device)


def _layers_of_groups(
    assignment: Assignment, model: "StreamedModel"
) -> dict[ScaleGroup, list["StreamedLinear"]]:
    by_key = {key_of(layer.source.name): layer for layer in model.linears}
    for name in (
        t.name for g in assignment.groups for t in g.tensors if key_of(t.name) not in by_key
    ):
        problem = f"{name} is no linear layer of its text model, so text cannot calibrate it"
        raise FileError(model.label, f"{problem}. Leave it out with --exclude.")
    return {g: [by_key[key_of(tensor.name)] for tensor in g.tensors] for g in assignment.groups}


def _tokens(assignment: Assignment, model: "StreamedModel", stage: Stages) -> Tensor:
    from fpqcli.models.streaming.tokens import sampled_tokens, tokens_of_text

    inputs = assignment.inputs
    widths = {
        g: layers[0].source.shape[1] for g, layers in _layers_of_groups(assignment, model).items()
    }
    if inputs.text is not None:
        tokens = tokens_of_text(inputs.text, model, inputs.steps, inputs.length)
    else:
        with stage("sampled", "tokens") as progress:
            shape = inputs.steps or _SAMPLED_SHAPE[0], inputs.length or _SAMPLED_SHAPE[1]
            tokens = sampled_tokens(model, *shape, _SEED, progress)
    require_enough_text(inputs, tokens.numpy(), *assignment.tokens_needed(widths))
    return tokens


def _fingerprint(assignment: Assignment, tokens: Tensor | None) -> object:
    """Everything that the results depend on. The ids stand for the text and for its tokenizer."""
    source, inputs = assignment.source, assignment.inputs
    files = [file for _, archive in source.archives for file in archive.files]
    return (
        version("fpqcli"),
        [file.identity() for file in (*files, *(inputs.dump.files if inputs.dump else ()))],
        model_config(source),
        None
        if tokens is None
        else (tokens.shape, hashlib.sha256(tokens.numpy().tobytes()).hexdigest()),
        [([(t.name, t.dtype) for t in g.tensors], g.scheme.format.name) for g in assignment.groups],
        (assignment.method.name, assignment.weight_only, inputs.kv_cache),
    )
