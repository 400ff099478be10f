"""The part of a calibration that needs torch. Inputs come from the model, or from a dump."""

from collections.abc import Iterable, Sequence
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION, item_type
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.layouts.rescalings import sole_norm
from fpqcli.checkpoints.names import key_of
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, model_config, plain_tensor
from fpqcli.engines.roles import module_of
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.models.moments import Chosen, chosen_from_dump
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.ready import Encoded
from fpqcli.quantizing.saved_work import SavedWork
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.writing_request import WritingRequest

#: The sequences and the length of a model's own text. Its seed is not that of `eval`'s own text.
_SAMPLED_SHAPE, _SEED = (32, 256), 2**31


def run_calibration(
    request: WritingRequest,
    checkpoint: Checkpoint,
    assignment: Assignment,
    dump: Dump | None,
    root: Path,
    stage: Stages,
) -> SavedWork:
    """Calibrates what an earlier run with the same inputs has not, saving each block."""
    paths = [*checkpoint.inputs, *(dump.paths if dump else ())]
    files = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
    layers = [([t.name for t in g.tensors], g.scheme.format.name) for g in assignment.groups]
    how = assignment.method, request.calibration_text, request.calibration_shape, request.kv_cache
    work = SavedWork(
        root, (version("fpqcli"), checkpoint.label, files, layers, how, request.is_weight_only)
    )
    if work.records:
        message = "it went on from the work that an interrupted run had saved."
        assignment.layers.findings.append(Finding("resumed", "info", None, message))
    if dump:
        _from_dump(assignment, work, request.compute.device, stage)
    else:
        _from_model(request, checkpoint, assignment, work, stage)
    return work


def smoothed_norms(work: SavedWork, checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    """The new norms that the calibration saved, each in the dtype of its original."""
    saved = {name: own for r in work.records.values() for name, own in r.get("norms", {}).items()}
    norms = {}
    for old in (tensor for tensor in checkpoint.tensors if tensor.name in saved):
        items = np.frombuffer(bytes.fromhex(saved[old.name]), item_type(old.dtype))
        norms[old.name] = plain_tensor(old.name, Array(old.dtype, items.shape, items.copy))
    return norms


def _from_dump(assignment: Assignment, work: SavedWork, device: str, stage: Stages) -> None:
    with stage("calibrated", "layers") as progress:
        for number, group in enumerate(assignment.groups):
            if number not in work.records:
                recording = assignment.recordings.get(group.tensors[0])
                try:
                    chosen, rows = chosen_from_dump(
                        group.tensors, recording, group.scheme.format, device
                    )
                except ValueError as error:
                    raise FileError(
                        assignment.layers.checkpoint.label, f"{group.tensors[0].name}: {error}."
                    ) from None
                _save(work, number, [([t.name for t in group.tensors], rows, chosen)])
            progress(1, len(assignment.groups))


def _from_model(
    request: WritingRequest,
    checkpoint: Checkpoint,
    assignment: Assignment,
    work: SavedWork,
    stage: Stages,
) -> None:
    from fpqcli.models.streaming import tokens as token_sources
    from fpqcli.models.streaming.calibrating import Fused, calibrate_blocks
    from fpqcli.models.streaming.model import plain_model

    model = plain_model(checkpoint, request.compute.device)
    by_key, groups = {key_of(layer.source.name): layer for layer in model.linears}, []
    is_smoothing = assignment.method == "gptq" and not request.is_weight_only
    vectors = {t.name: t for t in checkpoint.tensors if t.is_vector and t.dtype in HIGH_PRECISION}
    model_type = model_config(checkpoint).get("model_type")
    for group in assignment.groups:
        names = [tensor.name for tensor in group.tensors]
        if missing := [name for name in names if key_of(name) not in by_key]:
            problem = (
                f"{missing[0]} is no linear layer of its text model, so text cannot calibrate it"
            )
            raise FileError(checkpoint.label, f"{problem}. Leave it out with --exclude.")
        fmt = group.scheme.format
        norm = sole_norm(names, model_type) if is_smoothing and fmt.has_tensor_scale else None
        groups.append(
            Fused([by_key[key_of(name)] for name in names], fmt, names, vectors.get(norm or ""))
        )
    steps, length = request.calibration_shape
    if request.calibration_text is not None:
        tokens = token_sources.tokens_of_text(request.calibration_text, model, steps, length)
    else:
        with stage("sampled", "tokens") as progress:
            shape = steps or _SAMPLED_SHAPE[0], length or _SAMPLED_SHAPE[1]
            tokens = token_sources.sampled_tokens(model, *shape, _SEED, progress)
    how = assignment.method, request.kv_cache is not None, set(work.records)
    with stage("calibrated", "blocks") as progress:
        for block in calibrate_blocks(model, tokens, groups, *how, progress):
            amaxes = {module_of(name): amax for group, amax in block.amaxes for name in group.names}
            chosen = (
                (g.names, [own.source.shape[0] for own in g.layers], c) for g, c in block.chosen
            )
            cache = block.cache and [model.attention_name(block.number), *block.cache]
            norms = {name: norm.hex() for name, norm in block.norms.items()}
            _save(work, block.number, chosen, amaxes=amaxes, cache=cache, norms=norms)
    model.require_cache_reached()


def _save(
    work: SavedWork,
    number: int,
    groups: Iterable[tuple[Sequence[str], Sequence[int], Chosen]],
    **record: Any,
) -> None:
    """Each group comes as its weights' names, their numbers of rows, and all their bytes."""
    weights, fallbacks = {}, dict[str, str]()
    for names, heights, (codes, scales, amax, fallback) in groups:
        for name, height, stop in zip(names, heights, accumulate(heights), strict=True):
            weights[name] = Encoded(codes[stop - height : stop], scales[stop - height : stop], amax)
            fallbacks |= {name: fallback} if fallback else {}
    work.save(number, {**record, "fallbacks": fallbacks}, weights)
