"""Says which weights get which format, which share a tensor scale, and their inputs' ranges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fpq_kernels.internal import Floats, Format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump, Recording
from fpqcli.checkpoints.tensors import (
    Checkpoint,
    TensorInfo,
    conv1d_weights,
    model_config,
    text_config,
)
from fpqcli.checkpoints.writing.header import CODES
from fpqcli.engines.fusion import FusedLayers
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.models.text.sequences import Ids
from fpqcli.quantizing.decoding import decoded_checkpoint
from fpqcli.quantizing.encoded import CacheScales, Provider
from fpqcli.quantizing.inputs import Inputs, tokens_for_ranges
from fpqcli.quantizing.layers import REQUANTIZE_ADVICE, LinearLayers, find_layers
from fpqcli.quantizing.methods import NEAREST, methods_for
from fpqcli.quantizing.methods.method import Method
from fpqcli.quantizing.stacks import restacked
from fpqcli.quantizing.targets.target import Arrays, Target, WrittenScheme
from fpqcli.results.rows import grouped
from fpqcli.settings.parsing import scaled_format
from fpqcli.settings.rules import Selection


@dataclass(slots=True, eq=False)
class ScaleGroup:
    """Weights that an engine joins into one matrix, so they share a scheme and a tensor scale."""

    #: Each is [out, in]. One expert of a stack is a weight of its own.
    tensors: list[TensorInfo]
    #: Its format is the one that is written, such as `nvfp4:search` for `nvfp4` under a method.
    scheme: WrittenScheme
    #: The format as the rules name it.
    named: Format
    target: Target
    method: Method
    #: The range that the inputs are scaled for, if the scheme quantizes them.
    input_amax: float = 0.0

    def arrays(self, tensor: TensorInfo) -> Arrays:
        """The arrays that stand for one of its weights in the file."""
        return self.target.arrays_of(tensor.name, tensor.view.matrix, self.scheme)


@dataclass
class Assignment:
    """A quantized model: what `fpq quantize` does with each weight of a checkpoint."""

    #: The checkpoint as it was opened, before any decoding.
    source: Checkpoint
    layers: LinearLayers
    #: Some groups may round to nearest instead.
    method: Method
    inputs: Inputs
    #: Whether the inputs stay in high precision even if their ranges are known.
    weight_only: bool
    #: It is empty if the checkpoint is only to be decoded, or to have its KV cache simulated.
    groups: list[ScaleGroup] = field(default_factory=list)
    #: What the dump holds about each weight that it knows.
    recordings: dict[TensorInfo, Recording] = field(default_factory=dict)
    #: A calibration sets these: the norms that it smoothed, by name; the scales of an FP8 KV cache;
    #: and the bytes that it chose.
    norms: dict[str, TensorInfo] = field(default_factory=dict)
    cache_scales: list[CacheScales] = field(default_factory=list)
    provider: Provider = lambda _: None
    #: The sequences that a calibration ran.
    calibration_ids: Ids | None = None

    @property
    def needs_calibration(self) -> bool:
        """Whether the model must be run on text, or a solver on a dump's tokens."""
        if self.inputs.origin is not None:
            return bool(self.groups) or self.inputs.kv_cache
        return bool(self.groups) and self.method.needs_moments

    def foreseen(self) -> "Assignment":
        """A copy with the schemes that a calibration will give, to refuse things before it."""
        quantizes_inputs = self.inputs.origin is not None and not self.weight_only
        groups = [
            replace(g, scheme=g.scheme._replace(activations=True), input_amax=1.0)
            for g in self.groups
        ]
        return replace(self, groups=groups if quantizes_inputs else self.groups)

    def with_norms(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with each smoothed norm in place of its original."""
        return replace(checkpoint, tensors=[self.norms.get(t.name, t) for t in checkpoint.tensors])

    def column_importance(self, tensor: TensorInfo, group: ScaleGroup) -> Floats | None:
        """The mean square of each of a weight's inputs, if its scale search is to go by them."""
        recording = self.recordings.get(tensor)
        is_weighted = group.method.weighs_columns and group.scheme.format.search
        return recording.mean_squares() if recording and is_weighted else None

    def set_input_ranges(self, amaxes: Mapping[TensorInfo, float]) -> None:
        """Quantizes the inputs of each layer whose largest input magnitude is known."""
        ranges: dict[TensorInfo, float] = {}
        for unit in () if self.weight_only else self.layers.units:
            ranges |= (found := self.layers.fusions.input_ranges(unit, amaxes.get))
            _warn(self.layers, [] if found else unit, "so its inputs stay in high precision")
        for group in (group for group in self.groups if group.tensors[0] in ranges):
            group.scheme = group.scheme._replace(activations=True)
            group.input_amax = ranges[group.tensors[0]]

    def tokens_needed(self, widths: Mapping[ScaleGroup, int]) -> tuple[int, str]:
        """The fewest tokens that will do, and what for. `widths` has each group's inputs."""
        formats = {group.scheme.format for group in widths}
        needs = {
            "calibrating input scales": not self.weight_only
            and any(f.has_tensor_scale for f in formats),
            "calibrating the KV cache": self.inputs.kv_cache,
            f"the method {self.method.name}": self.method.needs_moments
            or (self.method.weighs_columns and any(f.search for f in formats)),
        }
        hidden_size = text_config(self.source.archive).get("hidden_size")
        usual = tokens_for_ranges(
            hidden_size if type(hidden_size) is int else min(widths.values(), default=0)
        )
        counts = {purpose: usual for purpose, is_needed in needs.items() if is_needed}
        # A dump keeps few of its tokens, so there a wide layer falls back to the search instead.
        if (
            not self.inputs.dump
            and (most := self.method.least_tokens(max(widths.values(), default=0))) > usual
        ):
            counts[f"the method {self.method.name}"] = most
        return max(
            ((count, purpose) for purpose, count in counts.items()),
            key=lambda need: need[0],
            default=(0, ""),
        )


def assign(
    source: Checkpoint,
    selection: Selection,
    method: Method = NEAREST,
    inputs: Inputs | None = None,
    *,
    weight_only: bool = False,
    requantize: bool = False,
    simulated: bool = False,
) -> Assignment:
    """Gives each linear layer its scheme, from headers alone.

    Inputs are quantized wherever a dump has their range, unless `weight_only` is set. A model that
    is only `simulated` may have formats and Conv1D layers that no checkpoint could hold.
    """
    inputs, label = inputs or Inputs(), source.label
    if method.needs_moments and not inputs.are_known:
        problem = f"the method {method.name} needs the layers' inputs"
        raise FpqError(f"{problem}. Pass --calibrate FILE or --dump DIR.")
    named = [name for rule in selection.rules for name in rule.formats or ()]
    if not named:
        raise FpqError("name a format with --format nvfp4, or pass a plan with --config plan.toml.")
    if prefix := source.archives[0][0]:
        problem = f"it is a folder of checkpoints, such as {prefix.rstrip('/')}"
        raise FileError(label, f"{problem}. Pass one model's folder or file.")
    is_decoded = requantize and any(tensor.copies for tensor in source.tensors)
    checkpoint = decoded_checkpoint(source, selection) if is_decoded else source
    _require_plain(checkpoint)
    # No rule after the plain flags can give a format, if they give one.
    last = next(
        (n for n, r in enumerate(selection.rules) if r.formats and not r.source),
        len(selection.rules),
    )
    is_plain = all(
        name in HIGH_PRECISION for r in selection.rules[: last + 1] for name in r.formats or ()
    )
    if (is_decoded or simulated) and is_plain:
        layers = LinearLayers.none_of(checkpoint if simulated else restacked(checkpoint), selection)
        return Assignment(source, layers, NEAREST, inputs, True)

    layers = find_layers(checkpoint, selection)
    weight_only |= not layers.target.holds_activations
    result = Assignment(source, layers, method, inputs, weight_only)
    if inputs.dump:
        result.recordings = inputs.dump.recordings(layers.checkpoint)
    format_of = partial(_format_of, layers, simulated)
    transposed = {
        tensor for tensor, recording in result.recordings.items() if recording.input_first
    }
    layers.keep_unquantized_if(
        partial(_obstacle, format_of, transposed | conv1d_weights(checkpoint.tensors), simulated)
    )
    layers.require_any(label)
    formats = [fmt for unit in layers.units if (fmt := format_of(unit))]
    methods = methods_for(method, set(formats))
    result.method = method if method in methods.values() else NEAREST
    for unit, fmt in zip(layers.units, formats, strict=True):
        scheme = WrittenScheme(methods[fmt].format_for(fmt), False)
        for tensors in layers.fusions.scale_sets(unit):
            result.groups.append(ScaleGroup(tensors, scheme, fmt, layers.target, methods[fmt]))
    if inputs.dump:
        _use_dump(result, inputs.dump)
    return result


def _use_dump(assignment: Assignment, dump: Dump) -> None:
    recordings = assignment.recordings
    seen = {g: recordings[g.tensors[0]] for g in assignment.groups if g.tensors[0] in recordings}
    # A row of any other kind of model may be a whole example, which says more than a token does.
    if seen and "hidden_size" in text_config(assignment.source.archive):
        needed, purpose = assignment.tokens_needed({g: r.in_features for g, r in seen.items()})
        if (tokens := max(recording.tokens for recording in recordings.values())) < needed:
            problem = f"it saw only {tokens:,} tokens, and {purpose} takes at least {needed:,}"
            raise FileError(dump.label, f"{problem}. Capture it again on a longer text.")
    assignment.set_input_ranges({tensor: r.amax for tensor, r in recordings.items()})
    for group in assignment.groups:
        is_searched = (
            group.scheme.format.search
            and group.method.weighs_columns
            and not group.method.needs_moments
        )
        if is_searched and (assignment.weight_only or group.scheme.activations):
            unseen = [tensor for tensor in group.tensors if tensor not in recordings]
            _warn(assignment.layers, unseen, "so the search gives all its inputs the same weight")


def _warn(layers: LinearLayers, tensors: Sequence[TensorInfo], outcome: str) -> None:
    message = f"it is not in the dump, {outcome}."
    layers.findings += (Finding("not-in-dump", "warning", t.name, message) for t in tensors)


def _require_plain(checkpoint: Checkpoint) -> None:
    label = checkpoint.label
    for tensor in checkpoint.tensors:
        writable = tensor.dtype in CODES and BITS[tensor.dtype] >= 8
        if tensor.kind == "unsupported" or not (writable or tensor.copies):
            problem = f"{tensor.name} cannot be copied ({tensor.reason or tensor.dtype})"
            raise FileError(label, f"{problem}. Start from a high-precision original.")
    if model_config(checkpoint).get("quantization_config"):
        raise FileError(label, f"it is already quantized. {REQUANTIZE_ADVICE}")


def _format_of(layers: LinearLayers, simulated: bool, unit: FusedLayers) -> Format | None:
    source, target = layers.checkpoint.label, layers.target
    asked = grouped(unit, lambda tensor: layers.selection.settings(tensor.name).formats)
    (names, (first, *_)), *others = asked.items()
    if others:
        problem = f"{first.name} and {others[0][1][0].name} have different formats"
        raise FileError(source, f"{problem}, but engines fuse them. Give them the same rule.")
    if names is None:
        return None
    if len(names) > 1:
        problem = f"{first.name} is given {' and '.join(names)}, and can have only one"
        raise FileError(source, f"{problem}. `fpq plan` chooses between formats.")
    if not target.can_hold(fmt := scaled_format(names[0])) and not simulated:
        problem = f"{target.label} cannot hold {first.name} as {fmt}"
        raise FileError(source, f"{problem}. Use {target.formats_text}.")
    return fmt


def _obstacle(
    format_of: "partial[Format | None]",
    transposed: set[TensorInfo],
    simulated: bool,
    unit: FusedLayers,
) -> str | None:
    if (fmt := format_of(unit)) is None:
        return "no rule gives it a format"
    if not (simulated or transposed.isdisjoint(unit)):
        return "a Conv1D layer: compressed-tensors loads only nn.Linear"
    for tensor in unit:
        if (width := tensor.view.matrix[tensor not in transposed]) % (fmt.block_cols or 1):
            return f"ragged blocks: {width} inputs are no multiple of {fmt}'s {fmt.block_cols}"
        if (
            fmt.family == "fp8"
            and not simulated
            and (rows := tensor.view.matrix[0]) % (fmt.block_rows or 1)
        ):
            return f"ragged tiles: {rows} outputs are no multiple of {fmt}'s {fmt.block_rows}"
    return None
