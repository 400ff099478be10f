"""Simulates variants with the layers and the scales that `fpq quantize` would give them."""

from dataclasses import replace
from functools import partial
from typing import Any

from fpq_kernels.internal import Format, select_backend
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.names import Key, key_of
from fpqcli.checkpoints.tensors import model_config
from fpqcli.engines import input_formats
from fpqcli.errors import FileError, FpqError
from fpqcli.models.sources import Source
from fpqcli.models.streaming import rounding
from fpqcli.models.streaming.variants import PLAIN, Scheme, Variant
from fpqcli.quantizing.assignment import Assignment
from fpqcli.quantizing.encoded import Provider
from fpqcli.quantizing.layers import weight_range
from fpqcli.settings.rules import DEFAULT_FORMATS, Selection


def selections_of(selection: Selection, is_stored: bool) -> dict[str, Selection]:
    """Each simulated variant's name, and the rules that give its layers their formats.

    A checkpoint that is run as stored gets simulations beside it only from `--format` and `--rule`.
    """
    at = next(n for n, rule in enumerate(selection.rules) if not rule.source)
    given, flags, configured = selection.rules[:at], selection.rules[at], selection.rules[at + 1 :]
    has_rules, has_plan = (
        any(rule.formats for rule in rule_set) for rule_set in (given, configured)
    )
    has_plan &= not is_stored
    formats = flags.formats or (() if has_rules or has_plan or is_stored else DEFAULT_FORMATS)
    for name in (name for name in formats if name in BITS):
        raise FpqError(f"{name} is a plain dtype, so there is nothing to simulate. See --dtype.")

    def having(names: tuple[str, ...] | None) -> Selection:
        return replace(selection, rules=[*given, replace(flags, formats=names), *configured])

    if has_rules and len(formats) == 1:
        return {"plan": having(formats)}
    found = {name: having((name,)) for name in formats}
    return found | ({"plan": having(None)} if has_plan or (has_rules and not formats) else {})


class Simulation:
    """Gives a model's layers the schemes of an assignment."""

    def __init__(self, assignment: Assignment) -> None:
        """With no dump and no calibration, inputs are scaled by each sequence's own range."""
        self.unused: dict[Key, str] = {}
        self.schemes: dict[Key, Scheme] = {}
        self.checkpoint = assignment.with_norms(assignment.layers.stacked)
        self.kv_scales = {
            cache.block: (cache.key, cache.value) for cache in assignment.cache_scales
        }
        is_dynamic = not (assignment.weight_only or assignment.inputs.are_known)
        for group in assignment.groups:
            fmt, is_calibrated = group.scheme
            amax = weight_range(group.tensors, select_backend(None), self.checkpoint.label)
            inputs = input_formats.beside(fmt) if is_calibrated or is_dynamic else None
            input_amax = group.input_amax if is_calibrated and fmt.has_tensor_scale else None
            for tensor in group.tensors:
                importance = assignment.column_importance(tensor, fmt)
                rounded = partial(rounding.by_format, fmt, amax, importance)
                rounded = partial(_provided, assignment.provider, tensor.name, fmt, rounded)
                self.unused[key := key_of(tensor.name)] = tensor.name
                self.schemes[key] = Scheme(fmt, rounded, 1.0, inputs, input_amax)

    def variant(self, name: str) -> Variant:
        """The variant to run."""
        config = model_config(self.checkpoint)
        return Variant(name, self.checkpoint, config, self._scheme_of, self.kv_scales or None)

    def require_all_used(self) -> None:
        """Raises if a weight that is to be quantized went to no linear layer of the model."""
        for name in self.unused.values():
            problem = f"{name} is no linear layer of its text model, so fpq cannot simulate it"
            raise FileError(self.checkpoint.label, f"{problem}. Leave it out with --exclude.")

    def _scheme_of(self, source: Source) -> Scheme:
        self.unused.pop(key := key_of(source.name), None)
        return self.schemes.get(key, PLAIN)


def _provided(
    provider: Provider, name: str, fmt: Format, otherwise: Any, band: slice, x: Any
) -> Any:
    if (encoded := provider(name)) is None:
        return otherwise(band, x)
    return rounding.from_bytes(
        fmt, encoded.codes[band], encoded.scales[band], encoded.amax, x.device
    )
