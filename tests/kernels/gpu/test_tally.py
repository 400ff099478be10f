"""`measure`, `describe` and `amax` give the reference's counts, and its sums to 1e-6."""

from dataclasses import asdict
from itertools import chain

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import measure, measure_blocks, measure_many, quantize
from fpq_kernels.formats import parse_format
from fpq_kernels.gpu import plans
from fpq_kernels.gpu.backend import TritonBackend
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from fpq_kernels.reference import codec
from fpq_kernels.reference.backend import ReferenceBackend
from fpq_kernels.stored import StoredMatrix
from fpq_kernels.survey import Cells
from gpu.agreement import assert_same_sums, restrided
from gpu.chips import LISTED, TARGETS, on
from support.quantized import TRANSFORMER_ENGINE
from support.stored import STORED_FORMATS, random_stored
from support.tensors import KINDS, assert_same_bits, assert_same_measurement, gaussian, hard_tensor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
#: Values that the fp32 kernels measure by themselves.
ORDINARY = ("gauss", "outliers", "sparse", "ties")


@on(
    "fmt",
    [(target, fmt) for target in (90, 100) for fmt in ("mxfp8", "nvfp4")],
    exhaustive=[(target, fmt) for target in TARGETS for fmt in ("mxfp8", "nvfp4")],
)
def test_ordinary_values(device, fmt):
    for kind in ORDINARY:
        assert_same_sums(hard_tensor(kind, (70, 160), BF16, 1).to(device), fmt)


@on(
    "fmt dtype columnwise strides shape",
    [(90, "mxfp8", BF16, False, "dense", (68, 160))],
    exhaustive=[
        (100, "nvfp4", BF16, False, "window", (67, 144)),
        (89, "mxfp8:e5m2:floor", FP32, True, "dense", (176, 68)),
        (120, "nvfp4:2d", FP32, True, "dense", (144, 68)),
        (80, "mxfp4:floor", FP16, False, "gaps", (19, 131)),
    ],
)
def test_hard_values_in_any_orientation(device, fmt, dtype, columnwise, strides, shape):
    for kind in KINDS:
        x = restrided(hard_tensor(kind, shape, dtype, 2), strides, device)
        assert_same_sums(x, fmt, columnwise=columnwise)


@on("", [(90,)])
def test_tiles_along_rows(device):
    for kind in ORDINARY:
        assert_same_sums(hard_tensor(kind, (70, 144), FP16, 3).to(device), "nvfp4:2d")


@on("fmt", [(90, "mxfp8"), (100, "nvfp4")])
def test_any_magnitude(device, fmt):
    x = gaussian(8, 64)
    for exponent in (-130, -100, -70, -62, -56, -52, -48, 0, 56, 60, 62, 64, 100, 125):
        assert_same_sums((x * 2.0**exponent).to(device, BF16), fmt)


@on("", [(90,)])
def test_an_error_too_small_for_fp32_is_not_taken_for_none(device):
    for large, small in ((1.0, 1e-30), (1.0, 1e-21), (1e15, 1e-10), (1.0, 0.0)):
        x = torch.full((4, 64), 2.0 ** round(np.log2(large)), dtype=BF16)
        x[:, 1] = small
        assert_same_sums(x.to(device), "mxfp8")


@on("", [(100,)])
def test_a_given_amax_that_clips_or_flushes(device):
    x = hard_tensor("outliers", (20, 64), BF16, 4).to(device)
    for amax in (0.0, 1e-42, 1e-30, 1e-20, 0.37, 1e4, 1e30, 3e38):
        assert_same_sums(x, "nvfp4", amax=amax)


@on("", [(90,)])
def test_zeros_and_empty_shapes(device):
    for shape in ((4, 64), (1, 1), (0, 32), (32, 0), ()):
        assert_same_sums(torch.zeros(shape, dtype=BF16, device=device), "mxfp8")


@on(
    "fmt columnwise",
    [(90, "nvfp4:2d:rht:sr", True)],
    exhaustive=[
        (89, "fp8:row", True),
        *LISTED,
        (100, "nvfp4:rowscaled", False),
        (90, "nvfp4:4over6:1x32", True),
        (90, "nvfp4:4over6:2d", False),
    ],
)
def test_every_listed_format(device, fmt, columnwise):
    for kind in KINDS:
        x = hard_tensor(kind, (144, 160), BF16, 8).to(device)
        assert_same_sums(x, fmt, columnwise=columnwise, seed=5)


@on("", [(90,)])
def test_programs_that_take_several_tiles_of_which_some_need_care(device, monkeypatch):
    monkeypatch.setattr(plans, "SUMMING_PROGRAMS", 3)
    monkeypatch.setattr(plans, "CAREFUL_PROGRAMS", 2)
    x = hard_tensor("outliers", (328, 272), BF16, 9)
    x[5, 5], x[200:203] = torch.nan, x[200:203] * 1e-25
    for fmt in ("mxfp8", "nvfp4"):
        assert_same_sums(x.to(device), fmt)
    assert_same_values(x.to(device))


@on("", [(90,)])
def test_measure_many_mixes_shapes_and_formats(device):
    tensors = [gaussian(*shape, dtype=BF16) for shape in ((8, 64), (0, 32), (2, 3, 128))] * 4
    formats = ["mxfp8", "nvfp4"]
    found = measure_many([x.to(device) for x in tensors], formats, backend="triton")
    expected = measure_many(tensors, formats, backend="reference")
    for actual, wanted in zip(chain(*found), chain(*expected), strict=True):
        assert_same_measurement(actual, wanted)


def assert_same_values(x):
    actual, expected = TritonBackend(x.device).describe(x), ReferenceBackend().describe(x.cpu())
    found, wanted = asdict(actual), asdict(expected)
    moments, spread = wanted.pop("moments"), expected.moments
    assert found.pop("moments") == {
        "count": x.numel(),
        "mean": pytest.approx(spread.mean, rel=1e-9, abs=1e-12 * expected.amax),
        "m2": pytest.approx(moments["m2"], rel=1e-9, abs=0),
        "m3": pytest.approx(moments["m3"], rel=1e-9, abs=1e-9 * spread.m2 * expected.amax),
        "m4": pytest.approx(moments["m4"], rel=1e-9, abs=0),
    }
    assert found == {**wanted, "l1": pytest.approx(expected.l1, rel=1e-9, abs=0)}
    recipe = Recipe(parse_format("nvfp4"))
    assert TritonBackend(x.device).amax(x, recipe).tolist() == [expected.amax]


@on(
    "dtype strides shape",
    [(90, BF16, "dense", (70, 144))],
    exhaustive=[
        *((target, BF16, "dense", (70, 144)) for target in TARGETS),
        (90, FP32, "transposed", (144, 70)),
        (120, FP16, "gaps", (131, 19)),
    ],
)
def test_describe_and_amax(device, dtype, strides, shape):
    for kind in KINDS:
        assert_same_values(restrided(hard_tensor(kind, shape, dtype, 6), strides, device))


@on("", [(90,)])
def test_describe_loses_nothing_to_an_offset_or_a_leading_outlier(device):
    x = gaussian(96, 144).to(device)
    assert_same_values(x + 1e6)
    assert_same_values(x.abs() + 1)
    assert_same_values(-x.abs() - 1)
    assert_same_values(torch.full_like(x, 0.1))
    for first in (1e20, torch.nan):
        x[0, 0] = first
        assert_same_values(x)


@on(
    "fmt columnwise",
    [(90, "nvfp4:2d:rht:sr", True)],
    exhaustive=[
        (89, "fp8:row", True),
        (90, "mxfp8", True),
        (100, "nvfp4", False),
        (80, "fp8", False),
        (90, "fp8:128x128", False),
    ],
)
def test_single_blocks_their_map_and_the_worst(device, fmt, columnwise, monkeypatch):
    x, how = hard_tensor("nonfinite", (144, 160), BF16, 7), {"columnwise": columnwise, "seed": 3}
    monkeypatch.setattr(TritonBackend, "max_items", 128 * 160)  # Two bands.
    actual = measure_blocks(x.to(device), fmt, backend="triton", **how)
    assert_same_blocks(actual, measure_blocks(x, fmt, backend="reference", **how))
    asked = Recipe(parse_format(fmt), **how), Cells((5, 3), (2, 1)), 4
    found = TritonBackend(device).survey_blocks(x.to(device), *asked)
    expected = ReferenceBackend().survey_blocks(x, *asked)
    assert found.indices.tolist() == expected.indices.tolist()
    np.testing.assert_allclose(found.largest, expected.largest, rtol=1e-9)


def assert_same_blocks(actual, expected):
    for name in ("scale_inv", "scale_code", "amax", "codes", "dequantized"):
        if getattr(expected, name) is not None:
            assert_same_bits(getattr(actual, name), getattr(expected, name), name)
    torch.testing.assert_close(actual.mse, expected.mse, rtol=1e-9, atol=0)


@on(
    "index",
    [(90, 0)],
    exhaustive=[(100, 5), *((TARGETS[n % 5], n) for n in range(len(STORED_FORMATS)))],
)
def test_any_stored_codes_and_scales(device, index):
    fmt, shape = STORED_FORMATS[index], (70, 147)
    backend, reference = TritonBackend(device), ReferenceBackend()
    for seed, columnwise in ((4, False), (2, False), (3, True)):
        recipe = random_stored(fmt, shape, columnwise, seed)
        decoded = reference.decode(recipe).contiguous()
        assert_same_bits(backend.decode(recipe), decoded)
        x = decoded if recipe.alone else hard_tensor("sparse", shape, FP32, seed)
        found, expected = backend.measure(x.to(device), recipe), reference.measure(x, recipe)
        if fmt.is_one_block:
            expected = expected.as_one_block()
        assert_same_measurement(summarize(found), summarize(expected))


@on("kind", [(90, "nvfp4")], exhaustive=[(90, kind) for kind in TRANSFORMER_ENGINE])
def test_a_tensor_of_transformer_engine_stays_on_its_device(device, kind):
    x, values, _ = TRANSFORMER_ENGINE[kind]()
    original = torch.from_numpy(values * 1.1).float()
    expected = measure(x, backend="cpu"), measure(x, original=original, backend="cpu")
    vars(x).update({k: v.to(device) for k, v in vars(x).items() if isinstance(v, torch.Tensor)})
    assert_same_measurement(measure(x, backend="triton"), expected[0])
    assert_same_measurement(measure(x, original=original.to(device), backend="triton"), expected[1])


@pytest.mark.parametrize("fmt", ["nvfp4:rht:sr", "nvfp4:rowscaled", "fp8", "fp8:128x128"])
@pytest.mark.parametrize("columnwise", [False, True])
def test_the_reference_takes_a_large_band_in_parts(executor, fmt, columnwise, monkeypatch):
    executor(75)
    x = hard_tensor("outliers", (272, 288), BF16, 7)
    how = {"columnwise": columnwise, "seed": 3}
    expected = measure_blocks(x, fmt, backend="reference", **how)
    whole = measure(x, fmt, backend="reference", **how)
    monkeypatch.setattr(ReferenceBackend, "max_items", 128 * 288)
    sizes, quantize_part = [], codec.quantize
    monkeypatch.setattr(
        codec,
        "quantize",
        lambda part, *more: sizes.append(part.numel()) or quantize_part(part, *more),
    )
    assert_same_measurement(measure(x, fmt, backend="triton", **how), whole)
    actual = measure_blocks(x, fmt, backend="triton", **how)
    assert_same_blocks(actual, expected)
    assert 0 < max(sizes) <= 128 * 288


@pytest.mark.parametrize("columnwise", [False, True])
def test_a_stored_tensor_is_read_in_parts_from_its_place_in_the_whole(
    executor, columnwise, monkeypatch
):
    executor(75)
    x = gaussian(640, 640)
    data, scale_inv, _ = quantize(x * 1.1, "fp8:1x128", columnwise=columnwise, backend="reference")
    codes, scales = data.view(torch.uint8).numpy(), scale_inv.numpy()

    def source(window):
        rows, cols = window[::-1] if columnwise else window
        part = codes[rows, cols]
        return StoredMatrix(part, part.shape[1], scales[rows, cols.start // 128 : cols.stop // 128])

    window = slice(128, 512), slice(256, 640)
    recipe = Recipe(parse_format("fp8:1x128"), columnwise, source=source).for_window(*window)
    reference, backend = ReferenceBackend(), TritonBackend("cpu")
    expected = reference.decode(recipe), summarize(reference.measure(x[window], recipe))
    monkeypatch.setattr(ReferenceBackend, "max_items", 128 * 384)
    assert_same_bits(backend.decode(recipe), expected[0])
    assert_same_measurement(summarize(backend.measure(x[window], recipe)), expected[1])


@on(
    "shape columnwise", [(90, (384, 256), False)], [(100, (300, 203), True), (80, (256, 384), True)]
)
def test_stored_tiles_of_128_rows_keep_their_own_scales(device, shape, columnwise):
    """Such a tile takes four times the usual threads, arranged otherwise than when simulated."""
    grid = [-(-size // 128) for size in shape]
    scales = 2.0 ** (3 * torch.arange(grid[0] * grid[1]).view(grid) - 9)
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]
    x = (50 * gaussian(*shape) * spread).bfloat16()
    codes = (x.float() / spread).to(torch.float8_e4m3fn)
    errors = (codes.double() * spread - x.double()).square()
    stored = StoredMatrix(
        codes.view(torch.uint8).numpy(), shape[1], scales.numpy(), None, scale_rows=128
    )
    recipe = Recipe(parse_format("fp8:128x128"), columnwise, stored=stored)
    x, backend = (x.T.contiguous() if columnwise else x).to(device), TritonBackend(device)
    assert backend.measure(x, recipe).errors.error == pytest.approx(float(errors.sum()), rel=1e-6)
    tiles = [[float(tile.sum()) for tile in band.split(128, 1)] for band in errors.split(128)]
    np.testing.assert_allclose(backend.block_sums(x, recipe).error, tiles, rtol=1e-6)
