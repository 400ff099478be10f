"""The formats that a plan may give each layer, with their sizes and their damage."""

from collections.abc import Sequence
from typing import Any

from fpq_kernels.internal import Backend, Format, column_weights, parse_format
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.dumps import Dump
from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import TensorInfo, conv1d_weights, planes_of
from fpqcli.engines.fusion import FusedLayers
from fpqcli.engines.roles import expert_block
from fpqcli.errors import FileError, FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case
from fpqcli.measuring.format_sizes import format_size
from fpqcli.measuring.output_error.products import Trial
from fpqcli.measuring.output_error.sums import OutputSums
from fpqcli.quantizing.layers import LinearLayers, weight_range
from fpqcli.quantizing.methods import methods_for
from fpqcli.quantizing.methods.method import Method
from fpqcli.results.rows import Row, identity, size_keys
from fpqcli.settings.parsing import scaled_format
from fpqcli.workflows.plan.engine_limits import EngineLimits

DEFAULT_CANDIDATES = ("nvfp4", "mxfp8")


class Candidates:
    """Works out which formats each layer may take, and what each would cost."""

    def __init__(
        self,
        layers: LinearLayers,
        dump: Dump | None,
        method: Method,
        weight_only: bool,
        engines: Sequence[str],
    ) -> None:
        self.source, self.selection = layers.checkpoint.label, layers.selection
        self.fusions, self.has_dump = layers.fusions, dump is not None
        self.recordings = dump.recordings(layers.checkpoint) if dump else {}
        self.transposed = {
            tensor for tensor, recording in self.recordings.items() if recording.input_first
        }
        self.transposed |= conv1d_weights(layers.checkpoint.tensors)
        self.method, self.weight_only = method, weight_only
        self.limits = EngineLimits(layers, weight_only, engines)

    def obstacle(self, unit: FusedLayers) -> str | None:
        """Says why these fused layers cannot be planned, or None if they can."""
        # An expert may be absent only because no token was routed to it.
        required = [] if expert_block(unit[0].name) else unit
        ranges = self.fusions.input_ranges(unit, self.input_amax)
        if self.has_dump and not (ranges and self.recordings.keys() >= set(required)):
            return "not in the dump"
        fitting = [name for name in self._fitting(unit) if name not in BITS]
        if not fitting:
            return "no candidate fits: its inputs are not a whole number of blocks"
        reasons = [self.limits.why_not(unit, name) for name in fitting]
        return "; ".join(filter(None, reasons)) if all(reasons) else None

    def written(self, name: str) -> Format:
        """The format whose scales the method would write for a candidate."""
        return self.method_of(name).format_for(parse_format(name))

    def method_of(self, name: str) -> Method:
        """The method that would write a candidate."""
        offered = {fmt for rule in self.selection.rules for fmt in rule.formats or ()} - set(BITS)
        return methods_for(self.method, list(map(parse_format, {name, *offered})))[
            parse_format(name)
        ]

    def input_amax(self, tensor: TensorInfo) -> float | None:
        """The largest input magnitude that the dump saw, or None if it lacks the layer."""
        return self.recordings[tensor].amax if tensor in self.recordings else None

    def is_input_first(self, tensor: TensorInfo) -> bool:
        """Whether the weight is [in, out], as a Conv1D layer's is."""
        return tensor in self.transposed

    def names(self, unit: FusedLayers) -> list[str]:
        """The candidates of these layers, without those that a chosen engine does not load."""
        fitting = self._fitting(unit)
        return [name for name in fitting if name in BITS or not self.limits.why_not(unit, name)]

    def _fitting(self, unit: FusedLayers) -> list[str]:
        """The formats that the rules offer to all of these layers, and whose blocks fit."""
        asked = [self.selection.settings(t.name).formats or DEFAULT_CANDIDATES for t in unit]
        shared = [name for name in asked[0] if all(name in offered for offered in asked)]
        if not shared:
            problem = f"{unit[0].name} and the layers fused with it have no format in common"
            raise FileError(self.source, f"{problem}. Give them the same rule.")
        for name in shared:
            if name in BITS and name not in HIGH_PRECISION:
                raise FpqError(f"{name} is no candidate: give a format with scales, or bfloat16.")
        widths = {tensor.view.matrix[not self.is_input_first(tensor)] for tensor in unit}
        heights = {tensor.view.matrix[self.is_input_first(tensor)] for tensor in unit}

        def fits(fmt: Format) -> bool:
            is_ragged = fmt.family == "fp8" and any(h % (fmt.block_rows or 1) for h in heights)
            return not (is_ragged or any(w % (fmt.block_cols or 1) for w in widths))

        return [name for name in shared if name in BITS or fits(scaled_format(name))]

    def size(self, tensor: TensorInfo, name: str) -> Size:
        """The bytes that a layer takes in memory in this format or plain dtype."""
        if name in BITS:
            return Size(tensor.nbytes)
        return format_size(parse_format(name), tensor.view.matrix, self.is_input_first(tensor))

    def row(self, tensor: TensorInfo, name: str, damage: float) -> Row:
        """The row of a planned layer. Any plain dtype leaves the layer as it is."""
        shown, columnwise = tensor.dtype, False
        if name not in BITS:
            shown, columnwise = name, self.is_input_first(tensor)
        row = identity(tensor, tensor.dtype, shown, columnwise, "simulated")
        return row | size_keys(self.size(tensor, name), tensor.numel) | {"damage": damage}

    def trials(self, unit: FusedLayers, backend: Backend[Any]) -> list[Trial]:
        """The trials to measure, with the scales that `fpq quantize` would write.

        GPTQ is taken to do the damage of the weighted search, from which it starts.
        """
        formats = dict.fromkeys(self.written(name) for name in self.names(unit) if name not in BITS)
        is_weighted = self.method.weighs_columns and any(fmt.search for fmt in formats)
        ranges, trials = self.fusions.input_ranges(unit, self.input_amax), []
        for tensors in self.fusions.scale_sets(unit):
            amax = weight_range(tensors, backend, self.source)
            for tensor in filter(self.recordings.__contains__, tensors):
                assert tensor.values is not None
                basis = Original(planes_of(tensor.values, tensor.view), tensor.dtype)
                recording = self.recordings[tensor]
                weights = column_weights(recording.mean_squares()) if is_weighted else None
                cases = [
                    Case(
                        *(tensor, fmt, self.is_input_first(tensor), "simulated", basis),
                        amax=amax if fmt.has_one_amax and not fmt.rht else None,
                        weights=weights if fmt.search else None,
                    )
                    for fmt in formats
                ]
                trials.append(Trial(cases, recording, None if self.weight_only else ranges[tensor]))
        return trials


def predicted_damages(
    trials: Sequence[Trial], sums: dict[Case, OutputSums], findings: list[Finding]
) -> tuple[str, dict[tuple[TensorInfo, str], float]]:
    """Returns the name of the measure of damage, and its value by layer and format."""
    lacking = [t.cases[0].tensor.name for t in trials if not t.recording.has_gradients]
    # Gradients that are all zero say nothing either.
    blind = any(s.error for s in sums.values()) and not any(s.damage for s in sums.values())
    if not (lacking or blind):
        return "sensitivity", {(c.tensor, c.format.name): found.damage for c, found in sums.items()}
    where = f" for {lacking[0]}" if 0 < len(lacking) < len(trials) else ""
    message = (
        f"the dump has no gradients{where}, so the plan rests on output error, which predicts "
        "damage less well. Capture a backward pass too."
    )
    findings.append(Finding("no-gradients", "warning", None, message))
    most = max(trial.recording.tokens for trial in trials)
    return "output_error", {
        (case.tensor, case.format.name): found.error / found.signal * trial.recording.tokens / most
        for trial in trials
        for case in trial.cases
        if (found := sums[case]).signal
    }
