"""Says which weights get which format, which share a tensor scale, and their inputs' ranges."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from fpq_kernels.internal import Format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump, Recording, member_name
from fpqcli.checkpoints.names import NameIndex
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, conv1d_weights, model_config
from fpqcli.checkpoints.writing.header import CODES
from fpqcli.engines.fusion import FusedLayers
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.quantizing.decoding import decoded_checkpoint
from fpqcli.quantizing.layers import REQUANTIZE_ADVICE, LinearLayers, find_layers
from fpqcli.quantizing.stacks import restacked
from fpqcli.quantizing.targets import compressed_tensors
from fpqcli.quantizing.targets.compressed_tensors import WrittenScheme
from fpqcli.results.rows import grouped
from fpqcli.settings.methods import DEFAULT_METHOD, format_under
from fpqcli.settings.parsing import scaled_format
from fpqcli.settings.rules import Selection


@dataclass(frozen=True, slots=True, eq=False)
class ScaleGroup:
    """Weights that an engine joins into one matrix, so they share a scheme and a tensor scale."""

    #: Each is [out, in]. One expert of a stack is a weight of its own.
    tensors: list[TensorInfo]
    #: Its format is the one that is written, such as `nvfp4:search` for `nvfp4` under a method.
    scheme: WrittenScheme
    #: The format as the rules name it.
    named: Format
    #: The range that the inputs are scaled for, if the scheme quantizes them.
    input_amax: float = 0.0


@dataclass
class Assignment:
    """What `fpq quantize` does with each weight of a checkpoint."""

    layers: LinearLayers
    method: str
    #: It is empty if the checkpoint is only to be decoded.
    groups: list[ScaleGroup] = field(default_factory=list)
    #: What the dump holds about each weight that it knows.
    recordings: dict[TensorInfo, Recording] = field(default_factory=dict)
    #: The norms that a calibration smoothed, by name.
    norms: dict[str, TensorInfo] = field(default_factory=dict)

    def with_norms(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with each smoothed norm in place of its original."""
        return replace(checkpoint, tensors=[self.norms.get(t.name, t) for t in checkpoint.tensors])

    def weights_of(self, modules: Iterable[str]) -> dict[str, TensorInfo]:
        """Finds the checkpoint's weight for each of a live model's layers that has one."""
        own = {name: TensorInfo(member_name(name, "weight"), None, "", "plain") for name in modules}
        matrices = [t for t in self.layers.checkpoint.tensors if len(t.shape or ()) == 2]
        index = NameIndex(matrices, own.values())
        return {name: found for name, t in own.items() if (found := index.named(t.name))}


def assign(
    checkpoint: Checkpoint,
    selection: Selection,
    inputs: Dump | Mapping[str, float] | None = None,
    *,
    method: str = DEFAULT_METHOD,
    weight_only: bool = False,
    requantize: bool = False,
    simulated: bool = False,
) -> Assignment:
    """Gives each linear layer its scheme, from headers alone.

    `inputs` is a dump, or the largest input magnitude of each layer by its name in the live model.
    Inputs are quantized wherever it knows their range, unless `weight_only` is set. A model that is
    only `simulated` may have formats and Conv1D layers that no checkpoint could hold.
    """
    named = [name for rule in selection.rules for name in rule.formats or ()]
    if not named:
        raise FpqError("name a format with --format nvfp4, or pass a plan with --config plan.toml.")
    if prefix := checkpoint.archives[0][0]:
        problem = f"it is a folder of checkpoints, such as {prefix.rstrip('/')}"
        raise FileError(checkpoint.label, f"{problem}. Pass one model's folder or file.")
    is_decoded = requantize and any(tensor.copies for tensor in checkpoint.tensors)
    if is_decoded:
        checkpoint = decoded_checkpoint(checkpoint, selection)
    _require_plain(checkpoint)
    if is_decoded and all(name in HIGH_PRECISION for name in named):
        return Assignment(LinearLayers.none_of(restacked(checkpoint), selection), method)

    result = Assignment(layers := find_layers(checkpoint, selection), method)
    if isinstance(inputs, Dump):
        result.recordings = inputs.recordings(layers.checkpoint)
        amaxes = {tensor: found.amax for tensor, found in result.recordings.items()}
    else:
        found = result.weights_of(inputs).items() if inputs else ()
        amaxes = {tensor: inputs[name] for name, tensor in found} if inputs else {}
    format_of = partial(_format_of, layers.selection, checkpoint.label, simulated)
    transposed = {tensor for tensor, own in result.recordings.items() if own.input_first}
    layers.keep_unquantized_if(
        partial(_obstacle, format_of, transposed | conv1d_weights(checkpoint.tensors), simulated)
    )
    layers.require_any(checkpoint.label)

    with_inputs = inputs is not None and not (weight_only or layers.has_own_mxfp4)
    for unit in layers.units:
        fmt = format_of(unit)
        assert fmt is not None
        if layers.has_own_mxfp4 and fmt.family != "mxfp4":
            problem = f"{unit[0].name} is given {fmt}, but gpt-oss's other experts mxfp4"
            raise FileError(checkpoint.label, f"{problem}. Engines need mxfp4 for them all.")
        ranges = layers.fusions.input_ranges(unit, amaxes.get) if with_inputs else {}
        scheme = WrittenScheme(format_under(method, fmt), bool(ranges))
        if with_inputs and not ranges:
            _warn(layers, unit, "so its inputs stay in high precision")
        elif isinstance(inputs, Dump) and method == "search" and scheme.format.search:
            unseen = [tensor for tensor in unit if tensor not in amaxes]
            _warn(layers, unseen, "so the search gives all its inputs the same weight")
        for tensors in layers.fusions.scale_sets(unit):
            result.groups.append(ScaleGroup(tensors, scheme, fmt, ranges.get(tensors[0], 0.0)))
    return result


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


def _format_of(
    selection: Selection, source: str, simulated: bool, unit: FusedLayers
) -> Format | None:
    asked = grouped(unit, lambda tensor: selection.settings(tensor.name).formats)
    (names, (first, *_)), *others = asked.items()
    if others:
        problem = f"{first.name} and {others[0][1][0].name} have different formats"
        raise FileError(source, f"{problem}, but engines fuse them. Give them the same rule.")
    if names is None:
        return None
    if len(names) > 1:
        problem = f"{first.name} is given {' and '.join(names)}, and can have only one"
        raise FileError(source, f"{problem}. `fpq plan` chooses between formats.")
    if not compressed_tensors.can_hold(fmt := scaled_format(names[0])) and not simulated:
        problem = f"compressed-tensors cannot hold {first.name} as {fmt}"
        raise FileError(source, f"{problem}. Use nvfp4, mxfp8 or mxfp4.")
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
    return None
