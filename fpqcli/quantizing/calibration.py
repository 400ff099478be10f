"""Learns what each layer's inputs are, and has the method choose the layer's bytes by them.

The inputs come from running the model on text a block at a time, or from a dump. It needs torch.
Under torchrun the ranks divide the sequences, add up their moments, and divide the layers to solve.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import E4M3, swap_if
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION, item_type
from fpqcli.checkpoints.dumps import Recording
from fpqcli.checkpoints.layouts.rescalings import sole_norm
from fpqcli.checkpoints.names import key_of
from fpqcli.checkpoints.tensors import TensorInfo, model_config, plain_tensor
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.models.job import chosen_device, memory_of, require_not_out_of_memory
from fpqcli.models.moments import InputMoments
from fpqcli.models.sources import Source
from fpqcli.quantizing.assignment import Assignment, ScaleGroup
from fpqcli.quantizing.encoded import CacheScales, Encoded
from fpqcli.quantizing.inputs import require_enough_text
from fpqcli.quantizing.methods.smoothing import smooth
from fpqcli.quantizing.saved_work import BlockRecord, SavedWork
from fpqcli.results.rows import grouped
from fpqcli.runtime.devices import Compute
from fpqcli.runtime.memory import require_memory
from fpqcli.runtime.progress import Stages
from fpqcli.runtime.ranks import Ranks

if TYPE_CHECKING:
    from fpqcli.models.streaming.layers import StreamedLinear
    from fpqcli.models.streaming.model import StreamedModel

#: The sequences and the length of a model's own text. Its seed is not that of `eval`'s own text.
_SAMPLED_SHAPE, _SEED = (32, 256), 2**31
_GROUPS_IN_A_RECORD = 8


def calibrate(assignment: Assignment, folder: Path | None, compute: Compute, stage: Stages) -> None:
    """Adds input scales, smoothed norms, KV-cache scales and chosen bytes to an assignment.

    The bytes stay in `folder` until they are written. Work that an earlier run with the same inputs
    left there is not done again. A rank with no folder only helps the others.
    """
    device, ranks, tokens = chosen_device(compute.device), compute.ranks, None
    if not assignment.inputs.dump:
        tokens = _tokens(assignment, _model(assignment, device), ranks, stage)
        assignment.calibration_ids = tokens.numpy()
    work = SavedWork(folder, _fingerprint(assignment, tokens)) if folder else None
    if work and work.records:
        message = "it went on from the work that an interrupted run had saved."
        assignment.layers.findings.append(Finding("resumed", "info", None, message))
    solver = _Solver(assignment, device, ranks, work)
    run = partial(_from_dump, solver) if tokens is None else partial(_from_text, solver, tokens)
    try:
        run(stage)
        # A long run may lose files to a cleaner of scratch space.
        if any(ranks.exchange(bool(work and work.forget_damaged()))):
            run(stage)
    except RuntimeError as error:
        require_not_out_of_memory(error, device)
        raise
    if work:
        _take_results(assignment, work)


class _Job(NamedTuple):
    """A group of weights, where to read them, and what gives this rank's sums of their inputs."""

    group: ScaleGroup
    sources: Sequence[Source]
    inputs: Callable[[], InputMoments]


@dataclass
class _Solver:
    assignment: Assignment
    device: str
    ranks: Ranks
    work: SavedWork | None

    def finished(self) -> set[int]:
        """The numbers of the records that every rank with a folder has."""
        held = self.ranks.exchange(set(self.work.records) if self.work else None)
        return set.intersection(*(numbers for numbers in held if numbers is not None))

    def solve(self, jobs: Sequence[_Job], record: BlockRecord) -> None:
        """Saves each group's bytes, and adds the rest to `record`. The ranks take turns."""
        ranks = self.ranks
        for first in range(0, len(jobs), ranks.size):
            own = None
            for owner, job in enumerate(jobs[first : first + ranks.size]):
                (inputs := job.inputs()).merge(ranks, owner, self.device)
                own = (job, inputs) if owner == ranks.rank else own
            del inputs
            for part, weights in filter(None, ranks.exchange(own and self._solved(*own))):
                record.input_amaxes |= part.input_amaxes
                record.norms |= part.norms
                if self.work:
                    self.work.save_weights(record, weights)

    def _solved(self, job: _Job, inputs: InputMoments) -> tuple[BlockRecord, dict[str, Encoded]]:
        """The method takes a group's weights as one matrix. Smoothing changes `inputs`."""
        assignment, (group, sources, _), record = self.assignment, job, BlockRecord()
        whole, ends = None, list(accumulate((source.shape[0] for source in sources), initial=0))
        if solve := group.method.solve:
            weight = torch.empty(ends[-1], sources[0].shape[1], device=self.device)
            for source, start in zip(sources, ends, strict=False):
                for band in source.bands:
                    weight[start:][band] = source.read(band)
            if not math.isfinite(amax := float(torch.stack(weight.aminmax()).abs().max())):
                advice = "Mend the checkpoint, or leave it as it is with --exclude."
                problem = f"{group.tensors[0].name}: it holds NaN or Inf"
                raise FileError(assignment.layers.checkpoint.label, f"{problem}. {advice}")
            if inputs.tokens and (norm := _norm_to_smooth(assignment, group)):
                record.norms[norm.name] = smooth(norm, weight, inputs)
                amax = float(torch.stack(weight.aminmax()).abs().max())
            whole = solve(weight, inputs, group.scheme.format, amax)
        record.input_amaxes = {t.name: inputs.amax for t in group.tensors if inputs.tokens}
        return record, {
            tensor.name: whole._replace(codes=whole.codes[rows], scales=whole.scales[rows])
            for tensor, rows in zip(group.tensors, map(slice, ends, ends[1:]), strict=True)
            if whole
        }


def _from_text(solver: _Solver, tokens: Tensor, stage: Stages) -> None:
    from fpqcli.models.streaming.observing import Observation

    assignment, ranks, finished = solver.assignment, solver.ranks, solver.finished()
    model = _model(assignment, solver.device)
    layers, last = _layers_of_groups(assignment, model), len(model.blocks)
    by_block = grouped(layers, lambda g: last if layers[g][0].block is None else layers[g][0].block)
    # The layers of a group have one input, so the first stands for them all.
    wanted = {layers[group][0] for n in by_block.keys() - finished for group in by_block[n]}
    seen = Observation(model, wanted, assignment.method.needs_moments)
    with stage("calibrated", "blocks") as progress:
        for number in seen.blocks(tokens[ranks.rank :: ranks.size], assignment.inputs.kv_cache):
            if number not in finished:
                jobs = [
                    _Job(g, [layer.source for layer in layers[g]], partial(seen.take, layers[g][0]))
                    for g in by_block.get(number, ())
                ]
                solver.solve(jobs, record := BlockRecord())
                if ranges := list(filter(None, ranks.exchange(seen.cache_ranges.get(number)))):
                    scales = (max(amaxes) / E4M3.max or 1.0 for amaxes in zip(*ranges, strict=True))
                    name = ranks.exchange(ranks.rank or model.attention_name(number))[0]
                    record.cache_scales = CacheScales(number, str(name), *scales)
                if solver.work:
                    solver.work.save(number, record)
            progress(int(number < last), last)


def _from_dump(solver: _Solver, stage: Stages) -> None:
    """A dump has no blocks, so a record is saved for each few groups."""
    assignment, ranks, finished = solver.assignment, solver.ranks, solver.finished()

    def inputs_of(recording: Recording | None) -> InputMoments:
        inputs = InputMoments(True)
        for sample in recording.samples[ranks.rank :: ranks.size] if recording else ():
            rows = torch.from_numpy(np.array(sample.inputs.floats())).to(solver.device)
            inputs.add(rows.nan_to_num(0.0, 0.0, 0.0))
        return inputs

    def job_of(group: ScaleGroup) -> _Job:
        recording = assignment.recordings.get(group.tensors[0])
        flipped = bool(recording and recording.input_first)
        sources = [
            Source(t, t.name, swap_if(flipped, t.view.matrix), 0, flipped) for t in group.tensors
        ]
        return _Job(group, sources, partial(inputs_of, recording))

    with stage("calibrated", "layers") as progress:
        for first in range(0, len(assignment.groups), _GROUPS_IN_A_RECORD):
            groups = assignment.groups[first : first + _GROUPS_IN_A_RECORD]
            if first not in finished:
                solver.solve(list(map(job_of, groups)), record := BlockRecord())
                if solver.work:
                    solver.work.save(first, record)
            progress(len(groups), len(assignment.groups))


def _norm_to_smooth(assignment: Assignment, group: ScaleGroup) -> TensorInfo | None:
    """The norm that feeds a group and nothing else, if that group's inputs are to be smoothed."""
    is_wanted = group.method.smooths and not (assignment.weight_only or assignment.inputs.dump)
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


def _tokens(assignment: Assignment, model: "StreamedModel", ranks: Ranks, stage: Stages) -> Tensor:
    """Also refuses a text that is too short, and work that cannot fit in memory."""
    from fpqcli.models.streaming.tokens import sampled_tokens, tokens_of_text

    inputs, layers = assignment.inputs, _layers_of_groups(assignment, model)
    _require_room(assignment, model, layers, 0)
    tokens = torch.empty(0)
    if inputs.text is not None:
        tokens = tokens_of_text(inputs.text, model, inputs.steps, inputs.length)
    elif ranks.rank == 0:
        with stage("sampled", "tokens") as progress:
            shape = inputs.steps or _SAMPLED_SHAPE[0], inputs.length or _SAMPLED_SHAPE[1]
            tokens = sampled_tokens(model, *shape, _SEED, progress)
    tokens = ranks.exchange(tokens)[0]
    widths = {group: own[0].source.shape[1] for group, own in layers.items()}
    require_enough_text(inputs, tokens.numpy(), *assignment.tokens_needed(widths))
    _require_room(assignment, model, layers, int((tokens >= 0).sum()) // ranks.size)
    return tokens


def _require_room(
    assignment: Assignment,
    model: "StreamedModel",
    layers: Mapping[ScaleGroup, Sequence["StreamedLinear"]],
    tokens: int,
) -> None:
    """Counts two hidden states for each token, and the fp32 arrays that the largest solve holds."""
    shapes = [
        (sum(x.source.shape[0] for x in own), own[0].source.shape[1]) for own in layers.values()
    ]
    copies, squares = (
        (2, 1.5) if assignment.method.needs_moments else (bool(assignment.method.solve), 0)
    )
    items = max((copies * rows * cols + squares * cols**2 for rows, cols in shapes), default=0)
    advice = (
        "Lower --steps or --length." if tokens else "Use a larger machine, or another --method."
    )
    needed = int(4 * (items + 2 * tokens * model.hidden_size))
    require_memory(needed, memory_of(model.context.device), "the calibration", advice)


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
        [
            ([(t.name, t.dtype) for t in g.tensors], g.scheme.format.name, g.method.name)
            for g in assignment.groups
        ],
        (assignment.method.name, assignment.weight_only, inputs.kv_cache),
    )
