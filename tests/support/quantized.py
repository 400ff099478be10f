"""Stand-ins for Transformer Engine's quantized tensors, which need a GPU to install.

Each has the attributes of the storage class in its release 2.21, holds random codes, and has
garbage in the padding of its scales. The values are decoded by ml_dtypes.
"""

import enum
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import torch
from torchao.prototype.mx_formats.utils import to_blocked

DType = enum.IntEnum("DType", {"kFloat8E4M3": 7, "kFloat8E5M2": 8, "kFloat8UE5M3": 11})
ROWS, COLS = 96, 160
SIGNS = 0b0110_0001_1110_1011
GARBAGE = 0x77


def _padded(scales, multiples, fill=GARBAGE):
    spare = [(0, -size % multiple) for size, multiple in zip(scales.shape, multiples, strict=True)]
    return torch.from_numpy(np.pad(scales, spare, constant_values=fill))


def _spread(scales, block, shape):
    return np.repeat(np.repeat(scales, block[0], 0), block[1], 1)[: shape[0], : shape[1]]


def _fp8(shape, random, dtype=ml_dtypes.float8_e4m3fn):
    values = (random.standard_normal(shape) * 50).astype(dtype)
    return torch.from_numpy(values.view(np.uint8)), values.astype(np.float64)


def _holding(columnwise, data, scales, **attributes):
    own, other = ("columnwise", "rowwise")[:: 1 if columnwise else -1]
    buffers = {f"_{own}_data": data, f"_{own}_scale_inv": scales}
    empty = {f"_{other}_data": None, f"_{other}_scale_inv": None}
    return SimpleNamespace(**buffers, **empty, **attributes)


def mxfp8(columnwise=False, swizzled=False):
    """The tensor, its values, and the scale of each block."""
    random = np.random.default_rng(0)
    data, values = _fp8((ROWS, COLS), random, ml_dtypes.float8_e5m2)
    block = (32, 1) if columnwise else (1, 32)
    exponents = random.integers(110, 125, (ROWS // block[0], COLS // block[1]), np.uint8)
    stored = _padded(exponents, (4, 128) if columnwise else (128, 4))
    if swizzled:
        stored = to_blocked(stored.T if columnwise else stored).view(stored.shape)
    about = {"_fp8_dtype": DType.kFloat8E5M2, "_with_gemm_swizzled_scales": swizzled}
    scales = 2.0 ** (exponents - 127.0)
    x = _holding(columnwise, data, stored, **about)
    return x, values * _spread(scales, block, values.shape), scales


def nvfp4(columnwise=False, rht=False, bound=0, wide=False, amax=3.0):
    random = np.random.default_rng(1)
    shape = (COLS, ROWS) if columnwise else (ROWS, COLS)
    codes = random.integers(0, 16, shape, np.uint8)
    stored = random.integers(0x20, 0x70, (shape[0], shape[1] // 16), np.uint8)
    if wide:  # UE5M3 has fp16's exponent.
        scales = (stored.astype(np.uint16) << 7).view(np.float16).astype(np.float64)
    else:
        scales = stored.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    if amax is not None:
        amax = torch.tensor(amax).reshape(-1)
        scales *= amax.numpy()[:, None] / (6 * (bound or (114688 if wide else 448)))
    values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * _spread(
        scales, (1, 16), shape
    )
    if rht:
        n = np.arange(16)
        hadamard = (-1.0) ** np.bitwise_count(n[:, None] & n) / 4
        values = (values.reshape(-1, 16) @ hadamard * (-1.0) ** (SIGNS >> n & 1)).reshape(shape)
    x = _holding(
        columnwise,
        torch.from_numpy(codes[:, 0::2] | codes[:, 1::2] << 4),
        _padded(stored, (128, 4)),
        _fp4_dtype=10,
        _amax_rowwise=None if columnwise else amax,
        _amax_columnwise=amax if columnwise else None,
        _nvfp4_e4m3_max=bound,
        _scale_dtype=DType.kFloat8UE5M3 if wide else DType.kFloat8E4M3,
        _quantizer=SimpleNamespace(
            with_rht=rht,
            rht_matrix_random_sign_mask_t=SIGNS,
            disable_second_level_scale=amax is None,
        ),
    )
    return x, values.T if columnwise else values, scales


def blockwise(columnwise=False, tiles=False):
    random = np.random.default_rng(2)
    shape = (COLS, ROWS + 2) if columnwise else (ROWS + 2, COLS)
    data, values = _fp8(shape, random)
    block = (128 if tiles else 1, 128)
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    scales = random.uniform(0.01, 1, grid).astype(np.float32)
    stored = _padded(scales if tiles else scales.T, (1, 4), 1e9)
    x = _holding(columnwise, data, stored, _fp8_dtype=DType.kFloat8E4M3, _is_2D_scaled=tiles)
    values = values * _spread(scales, block, shape)
    return x, values.T if columnwise else values, scales


def float8(columnwise=False):
    data, values = _fp8((ROWS, COLS), np.random.default_rng(3))
    x = SimpleNamespace(
        _data=None if columnwise else data,
        _transpose=data.T.contiguous(),
        _transpose_invalid=not columnwise,
        _scale_inv=torch.tensor([0.25]),
        _fp8_dtype=DType.kFloat8E4M3,
    )
    return x, values / 4, np.array([0.25])


TRANSFORMER_ENGINE = {
    "mxfp8": mxfp8,
    "mxfp8 columnwise": lambda: mxfp8(True),
    "mxfp8 swizzled": lambda: mxfp8(False, True),
    "mxfp8 columnwise swizzled": lambda: mxfp8(True, True),
    "nvfp4": nvfp4,
    "nvfp4 columnwise rht": lambda: nvfp4(True, rht=True),
    "nvfp4 4over6": lambda: nvfp4(bound=256),
    "nvfp4 ue5m3": lambda: nvfp4(wide=True),
    "nvfp4 one level": lambda: nvfp4(amax=None),
    "nvfp4 rowscaled": lambda: nvfp4(amax=[1.0 + n for n in range(ROWS)]),
    "1x128": blockwise,
    "1x128 columnwise": lambda: blockwise(True),
    "128x128": lambda: blockwise(tiles=True),
    "128x128 columnwise": lambda: blockwise(True, True),
    "float8": float8,
    "float8 transpose": lambda: float8(True),
}
