"""The input range that a checkpoint's stored input scales give each quantized layer."""

from typing import NamedTuple

import numpy as np

from fpq_kernels.internal import E2M1, E4M3, Format, parse_format
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.scale_names import input_owner
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo


class InputScale(NamedTuple):
    """How a layer's inputs are quantized with a scale that was calibrated."""

    #: The tensor that holds the scale.
    name: str
    format: Format
    #: The largest magnitude that is not clipped. A stack may have one for each expert.
    ranges: tuple[float, ...]
    #: Whether the file holds the reciprocal, as compressed-tensors does for NVFP4.
    is_divisor: bool = False

    @property
    def amax(self) -> float:
        """The widest of the ranges."""
        return max(self.ranges)


def input_scales(checkpoint: Checkpoint) -> dict[TensorInfo, InputScale]:
    """Reads the input scale of each quantized weight that has one that is finite and above zero."""
    weights = {t.name.removesuffix(".weight"): t for t in checkpoint.tensors if t.copies}
    held = [(t, t.name, t.input_scale) for t in weights.values() if t.input_scale]
    for tensor in checkpoint.tensors if weights else ():
        if tensor.kind == "auxiliary" and (owner := weights.get(input_owner(tensor.name) or "")):
            held.append((owner, tensor.name, tensor.arrays[0]))
    # ModelOpt's W4A8 has FP4 weights and FP8 inputs under the names of W4A4.
    eight_bit = ["W4A8" in str(archive.configs) for _, archive in checkpoint.archives]
    found = {}
    for owner, name, array in held:
        if array.dtype not in HIGH_PRECISION or not array.numel or owner.producer == "mlx":
            continue
        values = array.floats().ravel().tolist()
        if not all(0 < value < np.inf for value in values):
            continue
        two_level = owner.copies[0].format.rule == "two_level" and not eight_bit[owner.member]
        reach, is_divisor = E4M3.max * (E2M1.max if two_level else 1), "global" in name[-20:]
        ranges = tuple(reach / value if is_divisor else reach * value for value in values)
        fmt = parse_format("nvfp4" if two_level else "fp8")
        found[owner] = InputScale(name, fmt, ranges, is_divisor)
    return found
