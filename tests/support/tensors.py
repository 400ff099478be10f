"""Hard inputs, and exact comparison of tensors."""

from dataclasses import asdict
from itertools import combinations

import pytest
import torch

from fpq_kernels.formats import FAMILIES, FormatError, parse_format

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

#: Between them, every option and every code path.
FORMATS = (
    "mxfp8",
    "mxfp8:e5m2",
    "mxfp8:floor",
    "mxfp8:e5m2:even:2d",
    "mxfp6",
    "mxfp6:e3m2:ceil",
    "mxfp4",
    "mxfp4:floor",
    "nvfp4",
    "nvfp4:2d",
    "nvfp4:1x32",
    "nvfp4:rowscaled",
    "nvfp4:rht",
    "nvfp4:sr",
    "nvfp4:2d:rht:sr",
    "nvfp4:1x32:rht",
    "nvfp4:4over6",
    "nvfp4:4over6:mse:448:2d",
    "nvfp4:4over6:1x32:rowscaled",
    "nvfp4:2d:ue5m3",
    "mxfp8:rht:sr",
    "mxfp6:e3m2:floor:sr",
    "fp8",
    "fp8:e5m2:pow2",
    "fp8:row",
    "fp8:pow2:1x128",
    "fp8:128x128",
)


def every_format():
    names = set()
    for name, family in FAMILIES.items():
        words = [option.name for option in family.options if option.changes]
        for count in range(len(words) + 1):
            for chosen in combinations(words, count):
                try:
                    names.add(parse_format(":".join((name, *chosen))).name)
                except FormatError:
                    continue
    return sorted(names)


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


KINDS = ("gauss", "outliers", "rows", "any bits", "ties", "sparse", "tiny", "huge", "nonfinite")


def hard_tensor(kind, shape, dtype, seed):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(shape, generator=random)
    chance = torch.rand(shape, generator=random)
    info = torch.finfo(dtype)
    if kind == "outliers":
        x = torch.where(chance < 0.002, x * 3000, x * 0.01)
    elif kind == "rows":
        x = x * 10 ** (torch.rand((*shape[:-1], 1), generator=random) * 70 - 35).reshape(
            (*shape[:-1], 1) if shape else ()
        )
    elif kind == "any bits":
        raw = torch.randint(-(2**31), 2**31, shape, generator=random)
        x = raw.int().view(torch.float32) if dtype is torch.float32 else raw.short().view(dtype)
        x = x.float().nan_to_num(0.0)
    elif kind == "ties":
        x = torch.randint(-24, 25, shape, generator=random) / 4
    elif kind == "sparse":
        x = torch.where(chance < 0.03, x, x * 0)
    elif kind == "tiny":
        x = x * (info.smallest_normal * 4)
    elif kind == "huge":
        x = x * (info.max / 2)
    x = x.clamp(-info.max, info.max)
    if kind == "nonfinite":
        x = x.masked_fill(chance < 0.01, torch.nan).masked_fill(chance > 0.999, -torch.inf)
    return x.to(dtype)


def raw(x):
    """The bits of a tensor, with every NaN made the same."""
    if x.dtype.itemsize == 1:
        return x.view(torch.uint8)
    x = torch.where(x.isnan(), torch.nan, x).contiguous()
    return x.view(torch.int32 if x.dtype.itemsize == 4 else torch.int16)


def assert_same_bits(actual, expected, label=""):
    assert actual.shape == expected.shape, label
    wrong = (raw(actual.cpu()) != raw(expected.cpu())).nonzero()
    assert len(wrong) == 0, f"{label}: {len(wrong)} differ, first at {wrong[0].tolist()}"


def assert_same_measurement(actual, expected):
    """Counts exactly, and sums to 1e-6."""
    for (name, a), b in zip(asdict(actual).items(), asdict(expected).values(), strict=True):
        if isinstance(b, float):
            slack = {"sqnr_db": 1e-5, "block_sqnr_db": 1e-5, "scale_log2_std": 1e-6}.get(name, 0)
            if name == "scale_inv_std":
                slack = 1e-7 * expected.scale_inv_mean
            assert a == pytest.approx(b, rel=1e-6, abs=slack), name
        else:
            assert a == b, name
