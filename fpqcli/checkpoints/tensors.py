"""Logical tensors: what a checkpoint holds, whichever way it is stored."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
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
from fpqcli.checkpoints.stored import Size, Stored
from fpqcli.findings import Finding
from fpqcli.runtime.lost_pages import confirm_no_lost_pages

_STACK = re.compile(r"expert|_exps\b|moe|switch_mlp|(^|[./_])(weight|w[0-9]*)$", re.IGNORECASE)
_ACTIVATION = re.compile(r"(in|out)puts?$|(^|[./_])(acts?|activations?|hidden(_states)?)$", re.I)
_GPT2_LAYERS = ("c_attn.weight", "q_attn.weight", "c_fc.weight", "c_proj.weight")


class View(NamedTuple):
    """A tensor as `parts` matrices, each quantized by itself."""

    parts: int
    matrix: Pair


def view_of(name: str, shape: Shape) -> View:
    if len(shape) < 3:
        return _one_matrix(shape)
    if shape[-1] < 16:
        return View(1, (shape[0], math.prod(shape[1:])))  # a convolution
    if len(shape) == 3 and _STACK.search(name) and not _ACTIVATION.search(name):
        return View(shape[0], (shape[1], shape[2]))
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
        items = gathered(lambda rows: self.load()[rows], *window)
        if self.dtype == "float64":
            return HostMatrix(to_float32(items, self.dtype), "float32")
        return HostMatrix(items, self.dtype)


def planes_of(array: Array, view: View) -> Callable[[int], Plane]:
    shape = (view.parts, *view.matrix)
    copy = costly(lambda: np.ascontiguousarray(array.load()).reshape(shape))

    def stack() -> Items:
        items = array.load()
        is_view = items.flags.c_contiguous or items.shape in (shape, view.matrix)
        return items.reshape(shape) if is_view else copy()

    return lambda part: Plane(array.dtype, lambda: stack()[part])


@dataclass(frozen=True, slots=True)
class Rescaling:
    """How the exporter changed a weight before quantizing it. With neither field, it is lost."""

    what: str
    #: Multiply the decoded columns by this.
    factors: Array | None = None
    #: Or by this norm's weight over the same in the original.
    norm: str | None = None


@dataclass(slots=True, eq=False)
class TensorInfo:
    name: str
    #: None if an unsupported layout hides it.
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
    #: It is unsupported because it is broken: fpq knows its layout.
    fault: Literal["missing-scale", "scale-shape", None] = None
    #: What it is made of in the file, with any codes first.
    arrays: tuple[Array, ...] = ()
    producer: str | None = None
    rescaling: Rescaling | None = None
    #: Where that is a field of the weight, and no tensor of its own.
    input_scale: Array | None = None
    #: The exporter padded its rows and columns to a multiple of this, and did not say from what.
    padded_to: int = 1
    #: A stack of experts as [experts, in, out], the transpose of the usual.
    input_first: bool = False
    #: Whether its file holds any quantized tensor.
    in_quantized_file: bool = False
    #: Which of the checkpoint's archives holds it.
    member: int = 0
    step: int | None = None
    rank: int | None = None

    @property
    def numel(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)

    @property
    def file_size(self) -> Size:
        return sum((copy.size for copy in self.copies), Size(self.nbytes))


def plain_tensor(name: str, array: Array) -> TensorInfo:
    view = view_of(name, array.shape)
    return TensorInfo(
        name, array.shape, array.dtype, "plain", view, array, (), array.nbytes, arrays=(array,)
    )


def conv1d_weights(tensors: Sequence[TensorInfo]) -> set[TensorInfo]:
    """GPT-2's, which are [in, out]. Other models reuse its names: a bias tells them apart."""
    named = [t for t in tensors if t.name.endswith(_GPT2_LAYERS) and len(t.shape or ()) == 2]
    shapes = {tensor.name: tensor.shape for tensor in tensors} if named else {}
    transposed = any(
        shapes.get(t.name.removesuffix("weight") + "bias") == t.view.matrix[1:] != t.view.matrix[:1]
        for t in named
    )
    return set(named) if transposed else set()


@dataclass
class Checkpoint:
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
    #: Each with the start of the names of its tensors.
    archives: list[tuple[str, Archive]] = field(default_factory=list)
    #: What the user said about scales whose file does not say.
    scale_layout: str | None = None

    def confirm_unchanged(self) -> None:
        """Nothing that was read from its files can be trusted until this has passed."""
        for _, archive in self.archives:
            for file in archive.files:
                file.confirm_unchanged()
        confirm_no_lost_pages(self.label)


def model_config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.archives[0][1].configs.get("config.json", {})


def architectures(checkpoint: Checkpoint) -> str:
    """The classes that transformers loads it as, to search in."""
    return str(model_config(checkpoint).get("architectures") or "")
