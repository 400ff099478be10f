"""The kernels that `eval`, GPTQ and `watch` call. On a GPU, each is checked before its first use.

A kernel is compiled for a format, a dtype and the alignment of a shape. The first call of each such
kind runs `SelfCheck` on a small input of the same kind, and raises BackendError if the GPU's
results are not the CPU's. On a CPU nothing is checked. This module is internal, and may change.
"""

from collections.abc import Iterable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from fpq_kernels import api, compensating, measuring, searching
from fpq_kernels.arguments import checked_call, implied_shape
from fpq_kernels.backend import BackendError, Results, select_backend
from fpq_kernels.elements import dtype_name
from fpq_kernels.formats import Format, with_search
from fpq_kernels.geometry import Pair
from fpq_kernels.measurement import Measurement
from fpq_kernels.selfcheck import SelfCheck, shape_like

#: The methods of `SelfCheck`.
Job = Literal["quantizing", "fake_quantizing", "searching", "measuring", "surveying"]


def fake_quantize(x: Tensor, fmt: Format, amax: float | Tensor | None, seed: int = 0) -> Tensor:
    """`fpq_kernels.fake_quantize` of a matrix. It repeats exactly, since it always has a seed."""
    require_checked("fake_quantizing", fmt, x)
    return api.fake_quantize(x, fmt.name, amax=amax, seed=seed)


def measure(x: Tensor, fmt: Format, amax: float | None) -> Measurement:
    """`fpq_kernels.measure` of a matrix."""
    require_checked("measuring", fmt, x)
    return measuring.measure(x, fmt.name, amax=amax)


def search_quantize(x: Tensor, fmt: Format, amax: float | None, weights: Tensor | None) -> Results:
    """`searching.search_quantize` of a matrix."""
    is_weighted = weights is not None and with_search(fmt).search
    require_checked("searching" if is_weighted else "quantizing", with_search(fmt), x)
    return searching.search_quantize(x, fmt.name, amax=amax, weights=weights)


def round_panel(
    columns: Tensor, fmt: Format, amax: float, spread: Tensor, importance: Tensor
) -> tuple[Tensor, Tensor]:
    """`compensating.round_panel`."""
    if runs_triton(columns, None):
        rows = shape_like((columns.shape[1], columns.shape[1]))[1]
        require_no(_panel_problems(fmt, rows, columns.device), columns.device)
    return compensating.round_panel(columns, fmt, amax, spread, importance)


def dequantize(data: Tensor, scale_inv: Tensor, amax: float | Tensor, fmt: Format) -> Tensor:
    """`fpq_kernels.dequantize` of a rowwise matrix with compact scales, to fp32."""
    like_result = data.new_empty((), dtype=torch.float32).expand(
        implied_shape(data, fmt.name, False)
    )
    require_checked("quantizing", fmt, like_result)
    return api.dequantize(data, scale_inv, amax, fmt.name)


def require_checked(
    job: Job, fmt: Format, x: Tensor, columnwise: bool = False, backend: str | None = None
) -> None:
    """Raises if the GPU kernel that `job` would run on this matrix gives wrong results."""
    if runs_triton(x, backend):
        is_transposed = x.stride(0) < x.stride(1)
        rows, cols = (x.T if is_transposed else x).shape
        kind = dtype_name(x.dtype), shape_like((rows, cols)), is_transposed
        require_no(_problems(job, fmt, columnwise, *kind, x.device), x.device)


def runs_triton(x: Tensor, backend: str | None) -> bool:
    """Whether calls on this tensor go to the Triton back end."""
    # Any format and dtype give the same back end.
    call = checked_call("fp8", (), torch.float32, x.device, False, "compact", backend)
    return call.backend.name == "triton"


def require_no(problems: Iterable[str], device: torch.device) -> None:
    """Raises for the first difference that a self-check found."""
    for problem in problems:
        advice = "`fpq selftest` gives the details. Until that is mended, run on the CPU."
        raise BackendError(f"{device} failed its self-check ({problem}). {advice}")


@cache
def _problems(
    job: Job,
    fmt: Format,
    columnwise: bool,
    dtype: str,
    shape: Pair,
    is_transposed: bool,
    device: torch.device,
) -> list[str]:
    kernels = checked_call("fp8", (), torch.float32, device, False, "compact", "triton").backend
    check = SelfCheck(kernels, str(device), select_backend(None), [shape], is_transposed)
    with torch.device("cpu"):  # A training job may have made a GPU torch's default device.
        return list(getattr(check, job)(fmt, columnwise, dtype))


@cache
def _panel_problems(fmt: Format, rows: int, device: torch.device) -> list[str]:
    """One block is enough, and has no matrix product, whose rounding differs between devices."""
    random, size = torch.Generator().manual_seed(0), fmt.block_cols
    x, spread = (torch.randn(size, n, generator=random, device="cpu") for n in (rows, size))
    found, expected = (
        compensating.round_panel(
            x.to(where, copy=True), fmt, 9.0, spread.to(where) / 4, x[:, 0].to(where) ** 2, backend
        )
        for where, backend in ((device, "triton"), (torch.device("cpu"), "reference"))
    )
    is_same = all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))
    return [] if is_same else [f"GPTQ's rounding in {fmt} differs from the CPU's"]
