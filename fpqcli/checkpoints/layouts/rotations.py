"""compressed-tensors' `transform_config`: matrices by which layers rotate their values as they run.

A weight holds the inverse of each. Where a rotation is folded into the weights on both sides, as
SpinQuant's are, the file need not have its matrix, and fpq does not compare the weights.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fpqcli.checkpoints.containers.archive import Array, Items, Loader, is_count
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.layouts.pool import Pool, table
from fpqcli.checkpoints.tensors import Rescaling, TensorInfo

_SIDES = ("input", "output")
_MOST_CHANNELS = 1 << 15


class _UnknownError(Exception):
    """The file does not give a rotation."""


def mark_rotations(pool: Pool, transforms: Mapping[str, Any]) -> None:
    """Gives each layer its rotations, and takes their matrices for bookkeeping."""
    schemes = {
        str(name): table(scheme) for name, scheme in table(transforms.get("config_groups")).items()
    }
    endings = tuple(f".{name}_{side}.weight" for name in schemes for side in _SIDES)
    matrices = [t for t in pool.tensors if t.values and t.name.endswith(endings)]
    for tensor in matrices:
        tensor.kind, tensor.values = "auxiliary", None
    linears = [
        t for t in pool.tensors if t.kind in ("plain", "quantized") and len(t.shape or ()) == 2
    ]
    try:
        found = {t: _rotations(t, schemes, matrices) for t in linears if "embed" not in t.name}
    except (_UnknownError, re.error):
        found = {}
    for tensor, rotations in found.items():
        tensor.rescaling = Rescaling("a rotation", rotations=rotations) if any(rotations) else None
    for tensor in () if any(map(any, found.values())) else pool.tensors:
        tensor.rescaling = Rescaling("a rotation") if tensor.copies else None


def _rotations(
    weight: TensorInfo, schemes: Mapping[str, Mapping[str, Any]], matrices: list[TensorInfo]
) -> tuple[Loader | None, Loader | None]:
    module, found = weight.name.removesuffix(".weight"), dict[str, Loader]()
    for name, scheme in schemes.items():
        uses = [table(use) for use in _listed(scheme.get("apply"))]
        uses = [
            u
            for u in uses
            if _covers(u.get("targets"), module) and not _covers(u.get("ignore"), module)
        ]
        sides = {str(use.get("location")).removeprefix("weight_") for use in uses}
        running = {use["location"]: use for use in uses if use.get("location") in _SIDES}
        if (
            sides - running.keys()
            or running.keys() & found.keys()
            or (uses and scheme.get("randomize"))
        ):
            raise _UnknownError
        for side, use in running.items():
            width = weight.view.matrix[side == "input"]
            size = (
                scheme["head_dim"]
                if is_count(scheme.get("head_dim")) and scheme["head_dim"]
                else width
            )
            # Layers of one width share a matrix, which the file holds once.
            own = [
                t
                for t in matrices
                if f".{name}_" in t.name and t.shape == (size, size) and t.dtype in HIGH_PRECISION
            ]
            stored = min(
                own, key=lambda t: t.name != f"{module}.{name}_{side}.weight", default=None
            )
            is_sylvester = scheme.get("type") == "hadamard" and size & (size - 1) == 0
            if width % size or size > _MOST_CHANNELS or not (stored or is_sylvester):
                raise _UnknownError
            is_orthogonal = "hadamard" in str(scheme.get("type"))
            found[side] = partial(
                _matrix,
                stored.arrays[0] if stored else None,
                size,
                is_orthogonal,
                bool(use.get("inverse")),
            )
    return found.get("input"), found.get("output")


def _matrix(stored: Array | None, size: int, is_hadamard: bool, is_inverse: bool) -> Items:
    n = np.arange(size)
    matrix = stored.floats() if stored else (-1.0) ** np.bitwise_count(n[:, None] & n)
    if is_hadamard:
        return np.asarray((matrix.T if is_inverse else matrix) / np.sqrt(size), np.float32)
    return matrix  # Any other is stored as it is applied.


def _covers(targets: object, module: str) -> bool:
    texts = map(str, _listed(targets))
    return any(
        re.match(t[3:], module) if t.startswith("re:") else t in ("Linear", module) for t in texts
    )


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value] * isinstance(value, str)
