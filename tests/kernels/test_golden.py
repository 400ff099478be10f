"""Bytes from Transformer Engine, gfloat and torchao."""

import pytest
import torch
from safetensors.torch import load_file

from fpq_kernels import quantize
from support.golden import FILES, MX, cases
from support.tensors import assert_same_bits, raw


def one_nan(codes, dtype):
    return codes.masked_fill(codes.view(dtype).float().isnan(), 0x7F)


@pytest.mark.parametrize("file", FILES)
def test_every_array_is_reproduced(conformance, backend, file):
    for case, x, variant, fields in cases(conformance, file):
        for field, expected in fields.items():
            columnwise = field.startswith("col_")
            name, _, layout = field.removeprefix("col_").partition("_")
            fmt = FILES[file](variant)
            if not columnwise:
                fmt = fmt.removesuffix(":rht")  # Transformer Engine rotates only the other copy
            data, scale, amax = quantize(
                x, fmt, columnwise=columnwise, scale_layout=layout or "compact", backend=backend
            )
            if name == "data" and "nonfinite" in file:
                expected = one_nan(expected, data.dtype)
            actual = {"data": data, "scale": scale, "amax": amax}[name]
            assert_same_bits(actual, expected, f"{case}/{variant}/{field}")


def test_torchao_rules_match_apart_from_its_fault_at_scale_byte_zero(conformance, backend):
    checked = 0
    for case, x, variant, fields in cases(conformance, "torchao_mx"):
        rule, element = variant.split("_")
        if rule == "rceil":
            continue
        data, scale, _ = quantize(x, f"{MX[element]}:{rule}", backend=backend)
        assert_same_bits(scale, fields["scale"], f"{case}/{variant}")
        sound = (fields["scale"] != 0).repeat_interleave(data.shape[1] // scale.shape[1], dim=1)
        assert_same_bits(raw(data)[sound], fields["data"][sound], f"{case}/{variant}")
        checked += int(sound.sum())
    assert checked > 50_000


@pytest.mark.parametrize("element", MX)
def test_casts_match_cuda_converters(conformance, backend, element):
    arrays = load_file(conformance / "golden" / "elements.safetensors")
    x, expected = arrays[f"{element}/x"], arrays[f"{element}/cast/data"]
    largest = {"e4m3": 448, "e5m2": 57344, "e2m3": 7.5, "e3m2": 28, "e2m1": 6}[element]
    # The floor rule keeps the scale at 1 up to the next power of two.
    reach = x.abs() < 2.0 ** torch.tensor(float(largest)).log2().ceil()
    pairs = torch.stack([x[reach], torch.full_like(x[reach], largest)], dim=1)
    data, scale, _ = quantize(pairs, f"{MX[element]}:floor", backend=backend)
    assert (raw(scale) == 127).all()
    assert_same_bits(raw(data)[:, 0] & (0xF if element == "e2m1" else 0xFF), expected[reach])
