"""What `groups=` must give: a call for each group, put together as docs/api.md says."""

import torch

from fpq_kernels import fake_quantize, quantize
from fpq_kernels.formats import parse_format
from support.tensors import assert_same_bits


def assert_holds_each_group(results, x, fmt, ends, *, columnwise=False, amax=None, **how):
    spec, starts = parse_format(fmt), [0, *ends[:-1]]
    given = [None] * len(ends) if amax is None else amax
    calls = [
        quantize(x[start:end], fmt, columnwise=columnwise, amax=own, backend="reference", **how)
        for start, end, own in zip(starts, ends, given, strict=True)
    ]
    transposed = columnwise and not fmt.startswith(("mxfp8", "mxfp6"))
    flipped = spec.block_cols == 128 and spec.block_rows == 1
    flipped &= how.get("scale_layout") == "padded"
    for name, actual, parts, axis in zip(
        ("data", "scale_inv", "amax"),
        results,
        zip(*calls, strict=True),
        (transposed, transposed != flipped, 0),
        strict=True,
    ):
        assert actual.dtype == parts[0].dtype
        axis = int(axis) if actual.dim() > 1 else 0
        actual, *parts = (t.view(torch.uint8) if t.itemsize == 1 else t for t in (actual, *parts))
        joined = torch.cat(parts, axis)
        used, spare = actual.tensor_split([joined.shape[axis]], axis)
        assert_same_bits(used, joined, f"{name} of {fmt} with {how} and groups {ends}")
        assert not spare.any(), name


def decoded_groups(x, fmt, ends, **how):
    """Each group decoded by a call of its own, and then zeros."""
    starts = [0, *ends[:-1]]
    parts = [
        fake_quantize(x[start:end], fmt, backend="reference", **how)
        for start, end in zip(starts, ends, strict=True)
    ]
    return torch.cat([*parts, torch.zeros_like(x[ends[-1] :])])
