"""One watched step: it measures each tensor as a hook sees it, and gives the rows at the end."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import Floats
from fpq_kernels.live import DeviceWork
from fpqcli.measuring.blocks.choice import BlockChoice
from fpqcli.measuring.outliers.hotspots import rms_ratios
from fpqcli.measuring.outliers.lines import hot_channels
from fpqcli.measuring.watch_log.files import PRODUCT_ROLES, TENSOR_ROLES
from fpqcli.models.hooks import is_recomputing
from fpqcli.models.local_tensors import is_quantized
from fpqcli.models.taps import Seen
from fpqcli.models.watching.blocks import chosen_blocks
from fpqcli.models.watching.operands import Operand, Reading, measure_operand
from fpqcli.models.watching.rows import outlier_keys, product_row, tensor_row
from fpqcli.models.watching.samples import SampledLines, outlier_figures, product_sums
from fpqcli.results.rows import Row, grouped
from fpqcli.settings.recipes import Formats

T = TypeVar("T")

_OTHER_TOKENS = (
    "has no wgrad, and only this rank's amax, for layers whose input and gradient hold different "
    "tokens. Under sequence parallelism, every rank must watch the same layers and steps."
)
#: The sibling that runs just before a layer, on the same input.
_SHARES_INPUT_WITH = {"k_proj": "q_proj", "v_proj": "k_proj", "up_proj": "gate_proj"}
_SHARES_INPUT_WITH |= {"wk": "wq", "wv": "wk", "w3": "w1"}
#: What reading a kind of tensor that fpq does not know raises. Any other error is a fault.
UNREADABLE = (TypeError, ValueError, NotImplementedError)
#: A last attempt that overflows after more calls than this is no routine overflow.
_MOST_ATTEMPTS = 10


class Settings(NamedTuple):
    """What every step of one watch has in common."""

    #: The recipes of a layer, by their names.
    formats_of: Callable[[str], Mapping[str, Formats]]
    #: Finds the high-precision copy of a quantized weight, if the job keeps one.
    master_of: Callable[[Any], Tensor | None]
    are_weights_finite: Callable[[], bool]
    blocks: BlockChoice | None
    #: Called with the end of a sentence that says what could not be measured.
    note: Callable[[str], None]
    backend: str | None = None


class _Product(NamedTuple):
    numel: int
    is_whole: bool
    sums: Callable[[], Floats] | None


@dataclass
class _Layer:
    """What a step knows of one layer. Each reading and product comes with the call it is from."""

    formats: Mapping[str, Formats]
    #: Its first output and input channel on this rank.
    origin: tuple[int, int]
    #: The weight's rows and its columns.
    weight: tuple[SampledLines, SampledLines] | None = None
    readings: dict[str, list[tuple[int, Reading]]] = field(default_factory=dict)
    products: dict[str, list[tuple[int, _Product]]] = field(default_factory=dict)
    energy: dict[str, Tensor] = field(default_factory=dict)
    #: For each role and call: the figures of `outlier_figures`.
    outliers: dict[str, list[tuple[int, Callable[[], Floats]]]] = field(default_factory=dict)


class WatchedStep:
    """Collects the measurements of one step. Hooks run on several threads, so it takes a lock."""

    def __init__(self, number: int, settings: Settings) -> None:
        self.number, self.settings = number, settings
        self.work, self.lock = DeviceWork(settings.backend), threading.RLock()
        self.layers: dict[str, _Layer] = {}
        self.blocks: list[Row] = []
        #: Counts the forward passes that follow a backward pass. Those before the first to be kept
        #: overflowed under a loss scaler.
        self.call = self._first_kept = 0
        self.has_fp16_gradients = False
        self.is_tensor_parallel = self._follows_gradient = False
        #: Set if the watch ends before the optimizer has stepped.
        self.is_unstepped = False
        #: Layers such as q, k and v share an input, which is measured once.
        self._last_input: tuple[object, str, Operand] | None = None

    def add(self, seen: Seen, again: bool) -> Callable[[Tensor], None]:
        """Measures a call's input and weight, and returns what measures its gradient."""
        with self.lock:
            if self._follows_gradient and not (again or is_recomputing()):
                self.call, self._follows_gradient = self.call + 1, False
            name, call = seen.layer, self.call
            self.is_tensor_parallel |= seen.weight.is_shard
            if name not in self.layers:
                self.layers[name] = _Layer(self.settings.formats_of(name), seen.weight.origin)
            layer = self.layers[name]
            x = self._input(name, seen.inputs, layer.formats)
            columns, tokens = x.sample(layer.formats, True), len(seen.inputs)
            if not again:
                self._keep(name, "input", x, rows := x.sample(layer.formats, False), call)
            if layer.weight is None:
                layer.weight = self._weight(name, seen)
            if not again:
                self._multiply(layer, "fprop", rows, layer.weight[0], call)

        def add_gradient(gradient: Tensor) -> None:
            with self.lock:
                self._last_input, self._follows_gradient = None, True
                g = measure_operand(
                    self.work, gradient, None, "output_grad", layer.formats, self.number
                )
                self.has_fp16_gradients |= gradient.dtype == torch.float16
                self._keep(name, "output_grad", g, lines := g.sample(layer.formats, False), call)
                if layer.weight:
                    self._multiply(layer, "dgrad", lines, layer.weight[1], call)
                if len(gradient) == tokens:
                    self._multiply(layer, "wgrad", g.sample(layer.formats, True), columns, call)
                else:
                    self.settings.note(_OTHER_TOKENS)

        return add_gradient

    def absorb(self, other: "WatchedStep") -> None:
        """Takes in the calls of a step that has ended. The weights are those of the first."""
        other._wait()
        self.is_tensor_parallel |= other.is_tensor_parallel
        self.blocks = self.blocks or other.blocks
        for name, theirs in other.layers.items():
            ours = self.layers.setdefault(name, _Layer(theirs.formats, theirs.origin))
            roles = {*TENSOR_ROLES, *PRODUCT_ROLES} - ({"weight"} & ours.readings.keys())
            for kind in ("readings", "products", "outliers"):
                for role in roles & getattr(theirs, kind).keys():
                    getattr(ours, kind).setdefault(role, []).extend(getattr(theirs, kind)[role])
            for role in roles & theirs.energy.keys():
                ours.energy[role] = ours.energy.get(role, 0) + theirs.energy[role]

    def ends_in_overflow(self) -> bool:
        """Whether the last call overflowed, and the optimizer kept that out of the weights."""
        return self._last_overflow(self.call) is not None and self.settings.are_weights_finite()

    def drop_overflows(self) -> bool:
        """Leaves out the attempts after which a loss scaler had the job try again. Says if any.

        Only fp16 needs a scaler. NaN in any other gradient, or NaN that has reached the weights, is
        a fault of the run.
        """
        if not self.has_fp16_gradients or (last := self._last_overflow(0)) is None:
            return False
        inputs = (
            pair for layer in self.layers.values() for pair in layer.readings.get("input", ())
        )
        is_routine = (
            self.is_unstepped
            and self.call < _MOST_ATTEMPTS
            and not any(reading.values().nonfinite for _, reading in inputs)
        )
        if (last < self.call or is_routine) and self.settings.are_weights_finite():
            self._first_kept = last + 1
        return self._first_kept > 0

    def rows(self, ranks: int) -> list[Row]:
        """Waits for the device, and returns the rows of the log."""
        with self.lock:
            self._wait()
            rows = []
            for name, layer in self.layers.items():
                for role in (*TENSOR_ROLES, *PRODUCT_ROLES):
                    found = self._rows_of(layer, role, 0 if role == "weight" else self._first_kept)
                    if found and (energy := self._energies.get((name, role))):
                        start = layer.origin[role != "output_grad"]
                        found[0]["hot_channels"] = hot_channels(rms_ratios(energy()), start)
                    # Ranks that hold the same tensor log the same figures, which count once.
                    shared = role == "weight" or self.is_tensor_parallel
                    place = {"ranks": ranks, "shared": shared}
                    place["shard"] = sum(layer.origin) * (role == "weight")
                    head = {"step": self.number, "name": name, "role": role}
                    rows += [head | row | place for row in found]
            return rows

    def _wait(self) -> None:
        """Waits for the device, once. The step can take no tensor afterwards."""
        with self.lock:
            if not hasattr(self, "_energies"):
                self._last_input = None
                self._energies = {
                    (name, role): self.work.fetch(energy)
                    for name, layer in self.layers.items()
                    for role, energy in layer.energy.items()
                }
                self.work.wait()

    def _last_overflow(self, first_call: int) -> int | None:
        self._wait()
        gradients = (layer.readings.get("output_grad", ()) for layer in self.layers.values())
        calls = (
            c for pairs in gradients for c, r in pairs if c >= first_call and r.values().nonfinite
        )
        return max(calls, default=None)

    def _input(self, name: str, x: Any, formats: Mapping[str, Formats]) -> Operand:
        """A compiled kernel may overwrite a tensor unseen, so only known siblings share one."""
        key, (parent, _, role) = None, name.rpartition(".")
        if not (is_quantized(x) or x.is_inference()):
            # The operand holds the tensor, so no other can come to have its address.
            key = parent, x.data_ptr(), x._version, x.shape, x.stride(), x.dtype, formats
        last, self._last_input = self._last_input, None
        if key and last and last[:2] == (key, _SHARES_INPUT_WITH.get(role)):
            operand = last[2]
        else:
            last = None
            operand = measure_operand(self.work, x, None, "input", formats, self.number)
        self._last_input = key, role, operand
        return operand

    def _weight(self, name: str, seen: Seen) -> tuple[SampledLines, SampledLines]:
        weight, master, formats = seen.weight.local, None, self.layers[name].formats
        if is_quantized(weight):
            master = self.settings.master_of(weight)
        elif weight.is_floating_point() and weight.itemsize > 1 and not is_quantized(seen.inputs):
            weight = weight.detach().to(seen.inputs.dtype)  # as autocast does
        operand = measure_operand(self.work, weight, master, "weight", formats, self.number)
        self._keep(name, "weight", operand, rows := operand.sample(formats, False), 0)
        return rows, operand.sample(formats, True)

    def _keep(self, name: str, role: str, operand: Operand, rows: SampledLines, call: int) -> None:
        layer = self.layers[name]
        if self.settings.blocks and role not in layer.readings:
            about = {"step": self.number, "name": name, "role": role}
            self.blocks += chosen_blocks(self.settings.blocks, operand, self.work, about)
        layer.readings.setdefault(role, []).extend((call, each) for each in operand.readings)
        if operand.energy is not None and rows.exact is not None:
            of_rows, of_columns = operand.energy
            layer.energy[role] = (
                layer.energy[role] + of_columns if role in layer.energy else of_columns
            )
            figures = self.work.fetch(outlier_figures(of_rows, rows.exact))
            layer.outliers.setdefault(role, []).append((call, figures))

    def _multiply(
        self, layer: _Layer, role: str, a: SampledLines, b: SampledLines, call: int
    ) -> None:
        product = _Product(0, True, None)
        if a.exact is not None and b.exact is not None:
            sums = self.work.fetch(product_sums(a, b, layer.formats))
            product = _Product(len(a.exact) * len(b.exact), a.is_whole and b.is_whole, sums)
        layer.products.setdefault(role, []).append((call, product))

    def _rows_of(self, layer: _Layer, role: str, first_call: int) -> list[Row]:
        def kept(by_role: dict[str, list[tuple[int, T]]]) -> list[T]:
            return [item for call, item in by_role.get(role, ()) if call >= first_call]

        if not (products := kept(layer.products)):
            alike = grouped(kept(layer.readings), lambda r: (r.format, r.recipe.columnwise))
            outliers = outlier_keys([figures() for figures in kept(layer.outliers)], role)
            return [tensor_row(readings) | outliers for readings in alike.values()]
        known = [product.sums() for product in products if product.sums]
        total, width = np.sum(known, axis=0).tolist(), len(layer.formats)
        count, is_whole = sum(p.numel for p in products), all(p.is_whole for p in products)
        sums = [[*total[:2], *total[2 + n :: width]] if known else None for n in range(width)]
        return [
            product_row(fmt, role == "wgrad", count, is_whole, of_format)
            for fmt, of_format in zip(layer.formats, sums, strict=True)
        ]
