"""Block maps, rankings and channel sums, against numpy on the reference's decoded values."""

from dataclasses import astuple
from itertools import cycle

import numpy as np
import pytest
import torch

from fpq_kernels import measure_blocks
from fpq_kernels.backend import select_backend
from fpq_kernels.cpu.backend import CpuBackend
from fpq_kernels.formats import parse_format
from fpq_kernels.geometry import Geometry
from fpq_kernels.recipe import Recipe
from fpq_kernels.survey import Cells
from support.stored import STORED_FORMATS, random_stored
from support.tensors import DTYPES, hard_tensor

FORMATS = ("mxfp8", "nvfp4", "nvfp4:2d:rht:sr", "nvfp4:rowscaled", "fp8:row", "fp8:128x128")
KINDS = ("outliers", "rows", "nonfinite", "sparse")


def pooled(grid, cells, combine):
    rows, cols = (
        (np.arange(n) + cells.corner[a]) // cells.size[a] for a, n in enumerate(grid.shape)
    )
    result = np.zeros((rows[-1] - rows[0] + 1, cols[-1] - cols[0] + 1))
    combine.at(result, (rows[:, None] - rows[0], cols - cols[0]), grid)
    return result


def finite(x):
    return np.nan_to_num(x.double().numpy(), posinf=0, neginf=0)


def assert_channel_errors(found, squares, cells):
    np.testing.assert_allclose(found.error[0], squares.sum(1), rtol=1e-6)
    np.testing.assert_allclose(found.error[1], squares.sum(0), rtol=1e-6)
    np.testing.assert_allclose(found.heat, pooled(squares, cells, np.add), rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_channel_values_take_nonfinite_values_as_zero(backend, dtype):
    kernels = select_backend(backend)
    for kind, shape in zip(KINDS, [(1, 1), (300, 1030), (70, 33), (2, 5000)], strict=True):
        x = hard_tensor(kind, shape, dtype, 1)
        for view in (x, x.T):
            found, values = kernels.channel_values(kernels.from_tensor(view)), finite(view)
            for axis in (0, 1):
                np.testing.assert_allclose(found.energy[axis], (values**2).sum(1 - axis), 1e-12)
                assert np.array_equal(found.amax[axis], abs(values).max(1 - axis))


@pytest.mark.parametrize("columnwise", [False, True])
def test_errors_by_channel_and_by_block(backend, columnwise):
    kernels = select_backend(backend)
    cases = [(fmt, (150, 200), dtype) for fmt, dtype in zip(FORMATS, cycle(DTYPES[::-1]))]
    cases += [(fmt, (290, 1088), torch.bfloat16) for fmt in FORMATS[:2]]
    layouts = cycle([Cells((7, 3), (12, 4)), Cells((100, 64)), Cells((10**6, 5), (10**6 - 2, 0))])
    for (name, shape, dtype), kind, cells in zip(cases, cycle(KINDS[::-1]), layouts):
        x = hard_tensor(kind, shape, dtype, 2)
        matrix, recipe = kernels.from_tensor(x), Recipe(parse_format(name), columnwise)
        geometry = Geometry(recipe.format, shape, columnwise)
        blocks = measure_blocks(x, name, columnwise=columnwise, backend="reference")
        squares = (finite(x) - finite(blocks.dequantized)) ** 2
        assert_channel_errors(kernels.channel_errors(matrix, recipe, cells), squares, cells)

        errors = blocks.mse.numpy() * geometry.block_sizes()
        found = kernels.survey_blocks(matrix, recipe, cells, 9)
        upright = errors.T if geometry.transposed else errors
        np.testing.assert_allclose(found.largest, pooled(upright, cells, np.maximum), rtol=1e-6)
        np.testing.assert_allclose(found.errors, -np.sort(-errors.ravel())[:9], rtol=1e-6)
        np.testing.assert_allclose(found.errors, errors.ravel()[found.indices], rtol=1e-6)


def spoiled(row, col, factor):
    """Returns ordinary bf16 values, of which `[row, col]` is multiplied by `factor`."""
    x = hard_tensor("outliers", (300, 1101), torch.bfloat16, 5)
    x[row, col] *= factor
    return x


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4:floor", "nvfp4"])
def test_measuring_gives_the_channel_sums_too(backend, name):
    kernels, reference = select_backend(backend), select_backend("reference")
    cases = [
        (hard_tensor("gauss", (70, 40), torch.bfloat16, 8), True),
        (spoiled(slice(40, 42), slice(None), 0), False),
        (spoiled(slice(None), 1030, 1e-25), False),
        (spoiled(270, slice(None), 1e25), False),
        (spoiled(3, 3, torch.nan), False),
        (hard_tensor("gauss", (70, 40), torch.bfloat16, 6) * 2**35, False),
        (hard_tensor("sparse", (99, 520), torch.bfloat16, 7)[:, :500], False),
    ]
    for (x, columnwise), cells in zip(cases, cycle([Cells((100, 64), (9, 4)), Cells((999, 5))])):
        recipe, matrix = Recipe(parse_format(name), columnwise), kernels.from_tensor(x)
        sums, errors, values = kernels.measure_channels(matrix, recipe, cells, True)
        squares = (finite(x) - reference.round_trip(x, recipe)[1]) ** 2
        assert_channel_errors(errors, squares, cells)
        for axis in (0, 1):
            np.testing.assert_allclose(values.energy[axis], (finite(x) ** 2).sum(1 - axis), 1e-6)
            assert np.array_equal(values.amax[axis], abs(finite(x)).max(1 - axis))
        expected = reference.measure(x, recipe)
        assert astuple(sums.errors) == pytest.approx(astuple(expected.errors), rel=1e-6, abs=0)
        assert sums.scales.histogram == expected.scales.histogram

    _, errors, values = kernels.measure_channels(matrix, recipe, cells, False)
    assert_channel_errors(errors, squares, cells)
    assert values is None


@pytest.mark.parametrize("columnwise", [False, True])
def test_channel_errors_of_stored_matrices(backend, columnwise):
    kernels, reference, cells = select_backend(backend), select_backend("reference"), Cells((50, 9))
    x = hard_tensor("outliers", (270, 140), torch.bfloat16, 3)
    for seed, fmt in enumerate(STORED_FORMATS):
        recipe = random_stored(fmt, x.shape, columnwise, seed)
        squares = (finite(x) - finite(reference.decode(recipe))) ** 2
        found = kernels.channel_errors(kernels.from_tensor(x), recipe, cells)
        assert_channel_errors(found, squares, cells)


@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize(("worst", "count"), [(0, 0), (5, 5), (10**17, 256)])
def test_of_equal_blocks_the_earlier_is_worse(backend, columnwise, worst, count):
    kernels, recipe = select_backend(backend), Recipe(parse_format("nvfp4"), columnwise)
    tile = torch.tensor([[1.0, 0.3], [0.3, 1.0]], dtype=torch.bfloat16)
    found = kernels.survey_blocks(
        kernels.from_tensor(tile.repeat(32, 32)), recipe, Cells((2, 2)), worst
    )
    assert found.indices.tolist() == list(range(count))


def test_channel_sums_do_not_depend_on_the_number_of_threads():
    x, recipe = (
        hard_tensor("outliers", (600, 2100), torch.bfloat16, 4),
        Recipe(parse_format("nvfp4")),
    )

    def sums(kernels):
        matrix = kernels.from_tensor(x)
        found = kernels.channel_errors(matrix, recipe, Cells((75, 33)))
        total, errors, values = kernels.measure_channels(matrix, recipe, Cells((75, 33)), True)
        apart = *kernels.channel_values(matrix).energy, *found.error, found.heat
        return total, [a.tobytes() for a in (*apart, *values.energy, *errors.error, errors.heat)]

    assert sums(CpuBackend(threads=1)) == sums(CpuBackend(threads=3))
