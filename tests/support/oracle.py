"""MXFP8, NVFP4 and the metrics in numpy and ml_dtypes, sharing no code with fpq."""

import math

import ml_dtypes
import numpy as np

F = np.float32


def cast(y, dtype):
    limit = float(ml_dtypes.finfo(dtype).max)
    return np.clip(y, -limit, limit).astype(dtype).astype(F)


def quantized_blocks(x, fmt, amax=None):
    """(values, decoded values, whole scale, scaled values) of each block of a matrix."""
    x = np.asarray(x, F)
    amax = F(np.abs(x).max() if amax is None else amax)
    width = 16 if fmt == "nvfp4" else 32
    for row in x:
        for start in range(0, len(row), width):
            block = row[start : start + width]
            top = np.abs(block).max()
            with np.errstate(all="ignore"):
                if fmt == "nvfp4":
                    g = F(2688) / amax if amax else F(1)
                    s = cast(top * (g * F(1 / 6)), ml_dtypes.float8_e4m3fn)
                    y = block * min(1 / (s * (1 / g)), np.finfo(F).max)
                    scale = (s * amax) * F(1 / 2688)
                    q = cast(y, ml_dtypes.float4_e2m1fn) * scale
                else:
                    exponent = max(-127, math.ceil(math.log2(float(top) / 448))) if top else -127
                    scale = F(2.0**exponent)
                    y = block / scale
                    q = cast(y, ml_dtypes.float8_e4m3fn) * scale
            yield block.astype(float), q.astype(float), float(scale), y


def decoded(x, fmt):
    return np.concatenate([q for _, q, _, _ in quantized_blocks(x, fmt)]).reshape(np.shape(x))


def metrics(matrices, fmt, amax=None):
    """Scale and error metrics, pooled over the matrices."""
    blocks = [block for x in matrices for block in quantized_blocks(x, fmt, amax)]
    x, q = (np.concatenate([block[n] for block in blocks]) for n in (0, 1))
    scales = np.array([scale for _, b, scale, _ in blocks if b.any()])
    ratios = [((a - b) ** 2).sum() / (a**2).sum() for a, b, _, _ in blocks if a.any()]
    threshold = 7 if fmt == "nvfp4" else 464
    return {
        "block_count": len(blocks),
        "zero_blocks": len(blocks) - len(scales),
        "flushed_blocks": sum(a.any() and not b.any() for a, b, _, _ in blocks),
        "scale_inv_min": scales.min(),
        "scale_inv_max": scales.max(),
        "scale_inv_mean": scales.mean(),
        "scale_inv_std": scales.std(),
        "scale_log2_std": np.log2(scales).std(),
        "mse": ((x - q) ** 2).mean(),
        "sqnr_db": sqnr_db(x, q),
        "block_sqnr_db": -10 * np.log10(np.mean(ratios)),
        "max_abs_error": np.abs(x - q).max(),
        "cosine": x @ q / np.linalg.norm(x) / np.linalg.norm(q),
        "gain": x @ q / (x @ x),
        "underflow_pct": 100 * ((x != 0) & (q == 0)).mean(),
        "overflow_pct": 100 * sum((abs(y) > threshold).sum() for *_, s, y in blocks if s) / len(x),
    }


def value_metrics(values):
    x = np.asarray(values, float).ravel()
    return {
        "min": x.min(),
        "max": x.max(),
        "mean": x.mean(),
        "std": x.std(),
        "amax": np.abs(x).max(),
        "l1_norm": np.abs(x).sum(),
        "l2_norm": np.linalg.norm(x),
        "dynamic_range": np.log2(np.abs(x).max() / np.abs(x[x != 0]).min()),
        "kurtosis": (((x - x.mean()) / x.std()) ** 4).mean(),
    }


def sqnr_db(x, q):
    x, q = np.asarray(x, float), np.asarray(q, float)
    return 10 * np.log10((x**2).sum() / ((x - q) ** 2).sum())
