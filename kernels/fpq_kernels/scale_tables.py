"""The value of each scale byte, and of the tensor scale, without torch."""

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.elements import E4M3, FLOAT32_MAX, UE5M3
from fpq_kernels.formats import Format

E4M3_VALUES = np.array([s * E4M3.value(code) for s in (1, -1) for code in range(128)], np.float32)
UE5M3_VALUES = np.array([UE5M3.value(code) for code in range(256)], np.float32)
E8M0_VALUES = np.append(np.exp2(np.arange(-127, 128.0)), np.nan).astype(np.float32)


def scale_table(fmt: Format, amax: NDArray[np.float32] | None) -> NDArray[np.float32]:
    """The whole multiplier from code to value, by scale byte. `amax` has one value."""
    if amax is None:
        return E8M0_VALUES
    return two_level(fmt, E4M3_VALUES if fmt.scale_element is E4M3 else UE5M3_VALUES, amax[0])


def tensor_scale(fmt: Format, amax: NDArray[np.float32] | None) -> float | None:
    """The fp32 scale that every block shares, if there is one."""
    if amax is None or not fmt.has_one_amax:
        return None
    if fmt.rule == "two_level":
        return float(two_level(fmt, np.ones(1, np.float32), amax[0])[0])
    if amax[0] == 0:
        return 1.0
    with np.errstate(over="ignore"):
        encode = np.minimum(np.float32(fmt.element.max) / amax, np.float32(FLOAT32_MAX))
    if fmt.rule == "pow2":
        encode = (encode.view(np.uint32) & 0x7F800000).view(np.float32)
    return float(1 / encode[0])


def two_level(
    fmt: Format, scales: NDArray[np.float32], amax: np.float32 | NDArray[np.float32]
) -> NDArray[np.float32]:
    """Multiplies block scales by the tensor scale of `amax`, in Transformer Engine's order."""
    headroom = np.where(amax > 2.0**100, np.float32(2**20), np.float32(1))
    per_range = 1 / np.float32(fmt.element.max * fmt.scale_max)
    return np.asarray(((scales * (amax / headroom)) * per_range) * headroom)
