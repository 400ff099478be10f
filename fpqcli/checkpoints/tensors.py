"""Logical tensors: what a checkpoint holds, whichever way it is stored."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from fpq_kernels.internal import HostMatrix, Pair, Window, matrix_shape
from fpqcli.checkpoints.containers.archive import (
    Archive,
    Array,
    Items,
    Loader,
    Shape,
    costly,
    gathered,
    to_float32,
)
from fpqcli.checkpoints.containers.chunks import Chunked
from fpqcli.checkpoints.stored import Size, Stored
from fpqcli.families import family_of
from fpqcli.families.family import Family
from fpqcli.findings import Finding
from fpqcli.runtime.lost_pages import confirm_no_lost_pages

_STACK = re.compile(r"expert|_exps\b|moe|switch_mlp|(^|[./_])(weight|w[0-9]*)$", re.IGNORECASE)
_ACTIVATION = re.compile(r"(in|out)puts?$|(^|[./_])(acts?|activations?|hidden(_states)?)$", re.I)
#: Megatron stacks all layers, or a layer's experts, along new leading axes and under one name.
_STACKED_VECTORS = re.compile(
    r"((de|en)coder\.layers\.[a-z_]|experts\.experts\.).*"
    r"(norm[._]weight|bias|softmax_offset|A_log|\.D)$"
)
_GPT2_LAYERS = ("c_attn.weight", "q_attn.weight", "c_fc.weight", "c_proj.weight")


class View(NamedTuple):
    """How a tensor is split into `parts` matrices that are quantized separately."""

    parts: int
    matrix: Pair


def view_of(name: str, shape: Shape) -> View:
    """Guesses from a plain tensor's name and shape whether it is one matrix or a stack."""
    if len(shape) < 3:
        return _one_matrix(shape)
    if shape[-1] < 16:
        return View(1, (shape[0], math.prod(shape[1:])))  # a convolution
    if len(shape) == 3 and _STACK.search(name) and not _ACTIVATION.search(name):
        return View(shape[0], (shape[1], shape[2]))
    if len(shape) == 4 and "expert" in name and not _ACTIVATION.search(name):
        return View(shape[0] * shape[1], (shape[2], shape[3]))  # layers of experts
    return _one_matrix(shape)


@lru_cache(maxsize=1024)
def _one_matrix(shape: Shape) -> View:
    return View(1, matrix_shape(shape))


@dataclass(frozen=True, slots=True)
class Plane:
    """A high-precision matrix that is read a window at a time."""

    dtype: str
    load: Loader

    def read(self, window: Window) -> HostMatrix:
        """Returns the values in a window. float64 is rounded to float32."""
        items = gathered(lambda rows: self.load()[rows], *window)
        if self.dtype == "float64":
            return HostMatrix(to_float32(items, self.dtype), "float32")
        return HostMatrix(items, self.dtype)


class ByParts:
    """Loads an array that is worked out a matrix at a time, and so need not fit in memory."""

    def __init__(self, shape: Shape, count: int, work_out: Callable[[int], Items]) -> None:
        self.shape, self.count = shape, count
        self._loaders = [costly(partial(work_out, part)) for part in range(count)]

    def matrix(self, part: int) -> Loader:
        """The loader of one matrix."""
        return self._loaders[part]

    def __call__(self) -> Items:
        parts = [load() for load in self._loaders]
        return (parts[0] if self.count == 1 else np.stack(parts)).reshape(self.shape)


def planes_of(array: Array, view: View) -> Callable[[int], Plane]:
    """Returns a function from the number of a part of `view` to that part of the array."""
    if (
        isinstance(chunked := array.load, Chunked | ByParts)
        and view.parts > 1
        and view.matrix == array.shape[-2:]
    ):
        return lambda part: Plane(array.dtype, chunked.matrix(part))
    shape = (view.parts, *view.matrix)
    copy = costly(lambda: np.ascontiguousarray(array.load()).reshape(shape))

    def stack() -> Items:
        items = array.load()
        is_view = items.flags.c_contiguous or items.shape in (shape, view.matrix)
        return items.reshape(shape) if is_view else copy()

    return lambda part: Plane(array.dtype, lambda: stack()[part])


@dataclass(frozen=True, slots=True)
class Rescaling:
    """A change that the exporter says it made to a weight before quantizing it."""

    what: str
    #: Whether it only multiplied rows and columns, which the layer's neighbours make up for.
    is_by_channel: bool = False
    #: The layer multiplies its inputs by these as it runs.
    factors: Array | None = None
    #: It multiplies runs of its inputs and of its outputs by these matrices as it runs.
    rotations: tuple[Loader | None, Loader | None] = (None, None)


@dataclass(slots=True, eq=False)
class TensorInfo:
    """One logical tensor of a checkpoint: its name, its shape, and how to read its data."""

    name: str
    #: The logical shape. It is None if the layout is unsupported and does not give it.
    shape: Shape | None
    dtype: str
    kind: Literal["plain", "quantized", "unsupported", "auxiliary"]
    view: View = field(default=View(0, (0, 0)))
    #: The values of a plain tensor, or the original that a dump holds beside its copies.
    values: Array | None = None
    copies: tuple[Stored, ...] = ()
    #: The bytes of everything but `copies`.
    nbytes: int = 0
    #: Why an unsupported tensor cannot be read.
    reason: str = ""
    #: Set if fpq knows the layout, and the tensor is unsupported because it is broken.
    fault: Literal["missing-scale", "scale-shape", None] = None
    #: The arrays that hold it in the file. The codes of a quantized tensor come first.
    arrays: tuple[Array, ...] = ()
    #: The bytes of an unsupported tensor that is of one of ggml's other types, such as Q4_K.
    ggml_blocks: Array | None = None
    producer: str | None = None
    rescaling: Rescaling | None = None
    #: The layer's input scale, if the file stores it inside the weight, as torchao does.
    input_scale: Array | None = None
    #: The exporter padded the rows and columns to a multiple of this. The true shape is not stored.
    padded_to: int = 1
    #: Whether it is a stack of experts stored as [experts, in, out], not [experts, out, in].
    input_first: bool = False
    #: The rows of each part of a fused layer, if the file has a tensor scale for each.
    fused_rows: tuple[int, ...] = ()
    #: Whether its file holds any quantized tensor.
    in_quantized_file: bool = False
    #: The index in `Checkpoint.archives` of the archive that holds it.
    member: int = 0
    step: int | None = None
    rank: int | None = None

    @property
    def numel(self) -> int:
        """The number of elements, or 0 if the shape is unknown."""
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def is_vector(self) -> bool:
        """Whether it has fewer than two axes, or is Megatron's stack of many norms or biases."""
        if len(self.shape or ()) < 2:
            return True
        maybe = "coder.layers." in self.name or "experts.experts." in self.name
        return maybe and _STACKED_VECTORS.search(self.name) is not None

    @property
    def file_size(self) -> Size:
        """The bytes that it takes in the checkpoint, including its scales."""
        return sum((copy.size for copy in self.copies), Size(self.nbytes))


def plain_tensor(name: str, array: Array) -> TensorInfo:
    """Describes an array that is not quantized."""
    view = view_of(name, array.shape)
    return TensorInfo(
        name, array.shape, array.dtype, "plain", view, array, (), array.nbytes, arrays=(array,)
    )


def conv1d_weights(tensors: Sequence[TensorInfo]) -> set[TensorInfo]:
    """Finds GPT-2's Conv1D weights, which are stored as [in, out].

    Other models use the same names for ordinary layers, so the length of a bias decides.
    """
    named = [t for t in tensors if t.name.endswith(_GPT2_LAYERS) and len(t.shape or ()) == 2]
    shapes = {tensor.name: tensor.shape for tensor in tensors} if named else {}
    transposed = any(
        shapes.get(t.name.removesuffix("weight") + "bias") == t.view.matrix[1:] != t.view.matrix[:1]
        for t in named
    )
    return set(named) if transposed else set()


@dataclass
class Checkpoint:
    """An opened checkpoint: its tensors, its files, and the findings from reading its headers."""

    label: str
    container: str
    tensors: list[TensorInfo]
    file_count: int
    file_bytes: int
    #: Every local file that was read, so that no output replaces one.
    inputs: list[Path]
    #: The key-value metadata of its files.
    metadata: dict[str, Any]
    findings: list[Finding]
    #: Each archive, after the prefix that the names of its tensors were given.
    archives: list[tuple[str, Archive]] = field(default_factory=list)
    #: The value of --stored-scale-layout, for files that do not record their scale layout.
    scale_layout: str | None = None

    @property
    def archive(self) -> Archive:
        """The archive of a checkpoint that holds one model, or else the first."""
        return self.archives[0][1]

    @property
    def family(self) -> Family:
        """What is particular to its model."""
        return family_in(self.archive)

    def confirm_unchanged(self) -> None:
        """Raises if a file changed while it was read. Call this before reporting any result."""
        for _, archive in self.archives:
            for file in archive.files:
                file.confirm_unchanged()
        confirm_no_lost_pages(self.label)


def model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the checkpoint's config.json, or an empty table if it has none."""
    return checkpoint.archive.configs.get("config.json", {})


def architectures(checkpoint: Checkpoint) -> str:
    """Returns the `architectures` of config.json as one string, for substring tests."""
    return str(model_config(checkpoint).get("architectures") or "")


def family_in(archive: Archive) -> Family:
    """Looks up the `model_type` in an archive's config.json, and that of its text model."""
    parts = archive.configs.get("config.json", {}), text_config(archive)
    return family_of(*(str(part["model_type"]) for part in parts if "model_type" in part))


def text_config(archive: Archive) -> dict[str, Any]:
    """Returns the settings of an archive's language model, wherever its configuration has them."""
    config = archive.configs.get("config.json") or archive.configs.get("params.json", {})
    inner = config.get("text_config")
    return config | inner if isinstance(inner, dict) else config
