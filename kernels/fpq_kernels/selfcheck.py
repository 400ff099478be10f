"""Checks one back end against another on a small, hard input."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from fpq_kernels.backend import Backend, Results
from fpq_kernels.formats import Format
from fpq_kernels.geometry import SCALE_LAYOUTS, Geometry, Pair
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.scan import Scan
from fpq_kernels.survey import Cells

#: Kernels are compiled apart for aligned and for ragged shapes.
SHAPES = ((256, 256), (131, 203))

#: Finite values of ordinary size take a faster path than the rest, so each needs an input.
KINDS = ("ordinary", "nonfinite", "wide")


def shape_like(matrix: Pair) -> Pair:
    """Returns a small shape with the same alignment, which therefore runs the same kernels."""
    rows, cols = matrix
    # A dense matrix whose size is a multiple of 128 is taken as one long line.
    height = 131 if rows % 16 else 144 if rows * cols % 128 else 128
    return height, 256 + math.gcd(cols, 16) % 16


def hard_input(shape: Pair, dtype: str, kind: str) -> Tensor:
    """Returns a matrix with ties, zeros, blocks that flush to zero and an outlier.

    The kind "nonfinite" adds NaN. The kind "wide" adds NaN, Inf and rows of every magnitude.
    """
    random = torch.Generator().manual_seed(0)
    info = torch.finfo(getattr(torch, dtype))
    x = torch.randn(shape, generator=random, dtype=torch.float64)
    x[32:64] = torch.randint(-48, 49, (32, shape[1]), generator=random) / 8
    x[64:80] *= 1e-5
    x[80:96, :64], x[:, 96:128], x[100, 7] = 0.0, 0.0, 48.0
    if kind != "ordinary":
        x[3, 3], x[70, 150] = math.nan, -math.inf if kind == "wide" else math.nan
    if kind == "wide":
        low, high = math.log2(info.smallest_normal) - 6, math.log2(info.max) - 8
        x *= torch.linspace(low, high, shape[0], dtype=torch.float64).round().exp2()[:, None]
    return x.to(getattr(torch, dtype))


def _first_cause(error: BaseException) -> BaseException:
    """Returns the error that began a chain of errors.

    Triton wraps a compiler error once for each calling function, and the wrappers only quote
    source. The first one's text also starts with source, so its reason is at the end.
    """
    return _first_cause(error.__cause__) if error.__cause__ else error


class SelfCheck:
    """Compares a back end with a trusted one.

    Each method yields a line for each difference that it finds. An exception counts as a
    difference.
    """

    def __init__(
        self,
        backend: Backend[Any],
        device: str,
        trusted: Backend[Any],
        shapes: Sequence[Pair] = SHAPES,
        transposed: bool = False,
    ) -> None:
        """With `transposed`, each input is the transposed view of a matrix of its shape."""
        self.sides, self.shapes = ((backend, device), (trusted, "cpu")), shapes
        self.transposed = transposed
        #: Between them, these run every kernel that the `fpq` command and `watch` use.
        self.jobs = (
            self.quantizing,
            self.fake_quantizing,
            self.searching,
            self.measuring,
            self.surveying,
        )

    def measuring(self, fmt: Format, columnwise: bool, dtype: str) -> Iterator[str]:
        """Compares the figures of errors, scales and values."""

        def run(backend: Backend[Any], x: Tensor) -> dict[str, Any]:
            scan = _scan(backend, x)
            found = asdict(summarize(scan.measure([Recipe(fmt, columnwise)])[0]))
            values = scan.describe()
            spread = {"m2": values.moments.m2, "m4": values.moments.m4}
            return found | spread | {k: getattr(values, k) for k in ("min", "max", "least", "l1")}

        return self._compare("measure", fmt, columnwise, dtype, run)

    def surveying(self, fmt: Format, columnwise: bool, dtype: str) -> Iterator[str]:
        """Compares the map of block errors and the worst blocks."""

        def run(backend: Backend[Any], x: Tensor) -> dict[str, Any]:
            ((_, found),) = _scan(backend, x).survey(Recipe(fmt, columnwise), Cells((64, 8)), 3)
            cells, worst = found.largest.ravel().tolist(), found.errors.tolist()
            return {f"error {n}": error for n, error in enumerate((*cells, *worst))}

        return self._compare("survey", fmt, columnwise, dtype, run)

    def quantizing(self, fmt: Format, columnwise: bool, dtype: str) -> Iterator[str]:
        """Compares the bytes of `quantize` and `dequantize` in each scale layout."""

        def run(backend: Backend[Any], x: Tensor) -> dict[str, Any]:
            found: dict[str, Any] = {}
            for layout in SCALE_LAYOUTS[: 3 if fmt.scale_bytes == 1 else 2]:
                geometry = Geometry(fmt, tuple(x.shape), columnwise, layout)
                (data, scales, amax), y = _empty_results(x, geometry), x.new_empty(x.shape)
                backend.quantize(x, geometry, (data, scales, amax), False, 0)
                backend.dequantize(
                    (data, scales, amax if fmt.rule == "two_level" else None), geometry, y
                )
                results = {"data": data, "scales": scales, "amax": amax, "values": y.nan_to_num()}
                found |= {f"{layout} {name}": _bytes(tensor) for name, tensor in results.items()}
            return found

        return self._compare("quantize", fmt, columnwise, dtype, run)

    def fake_quantizing(self, fmt: Format, columnwise: bool, dtype: str) -> Iterator[str]:
        """Compares the values of `fake_quantize`."""

        def run(backend: Backend[Any], x: Tensor) -> dict[str, Any]:
            geometry, y = Geometry(fmt, tuple(x.shape), columnwise), x.new_empty(x.shape)
            backend.fake_quantize(x, geometry, y, None, 0)
            return {"values": _bytes(y.nan_to_num())}

        return self._compare("fake_quantize", fmt, columnwise, dtype, run)

    def searching(self, fmt: Format, columnwise: bool, dtype: str) -> Iterator[str]:
        """Compares the bytes of the weighted scale search, which is always rowwise."""

        def run(backend: Backend[Any], x: Tensor) -> dict[str, Any]:
            out = _empty_results(x, geometry := Geometry(fmt, tuple(x.shape)))
            weights = (torch.arange(x.shape[1]) * 7 % 13).neg().float().exp2().to(x.device)
            backend.quantize_weighted(x, geometry, out, False, weights)
            return dict(zip(("data", "scales", "amax"), map(_bytes, out), strict=True))

        return self._compare("search", fmt, False, dtype, run) if fmt.search else iter(())

    def _compare(
        self,
        job: str,
        fmt: Format,
        columnwise: bool,
        dtype: str,
        run: Callable[[Backend[Any], Tensor], dict[str, Any]],
    ) -> Iterator[str]:
        for shape in self.shapes:
            for kind in KINDS:
                orientation = "columnwise" if columnwise else "rowwise"
                case = f"{job} {fmt} {orientation} {dtype} {shape[0]}x{shape[1]} {kind}"
                x = hard_input(shape, dtype, kind)
                x = x.T if self.transposed else x
                try:
                    found, expected = (_run_on(*side, run, x) for side in self.sides)
                except Exception as error:  # a compiler or driver can raise anything
                    cause = _first_cause(error)
                    yield f"{case}: {type(cause).__name__}: {str(cause).strip()[-300:]}"
                    return
                yield from differences(case, found, expected)


def differences(case: str, found: dict[str, Any], expected: dict[str, Any]) -> Iterator[str]:
    """Yields a line for each result that differs by more than rounding explains."""
    for key, value in expected.items():
        if not _agree(key, found[key], value):
            shown = "" if isinstance(value, bytes | dict) else f" ({found[key]}, not {value})"
            yield f"{case}: {key} differs{shown}"


def _run_on(
    backend: Backend[Any],
    device: str,
    run: Callable[[Backend[Any], Tensor], dict[str, Any]],
    x: Tensor,
) -> dict[str, Any]:
    """A check may run in a new thread, whose current GPU is the first until it is set."""
    is_gpu = device.startswith("cuda") and torch.cuda.is_available()
    with torch.cuda.device(device) if is_gpu else nullcontext():
        return run(backend, x.to(device))


def _empty_results(x: Tensor, geometry: Geometry) -> Results:
    fmt = geometry.format
    return (
        x.new_empty(geometry.data_shape, dtype=getattr(torch, fmt.element.dtype)),
        x.new_empty(geometry.scale_shape, dtype=getattr(torch, fmt.scale_dtype)),
        x.new_empty(geometry.amax_shape, dtype=torch.float32),
    )


def _bytes(x: Tensor) -> bytes:
    return x.view(torch.uint8).cpu().numpy().tobytes()


def _scan(backend: Backend[Any], x: Tensor) -> Scan[Any]:
    shape = x.shape[0], x.shape[1]
    return Scan(backend, shape, lambda w: backend.from_tensor(x[w]), backend.max_items)


def _agree(key: str, found: object, expected: object) -> bool:
    if isinstance(found, float) and isinstance(expected, float):
        # Logarithms have an absolute error; and both sides may be 1e-6 from the truth.
        slack = 2e-5 if key.endswith(("_db", "log2_std")) else 0.0
        return math.isclose(found, expected, rel_tol=3e-6, abs_tol=slack)
    return found == expected


def gpu_descriptions() -> dict[str, str]:
    """Describes each CUDA device in a line, keyed by its name in torch."""
    found = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        found[f"cuda:{index}"] = (
            f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}, CUDA {torch.version.cuda}"
        )
    return found
