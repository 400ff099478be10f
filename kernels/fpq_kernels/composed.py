"""The calls that a back end can make out of its others, where it has no kernel for them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fpq_kernels.backend import Backend, Results, Simulation, Stored, Target
from fpq_kernels.geometry import Geometry
from fpq_kernels.groups import GroupedGeometry
from fpq_kernels.measurement import Measurement, summarize
from fpq_kernels.recipe import Recipe, Seed
from fpq_kernels.scan import Scan
from fpq_kernels.sums import Sums
from fpq_kernels.survey import Cells, ChannelErrors, ChannelValues

if TYPE_CHECKING:
    from torch import Tensor


class ComposedCalls:
    """A base class for back ends. `Backend` describes the methods."""

    def quantize_both(
        self: Backend[Any], x: "Tensor", targets: Sequence[Target[Geometry]], seed: Seed
    ) -> None:
        for geometry, out, amax_given in targets:
            self.quantize(x, geometry, out, amax_given, seed)

    def quantize_groups(
        self: Backend[Any],
        x: "Tensor",
        ends: "Tensor",
        targets: Sequence[Target[GroupedGeometry]],
        seed: Seed,
    ) -> None:
        if x.is_meta:  # There are only shapes, and those do not depend on the offsets.
            return
        cuts = ends.tolist()
        # Every layout checks the offsets before any result is written.
        layouts = [list(target.geometry.groups(cuts)) for target in targets]
        matrix = x.detach().reshape(targets[0].geometry.whole.matrix)
        for (grouped, out, amax_given), groups in zip(targets, layouts, strict=True):
            whole = grouped.whole
            data, scales, amax = map(_copyable, out)
            data = data if whole.transposed else data.view(whole.matrix[0], data.shape[-1])
            for group in groups:
                places = data[group.data], scales[group.scales], amax[group.amax]
                a, b, c = dense = [place.contiguous() for place in places]
                self.quantize(matrix[group.rows], group.geometry, (a, b, c), amax_given, seed)
                for place, result in zip(places, dense, strict=True):
                    if result is not place:
                        place.copy_(result)
            for result, last in ((data, group.data), (scales, group.scales)):
                result[tuple(slice(span.stop, None) for span in last)] = 0
            if not amax_given:
                amax[group.amax.stop :] = 0

    def dequantize_groups(
        self: Backend[Any], stored: Stored, ends: "Tensor", grouped: GroupedGeometry, out: "Tensor"
    ) -> None:
        if out.is_meta:
            return
        whole, amax = grouped.whole, stored[2]
        data_shape = (
            whole.data_shape if whole.transposed else (whole.matrix[0], whole.data_shape[-1])
        )
        data = _copyable(stored[0]).view(data_shape)
        scales, matrix = _copyable(stored[1]).view(grouped.scale_shape), out.view(whole.matrix)
        for group in grouped.groups(ends.tolist()):
            own = data[group.data].contiguous(), scales[group.scales].contiguous()
            scaled_by = None if amax is None else amax[group.amax]
            self.dequantize((*own, scaled_by), group.geometry, matrix[group.rows])
        matrix[group.rows.stop :] = 0

    def fake_quantize(
        self: Backend[Any],
        x: "Tensor",
        geometry: Geometry,
        out: "Tensor",
        amax: "Tensor | None",
        seed: Seed,
    ) -> None:
        import torch

        fmt = geometry.format
        scale_dtype = torch.uint8 if fmt.scale_bytes == 1 else torch.float32
        stored: Results = (
            x.new_empty(geometry.data_shape, dtype=torch.uint8),
            x.new_empty(geometry.scale_shape, dtype=scale_dtype),
            x.new_empty(geometry.amax_shape, dtype=torch.float32) if amax is None else amax,
        )
        self.quantize(x, geometry, stored, amax is not None, seed)
        scaled_by = stored[2] if fmt.rule == "two_level" else None
        self.dequantize((stored[0], stored[1], scaled_by), geometry, out)

    def measure_tensors(self: Backend[Any], simulations: Sequence[Simulation]) -> list[Measurement]:
        scans = (scan_of(self, simulation) for simulation in simulations)
        return [summarize(scan.measure([recipe])[0]) for scan, recipe in scans]

    def measure_channels(
        self: Backend[Any], x: Any, recipe: Recipe, cells: Cells, with_values: bool
    ) -> tuple[Sums, ChannelErrors, ChannelValues | None]:
        values = self.channel_values(x) if with_values else None
        return self.measure(x, recipe), self.channel_errors(x, recipe, cells), values


def scan_of(backend: Backend[Any], simulation: Simulation) -> tuple[Scan[Any], Recipe]:
    """A scan of a simulation's tensor, and the recipe to measure it by."""
    x, geometry, amax, seed = simulation
    matrix = x.detach().reshape(geometry.matrix)
    scan = Scan(
        backend, geometry.matrix, lambda w: backend.from_tensor(matrix[w]), backend.max_items
    )
    fixed = None if amax is None else amax.cpu().numpy()
    return scan, Recipe(geometry.format, geometry.columnwise, seed, fixed)


def _copyable(result: "Tensor") -> "Tensor":
    """torch cannot fill or copy every one-byte float type on every device, but it can bytes."""
    import torch

    return result.view(torch.uint8) if result.itemsize == 1 else result
