"""The parts of the kernels that the `fpq` command uses beyond the public API. They may change.

fpqcli works on numpy views of files, a window at a time, so that it need not import torch. Nothing
here imports it. The other modules that fpqcli may import do: `checked`, `live`, `transfer` and
`selfcheck`.
"""
# ruff: noqa: F401

from collections.abc import Callable
from typing import TYPE_CHECKING

from fpq_kernels.backend import BACKENDS, Backend, BackendError, select_backend
from fpq_kernels.column_weights import column_weights
from fpq_kernels.cpu.threads import default_threads
from fpq_kernels.elements import E2M1, E4M3, FLOAT32_MAX, INPUT_DTYPES, UE5M3, dtype_name
from fpq_kernels.formats import (
    FAMILIES,
    WHOLE,
    Format,
    FormatError,
    parse_format,
    suggest,
    with_search,
)
from fpq_kernels.geometry import (
    SCALE_LAYOUTS,
    Geometry,
    Pair,
    Window,
    ceil_div,
    matrix_shape,
    round_up,
    swap_if,
)
from fpq_kernels.gpu.support import has_kernels
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import derived
from fpq_kernels.recipe import Recipe
from fpq_kernels.records import record
from fpq_kernels.scale_tables import E4M3_VALUES, E8M0_VALUES, UE5M3_VALUES, two_level
from fpq_kernels.scan import Scan, bands, patches
from fpq_kernels.stored import BLOCK_SIDES, StoredMatrix
from fpq_kernels.sums import ErrorSums, ScaleSums, Summable, Sums, ValueSums
from fpq_kernels.survey import BlockSurvey, Cells, ChannelErrors, ChannelValues, Floats, Ranking

if TYPE_CHECKING:
    from fpq_kernels.cpu.backend import CpuBackend
    from fpq_kernels.gpu.queue import Queue


def zero_lost_pages() -> Callable[[], int]:
    """Makes a mapped page that cannot be read give zeros. The result counts such pages so far."""
    from fpq_kernels.cpu import _native

    _native.survive_lost_pages()
    return _native.lost_pages
