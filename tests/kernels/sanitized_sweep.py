"""Runs every kernel of the extension at argv[1] on buffers of exactly the right size.

Every instruction set in it must write the same bytes. Prints how many cases ran.
"""

import importlib.util
import itertools
import math
import sys

import numpy as np

spec = importlib.util.spec_from_file_location("fpq_kernels.cpu._native", sys.argv[1])
native = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)

from fpq_kernels.cpu.backend import CpuBackend  # noqa: E402
from fpq_kernels.cpu.plan import make_plan  # noqa: E402
from fpq_kernels.formats import parse_format  # noqa: E402
from fpq_kernels.geometry import Geometry  # noqa: E402
from fpq_kernels.host import HostMatrix  # noqa: E402
from fpq_kernels.recipe import Recipe  # noqa: E402
from fpq_kernels.survey import Cells  # noqa: E402
from support.stored import STORED_FORMATS, random_stored  # noqa: E402

address = native.address

SHAPES = [(0, 0), (0, 5), (5, 0), (1, 1), (3, 17), (16, 32), (17, 33), (31, 129), (130, 47)]
BACKENDS = [CpuBackend(isa, threads=2) for isa in native.instruction_sets()]


def values(shape, n):
    dtype = ("bfloat16", "float16", "float32")[n % 3]
    x = np.random.default_rng(n).standard_normal(shape).astype(np.float32)
    x.flat[::97] = (np.nan, 1e-30, np.inf, 0, 6e4)[n % 5]
    x = (x.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else x.astype(dtype)
    return HostMatrix(np.asfortranarray(x) if n % 4 == 0 else x, dtype)


def common_values(shape):
    """bf16 with no NaN or Inf, which the bf16 kernels do not hand back."""
    x = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    x.flat[::97] = 1e-5
    return HostMatrix((x.view(np.uint32) >> 16).astype(np.uint16), "bfloat16")


def survey(kernels, x, recipe):
    cells = Cells((37, 3), (36, 7))
    kernels.survey_blocks(x, recipe, cells, 3)
    # For all but the bf16 kernels' own jobs, this runs `channel_errors` and `channel_values`.
    kernels.measure_channels(x, recipe, cells, True)


def exercise(kernels, x, fmt, columnwise, layout):
    geometry = Geometry(fmt, x.shape, columnwise, layout)
    plan = make_plan(kernels.isa, geometry, x.dtype, x.array.strides)
    data = np.zeros(geometry.data_shape, np.uint8)
    scales = np.zeros(math.prod(geometry.scale_shape) * fmt.scale_bytes, np.uint8)
    amax, y = np.zeros(geometry.amax_shape, np.float32), np.zeros_like(x.array)
    stored = address(data), address(scales), address(amax)
    plan.quantize(address(x.array), *stored, False, (1, 0, 0), 2)
    plan.dequantize(address(y), *stored, 2)
    fake = np.zeros_like(x.array)
    fake_strides = fake.strides[::-1] if columnwise else fake.strides
    plan.fake_quantize(address(x.array), address(fake), fake_strides, 0, (1, 0, 0), 2)
    assert fake.tobytes() == y.tobytes()
    recipe = Recipe(fmt, columnwise)
    if x.array.size:
        survey(kernels, x, recipe)
    sums, blocks = kernels.measure(x, recipe), kernels.block_sums(x, recipe)
    decoded = np.nan_to_num(HostMatrix(y, x.dtype).to_float32())
    counts = sums.errors.underflow, sums.errors.overflow, sums.scales.histogram
    arrays = (data, scales, amax, decoded, blocks.amax[: x.array.size])
    return [a.tobytes() for a in arrays] if x.array.size else None, counts, kernels.describe(x).max


def exercise_both(kernels, x, fmt):
    plans, arrays = [], []
    for columnwise in (False, True):
        geometry = Geometry(fmt, x.shape, columnwise)
        plans.append(make_plan(kernels.isa, geometry, x.dtype, x.array.strides))
        shapes = geometry.data_shape, geometry.scale_shape, 4
        arrays.append([np.zeros(shape, np.uint8) for shape in shapes])
    targets = [(*map(address, results), False) for results in arrays]
    plans[0].quantize_both(plans[1], address(x.array), *targets, (0, 0, 0), 2)
    return [array.tobytes() for results in arrays for array in results]


def exercise_stored(kernels, x, recipe):
    survey(kernels, x, recipe)
    decoded = np.nan_to_num(kernels.decode(recipe).array).tobytes()
    return decoded, kernels.measure(x, recipe).scales.histogram


def assert_all_equal(results, case):
    assert all(result == results[0] for result in results), case


count = 0
for name, columnwise in itertools.product(sys.argv[2:], (False, True)):
    fmt = parse_format(name)
    for shape in SHAPES + ([(530, 270)] if name in ("mxfp8", "nvfp4", "fp8:row") else []):
        count += 1
        x = values(shape, count + count // 9)
        layout = ("compact", "padded", "swizzled")[count // 2 % (3 if fmt.scale_bytes == 1 else 2)]
        results = [exercise(kernels, x, fmt, columnwise, layout) for kernels in BACKENDS]
        assert_all_equal(results, (name, shape, columnwise, layout))
for name, shape, columnwise in itertools.product(
    ("mxfp8", "mxfp4", "nvfp4"), [*SHAPES[3:], (300, 64), (270, 1100), (17, 16400)], (False, True)
):
    count += 1
    x, layout = common_values(shape), ("compact", "padded", "swizzled")[count // 2 % 3]
    results = [exercise(kernels, x, parse_format(name), columnwise, layout) for kernels in BACKENDS]
    assert_all_equal(results, (name, shape, columnwise, layout))
    if columnwise:
        both = [exercise_both(kernels, x, parse_format(name)) for kernels in BACKENDS]
        assert_all_equal(both, (name, shape))
for fmt, shape, columnwise in itertools.product(STORED_FORMATS, SHAPES[3:], (False, True)):
    count += 1
    x, recipe = values(shape, count), random_stored(fmt, shape, columnwise, count // 2)
    assert_all_equal([exercise_stored(kernels, x, recipe) for kernels in BACKENDS], (fmt, shape))
print(count, "cases on", *native.instruction_sets())
