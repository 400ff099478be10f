"""Decoding and comparing tensors that were quantized elsewhere."""

from dataclasses import replace

import numpy as np
import pytest

from fpq_kernels.backend import select_backend
from fpq_kernels.formats import parse_format
from fpq_kernels.host import HostMatrix
from fpq_kernels.measurement import summarize
from fpq_kernels.recipe import Recipe
from support import oracle
from support.stored import STORED_FORMATS, random_stored
from support.tensors import assert_same_measurement, gaussian


@pytest.mark.parametrize("fmt", STORED_FORMATS, ids=str)
@pytest.mark.parametrize("columnwise", [False, True])
def test_the_back_ends_agree_on_any_codes(isa, fmt, columnwise):
    fast, slow = select_backend("cpu"), select_backend("reference")
    for seed, shape in enumerate(
        [(1, 1), (33, 47), (130, 300), (16, 64), (257, 31), (40, 129)] * 2
    ):
        recipe = random_stored(fmt, shape, columnwise, seed)
        decoded = fast.decode(recipe)
        np.testing.assert_array_equal(decoded.array, slow.decode(recipe).numpy())
        x = decoded if recipe.alone else HostMatrix(gaussian(*shape).numpy(), "float32")
        if not recipe.alone:
            x.array[::3] = 0
        sums = [kernels.measure(kernels.from_host(x), recipe) for kernels in (fast, slow)]
        a, b = (summarize(s.as_one_block() if fmt.is_one_block else s) for s in sums)
        # Unrelated values make sums that cancel.
        assert (a.gain or 0) == pytest.approx(
            b.gain or 0, abs=1e-6 * (sums[1].errors.qq + 1) ** 0.5
        )
        assert_same_measurement(replace(a, gain=b.gain, cosine=b.cosine), b)
        codes = [kernels.round_trip(kernels.from_host(x), recipe)[0] for kernels in (fast, slow)]
        np.testing.assert_array_equal(*codes)


def test_plain_values_are_compared_as_they_are(backend):
    x = gaussian(37, 50)
    other = HostMatrix(x.half().numpy(), "float16")
    kernels = select_backend(backend)
    recipe = Recipe(parse_format("mxfp8"), stored=other)
    result = summarize(kernels.measure(kernels.from_tensor(x), recipe))
    assert result.sqnr_db == pytest.approx(oracle.sqnr_db(x, other.array), abs=1e-5)
    assert result.overflow_pct == 0


def test_arrays_that_do_not_fit_never_reach_the_kernels():
    recipe = random_stored(parse_format("nvfp4"), (8, 64), False, 1)
    short = replace(recipe.stored, scales=recipe.stored.scales[:, :3])
    with pytest.raises(ValueError, match="do not fit"):
        select_backend("cpu").decode(replace(recipe, stored=short))
