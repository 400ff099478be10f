"""Measures one operand of a layer: a plain matrix, or a tensor that the job has quantized."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpq_kernels.internal import (
    ErrorSums,
    Format,
    Recipe,
    Scan,
    Sums,
    ValueSums,
    dtype_name,
    parse_format,
)
from fpq_kernels.live import DeviceWork, copies_of, decoded, stored_parts
from fpqcli.measuring.figures import Figures
from fpqcli.measuring.format_sizes import format_size
from fpqcli.models.local_tensors import is_quantized
from fpqcli.models.watching.samples import SampledLines, lines_of
from fpqcli.settings.recipes import Formats, operand_format

_MEASURABLE = (torch.bfloat16, torch.float16, torch.float32)


class Reading(NamedTuple):
    """One operand in one format and orientation. Its results may still be on the device."""

    #: As the user named it, or as the tensor is stored.
    format: str
    recipe: Recipe
    values: Callable[[], ValueSums]
    sums: Callable[[], Sums]
    shape: tuple[int, int]
    dtype: str
    origin: str

    def figures(self) -> Figures:
        """Its sums and size, once the device has been waited for."""
        values, sums = self.values(), self.sums()
        size = format_size(self.recipe.format, self.shape, self.recipe.columnwise)
        own = replace(sums, errors=ErrorSums()) if self.recipe.alone else sums
        return Figures(values, own, size, max(values.nonfinite, sums.errors.nonfinite), None)


@dataclass
class Operand:
    """A measured operand. It holds the tensor, so it must not outlive the hook that made it."""

    #: The values in high precision, if there are any.
    matrix: Tensor | None
    #: The format of each recipe and orientation that quantizes it.
    formats: dict[tuple[str, bool], Format]
    readings: list[Reading] = field(default_factory=list)
    #: For each reading: the amax of its tensor scale, or the scan of a stored copy.
    sources: list[Any] = field(default_factory=list)
    #: The sum of squares of each row, and of each column.
    energy: tuple[Tensor, Tensor] | None = None

    def scan(self, place: int, work: DeviceWork) -> Scan[Any]:
        """A scan of the values behind one of the readings."""
        if self.readings[place].origin == "stored":
            scan: Scan[Any] = self.sources[place].scan
            return scan
        assert self.matrix is not None
        return work.scan_for_blocks(self.matrix, self.readings[place].recipe)

    def sample(self, formats: Iterable[str], columnwise: bool) -> SampledLines:
        """Copies the lines that a product is measured on."""
        if self.matrix is None:
            return SampledLines(None, {}, False)
        places = {fmt: n for fmt in formats if (n := self._place(fmt, columnwise)) is not None}
        tile = max([1, *(self.readings[n].recipe.format.block_rows for n in places.values())])
        lines = lines_of(self.matrix, columnwise, tile)
        quantizers = {
            fmt: lines_of(decoded(self.sources[n]), columnwise, tile)
            if self.readings[n].origin == "stored"
            else (self.readings[n].recipe, self.sources[n])
            for fmt, n in places.items()
        }
        return SampledLines(lines, quantizers, lines.numel() == self.matrix.numel())

    def _place(self, fmt: str, columnwise: bool) -> int | None:
        """A stored copy stands for every format of its family, in either orientation if need be."""
        wanted = self.formats.get((fmt, columnwise))
        fitting = [
            (reading.recipe.columnwise != columnwise, n)
            for n, reading in enumerate(self.readings)
            if wanted and (reading.format == fmt or _is_stored_as(wanted, reading))
        ]
        return min(fitting)[1] if fitting else None


def measure_operand(
    work: DeviceWork,
    x: Any,
    original: Tensor | None,
    role: str,
    recipes: Mapping[str, Formats],
    seed: int,
) -> Operand:
    """Measures x in both orientations. `original` is what a quantized x was made from, if known."""
    formats = {
        (name, way): parse_format(spelling)
        for name, recipe in recipes.items()
        for way in (False, True)
        if (spelling := operand_format(recipe, role, way))
    }
    operand = Operand(original if is_quantized(x) else _measurable(x), formats)
    for copy in copies_of(x) or () if is_quantized(x) else ():
        (part,) = stored_parts(copy, original)
        scan, recipe = part
        values, (sums,) = scan.describe(), scan.measure([recipe])
        about = scan.shape, copy.format.element.dtype, "stored"
        operand.readings.append(
            Reading(copy.format.name, recipe, _known(values), _known(sums), *about)
        )
        operand.sources.append(part)
    cases = [
        (name, Recipe(fmt, way, seed))
        for (name, way), fmt in formats.items()
        if not any(_is_stored_as(fmt, reading) for reading in operand.readings)
    ]
    if (matrix := operand.matrix) is not None and cases:
        found = work.measure(matrix, [recipe for _, recipe in cases])
        about = (matrix.shape[0], matrix.shape[1]), dtype_name(matrix.dtype), "simulated"
        for (fmt, recipe), pending in zip(cases, found.sums, strict=True):
            operand.readings.append(Reading(fmt, recipe, found.values, pending, *about))
        operand.sources += found.amaxes
        operand.energy = found.energy
    return operand


def _is_stored_as(fmt: Format, reading: Reading) -> bool:
    return reading.origin == "stored" and fmt.family == reading.recipe.format.family


def _measurable(x: Tensor) -> Tensor:
    if not x.is_floating_point() or x.itemsize == 1 or x.dim() != 2 or x.is_meta:
        raise TypeError(
            f"a {type(x).__name__} of {dtype_name(x.dtype)} is no matrix that fpq reads"
        )
    x = x.detach() if x.dtype in _MEASURABLE else x.detach().float()
    return x if 1 in x.stride() else x.contiguous()


def _known(value: Any) -> Callable[[], Any]:
    return lambda: value
