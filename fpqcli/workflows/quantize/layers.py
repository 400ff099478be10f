"""Which of a checkpoint's tensors are linear layers, and which of those must share a format."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fpq_kernels.internal import Backend, Pair, Window
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.tensors import (
    Checkpoint,
    TensorInfo,
    architectures,
    model_config,
    planes_of,
)
from fpqcli.engines import roles
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.results.report import Skipped
from fpqcli.results.rows import grouped
from fpqcli.settings.rules import Selection, matches

_BAND_ITEMS = 1 << 23
#: The most rows that a block spans in a format that can be written.
_TILE = 32
_GENERATES_TEXT = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")

#: LinearLayers that an engine runs as one, and so in one format.
FusedLayers = list[TensorInfo]


@dataclass
class LinearLayers:
    units: list[FusedLayers] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def keep_unquantized(self, tensors: Iterable[TensorInfo], reason: str) -> None:
        """For what a user would expect to be quantized."""
        for tensor in tensors:
            self.skipped.append(Skipped(tensor, reason))
            message = f"it stays {tensor.dtype} ({reason})."
            self.findings.append(Finding("left-unquantized", "warning", tensor.name, message))

    def keep_unquantized_if(self, obstacle: Callable[[FusedLayers], str | None]) -> None:
        units, self.units = self.units, []
        for unit in units:
            if reason := obstacle(unit):
                self.keep_unquantized(unit, reason)
            else:
                self.units.append(unit)

    def require_any(self, source: str) -> None:
        if not self.units:
            warned = {finding.name for finding in self.findings}
            item = max(self.skipped, key=lambda item: (item.name in warned, item.tensor.numel))
            raise FileError(source, f"no layer can be quantized. {item.name}: {item.reason}.")


def find_layers(checkpoint: Checkpoint, selection: Selection) -> LinearLayers:
    if quantized := next((t for t in checkpoint.tensors if t.copies), None):
        problem = f"{quantized.name} is already {quantized.copies[0].format}"
        raise FileError(checkpoint.label, f"{problem}. Start from the high-precision original.")
    layers = LinearLayers(findings=list(checkpoint.findings))
    chosen = set(selection.choose(checkpoint, layers.findings))
    matrices = [t for t in checkpoint.tensors if _is_linear(t)]
    reserved = _reserved(checkpoint, selection, matrices)

    wanted = set()
    for tensor in filter(chosen.__contains__, checkpoint.tensors):
        settings = selection.settings(tensor.name)
        reason = selection.why_not(tensor, settings)
        if not reason and settings.formats and all(name in BITS for name in settings.formats):
            reason = f"left in high precision: a rule gives it {settings.formats[0]}"
        if not reason and tensor.view.parts > 1 and "expert" in tensor.name:
            layers.keep_unquantized(
                [tensor], "stack of experts: compressed-tensors needs a layer for each"
            )
        elif reason := reason or reserved.get(tensor.name):
            layers.skipped.append(Skipped(tensor, reason))
        elif _is_linear(tensor):
            wanted.add(tensor)
        else:
            layers.skipped.append(Skipped(tensor, "not a linear layer's weight"))

    for unit in grouped(matrices, lambda t: roles.expert_block(t.name) or _fused(t)).values():
        if left := next((tensor for tensor in unit if tensor not in wanted), None):
            reason = f"fused with a layer that stays: {left.name}"
            layers.keep_unquantized(filter(wanted.__contains__, unit), reason)
        else:
            layers.units.append(unit)
    return layers


def scale_sets(unit: FusedLayers) -> list[list[TensorInfo]]:
    """The layers that are joined into one matrix, which has one tensor scale."""
    return list(grouped(unit, _fused).values())


def input_ranges(
    unit: FusedLayers, amax_of: Callable[[TensorInfo], float | None]
) -> dict[TensorInfo, float]:
    """Empty if any is unknown.

    Experts get the widest range of their projection, since some saw few tokens and some none.
    """
    ranges: dict[TensorInfo, float] = {}
    for group in grouped(unit, lambda tensor: _fused(tensor).rpartition(".")[2]).values():
        known = [amax for tensor in group if (amax := amax_of(tensor)) is not None]
        if not known:
            return {}
        ranges |= dict.fromkeys(group, max(known))
    return ranges


def weight_range(tensors: Sequence[TensorInfo], backend: Backend[Any], source: str) -> float:
    """The largest magnitude in them. FP4 has no NaN, and would hide one as a number."""
    amax = 0.0
    for tensor in tensors:
        assert tensor.values is not None
        plane = planes_of(tensor.values, tensor.view)(0)
        for window in pieces(tensor.view.matrix):
            values = backend.describe(backend.from_host(plane.read(window)))
            if values.nonfinite:
                advice = "Mend the checkpoint, or leave it as it is with --exclude."
                raise FileError(source, f"{tensor.name} holds NaN or Inf. {advice}")
            amax = max(amax, values.amax)
    return amax


def pieces(shape: Pair) -> list[Window]:
    """Windows of whole blocks and of bounded size, however long the rows are."""
    rows, cols = shape
    height = max(1, _BAND_ITEMS // cols // _TILE) * _TILE
    width = _BAND_ITEMS // _TILE
    return [
        (slice(top, min(top + height, rows)), slice(left, min(left + width, cols)))
        for top in range(0, rows, height)
        for left in range(0, cols, width)
    ]


def has_tied_head(checkpoint: Checkpoint) -> bool:
    config = model_config(checkpoint)
    headless = bool(config) and not any(
        roles.is_head(t.name) and _is_linear(t) for t in checkpoint.tensors
    )
    return headless or bool(config.get("tie_word_embeddings"))


def _is_linear(tensor: TensorInfo) -> bool:
    return len(tensor.shape or ()) == 2 and roles.is_linear_weight(tensor.name)


def _fused(tensor: TensorInfo) -> str:
    return roles.fused_set(tensor.name) or roles.module_of(tensor.name)


def _reserved(
    checkpoint: Checkpoint, selection: Selection, matrices: Sequence[TensorInfo]
) -> dict[str, str]:
    """Why each of those stays that only a pattern of its own could take."""
    reserved = {t.name: kind for t in matrices if (kind := _reserved_as(t.name))}
    reserved = dict.fromkeys(_unnamed_embeddings(checkpoint, matrices), "embedding") | reserved
    ordinary = {t.name for t in matrices} - reserved.keys()
    for name in _singled_out(selection, reserved, ordinary):
        if reserved[name] == "router" or not has_tied_head(checkpoint):
            del reserved[name]
        else:
            reserved[name] = "tied head or embedding: the two are one matrix"
    if _GENERATES_TEXT.search(architectures(checkpoint)):
        towers = set(filter(roles.is_tower, ordinary))
        towers -= _singled_out(selection, towers, ordinary - towers)
        reserved |= dict.fromkeys(towers, "vision or audio tower")
    return reserved


def _unnamed_embeddings(checkpoint: Checkpoint, matrices: Sequence[TensorInfo]) -> list[str]:
    """Where no name says which matrix is the embedding, such as CTRL's `w`, its shape does."""
    config = model_config(checkpoint)
    widths = [config[key] for key in ("hidden_size", "n_embd", "d_model") if key in config]
    names = [
        t.name
        for t in matrices
        if t.view.matrix[0] == config.get("vocab_size") and t.view.matrix[1] in widths
    ]
    return [] if any(map(roles.is_embedding, names)) else names


def _reserved_as(name: str) -> str | None:
    if roles.expert_block(name):
        return None
    if roles.is_head(name) or roles.is_task_head(name):
        return "head"
    return "embedding" if roles.is_embedding(name) else "router" if roles.is_router(name) else None


def _singled_out(selection: Selection, reserved: Iterable[str], ordinary: set[str]) -> set[str]:
    """Those that a pattern names without matching any ordinary layer."""
    rules = (rule for rule in selection.rules if rule.source and rule.formats)
    patterns = {*selection.include, *(r.match for r in rules if set(r.formats or ()) - BITS.keys())}
    named = set()
    for pattern in patterns - ordinary:
        own = [name for name in reserved if matches(pattern, name)]
        if own and not any(matches(pattern, name) for name in ordinary):
            named.update(own)
    return named
