"""What a back end provides, and the one place that picks one."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.formats import Format, suggest
from fpq_kernels.geometry import Geometry
from fpq_kernels.groups import GroupedGeometry
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import Measurement
from fpq_kernels.recipe import Recipe, Seed
from fpq_kernels.sums import BlockSums, Sums, ValueSums
from fpq_kernels.survey import BlockSurvey, Cells, ChannelErrors, ChannelValues

if TYPE_CHECKING:
    from torch import Tensor

_PACKAGES = {"cpu": "cpu", "reference": "reference", "triton": "gpu"}
BACKENDS = tuple(_PACKAGES)

#: A back end's own handle on a matrix.
M = TypeVar("M")
G = TypeVar("G", Geometry, GroupedGeometry)

#: The data, scale_inv and amax of a quantized tensor.
Results: TypeAlias = "tuple[Tensor, Tensor, Tensor]"
#: The same for decoding, which only NVFP4 needs an amax for.
Stored: TypeAlias = "tuple[Tensor, Tensor, Tensor | None]"


class Target(NamedTuple, Generic[G]):
    """One quantized copy of a tensor that a back end is to write."""

    geometry: G
    out: Results
    #: Whether the amax of `out` is an input that fixes the tensor scale.
    amax_given: bool


class Simulation(NamedTuple):
    """A tensor, and how it is to be quantized in order to measure the error."""

    x: "Tensor"
    geometry: Geometry
    #: Fixes the tensor scale. It is contiguous fp32 of `geometry.amax_shape`, on x's device.
    amax: "Tensor | None"
    seed: int


class BackendError(RuntimeError):
    """The back end that was asked for cannot run here."""


class Backend(Protocol[M]):
    """The kernels that every back end provides. All of them give the same bytes and counts.

    The caller checks the arguments.
    """

    name: str
    #: The most elements to measure at once, for the sake of its temporaries.
    max_items: int

    def has_kernels(self, fmt: Format) -> bool:
        """Whether it has its own kernels for a format. If not, the reference runs it."""

    def quantize(
        self, x: "Tensor", geometry: Geometry, out: Results, amax_given: bool, seed: Seed
    ) -> None:
        """Quantizes x into `out`. With `amax_given`, the amax of `out` is an input."""

    def quantize_weighted(
        self, x: "Tensor", geometry: Geometry, out: Results, amax_given: bool, weights: "Tensor"
    ) -> None:
        """Does what `quantize` does for a format that searches, with weights for the errors.

        `weights` holds the result of `column_weights`, on x's device.
        """

    def compensate(
        self, columns: "Tensor", geometry: Geometry, out: Results, spread: "Tensor"
    ) -> None:
        """Rounds one block of each row under the scales and the amax of `out`, as GPTQ does.

        `columns` is the block's transpose in fp32, and `out` gets a code for each of its values.
        Column k first has `spread[j, k]` times the error of each earlier column j taken off, and is
        then replaced by its own error. All the tensors are contiguous.
        """

    def quantize_both(self, x: "Tensor", targets: Sequence[Target[Geometry]], seed: Seed) -> None:
        """Fills a rowwise and then a columnwise target, as two calls of `quantize` would."""

    def quantize_groups(
        self, x: "Tensor", ends: "Tensor", targets: Sequence[Target[GroupedGeometry]], seed: Seed
    ) -> None:
        """Fills one target, or two as `quantize_both` does. `ends` is where each group ends."""

    def fake_quantize(
        self, x: "Tensor", geometry: Geometry, out: "Tensor", amax: "Tensor | None", seed: Seed
    ) -> None:
        """Writes the decoded values of x to the contiguous `out`. `amax` is as in a Simulation."""

    def measure_tensors(self, simulations: Sequence[Simulation]) -> list[Measurement]:
        """Measures tensors of one device, and waits for that device at most once."""

    def dequantize(self, stored: Stored, geometry: Geometry, out: "Tensor") -> None:
        """Decodes the data, scale_inv and amax of a quantized tensor into `out`."""

    def dequantize_groups(
        self, stored: Stored, ends: "Tensor", grouped: GroupedGeometry, out: "Tensor"
    ) -> None:
        """Does the same for the results of `quantize_groups`. Rows of no group become zeros."""

    # The methods below take NaN and Inf as zero. They treat each oriented row of a format with one
    # scale as a block, so that the results for parts of a matrix add up.

    def from_tensor(self, x: "Tensor") -> M:
        """Returns the back end's own handle on a torch matrix."""

    def from_host(self, x: HostMatrix) -> M:
        """Returns the back end's own handle on a matrix in main memory."""

    def to_host(self, x: M) -> HostMatrix:
        """Returns the values of a matrix in main memory, as fp32."""

    def describe(self, x: M) -> ValueSums:
        """Returns the sums and extremes of a matrix's values."""

    def amax(self, x: M, recipe: Recipe) -> NDArray[np.float32]:
        """Returns the amax that the tensor scale derives from when the recipe does not fix it."""

    def measure(self, x: M, recipe: Recipe) -> Sums:
        """Returns the sums of the errors and scales that the recipe gives a matrix."""

    def block_sums(self, x: M, recipe: Recipe) -> BlockSums:
        """Returns each block's scale and error, on the grid of the oriented matrix."""

    def round_trip(self, x: M, recipe: Recipe) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """The code and the decoded value of each element, in the shape of x."""

    def decode(self, recipe: Recipe) -> M:
        """The values of `recipe.stored`, untransposed."""

    # The surveys below take a matrix that is not empty.

    def survey_blocks(self, x: M, recipe: Recipe, cells: Cells, worst: int) -> BlockSurvey:
        """Maps the blocks' errors, laid out as x is, and ranks at most `worst` of them."""

    def channel_values(self, x: M) -> ChannelValues:
        """The energy and the amax of each row and each column."""

    def channel_errors(self, x: M, recipe: Recipe, cells: Cells) -> ChannelErrors:
        """The squared error of each row, each column and each cell of values."""

    def measure_channels(
        self, x: M, recipe: Recipe, cells: Cells, with_values: bool
    ) -> tuple[Sums, ChannelErrors, ChannelValues | None]:
        """What `measure`, `channel_errors` and, if wanted, `channel_values` give, in one call."""


def select_backend(
    name: str | None, device: str = "cpu", threads: int | None = None
) -> Backend[Any]:
    """Returns the named back end, or the fastest one for the device if `name` is None."""
    if name is not None and name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}. {suggest(str(name), BACKENDS)}")
    on_gpu = device.partition(":")[0] == "cuda"
    if (name == "cpu" and device != "cpu") or (name == "triton" and not on_gpu):
        raise ValueError(f"the {name} backend cannot run on {device}.")
    fastest = "cpu" if device == "cpu" else "triton" if on_gpu else "reference"
    chosen = name or (fastest if fastest == "reference" or _loads(fastest) else "reference")
    setting = (os.environ.get("FPQ_ISA") or None) if chosen == "cpu" else device
    return _backend_class(chosen)(setting, threads)


def _backend_class(name: str) -> Callable[[str | None, int | None], Backend[Any]]:
    try:
        module = import_module(f"fpq_kernels.{_PACKAGES[name]}.backend")
    except ImportError as error:
        remedy = {"cpu": "Reinstall fpq to build it.", "triton": "Run: pip install triton."}
        problem = f"the {name} backend did not load ({error})."
        raise BackendError(f"{problem} {remedy.get(name, 'Reinstall torch.')}") from error
    return getattr(module, f"{name.capitalize()}Backend")  # type: ignore[no-any-return]


@cache
def _loads(name: str) -> bool:
    """Cached, so that it warns once."""
    try:
        _backend_class(name)
    except BackendError as error:
        message = f"{error} The much slower reference runs instead."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
