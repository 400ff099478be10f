"""Holds the causes of slowness on a GPU: waits, launches, torch operators and memory traffic."""

from collections import Counter

import numpy as np
import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import fake_quantize, measure, measure_many, quantize, quantize_both
from gpu.watching import Recording, counting_waits
from support.tensors import gaussian

X = gaussian(256, 256, dtype=torch.bfloat16)
ENDS = torch.tensor([64, 256], dtype=torch.int32)
SECTOR = 32
#: Operators that launch nothing.
FREE = {"empty", "empty_strided", "new_empty", "detach", "view", "lift_fresh"}


def names(driver):
    return [launch.name for launch in driver.launches]


@pytest.mark.parametrize(
    ("fmt", "kernels"),
    [
        ("mxfp8", ["measure", "measure", "finish"]),
        pytest.param(
            "nvfp4", ["find_amax", "measure", "measure", "finish"], marks=pytest.mark.exhaustive
        ),
    ],
)
def test_measure_waits_once_and_asks_torch_only_for_zeros(executor, fmt, kernels):
    driver = executor(90)
    with Recording() as recording, counting_waits() as waits:
        measure(X, fmt, backend="triton")
    assert (names(driver), len(waits)) == (kernels, 1)
    assert [name for name in recording.operators if name not in FREE] == ["zeros"]


def test_measure_many_waits_once_and_finds_a_shared_amax_once(executor):
    driver = executor(90)
    tensors = [X[: 16 * n] for n in range(1, 7)]
    with Recording() as recording, counting_waits() as waits:
        measure_many(tensors, ["mxfp8", "nvfp4", "nvfp4:1x16"], backend="triton")
    assert len(waits) == 1
    assert Counter(names(driver)) == {"find_amax": 6, "measure": 36, "finish": 18}
    assert len([name for name in recording.operators if name not in FREE]) <= 4


@pytest.mark.parametrize(
    ("call", "kernels"),
    [
        (lambda **how: fake_quantize(X, "nvfp4", **how), ["find_amax", "fake_quantize"]),
        pytest.param(
            lambda **how: quantize_both(X, "nvfp4", amax=3, **how),
            ["quantize_squares"],
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            lambda **how: quantize_both(X, "nvfp4", **how),
            ["clear"] * 2 + ["quantize_squares"] * 2,
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            lambda **how: quantize(X, "nvfp4", groups=ENDS, **how),
            ["clear", "clear", "list_bands", "quantize_squares", "quantize_squares"],
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_the_training_calls_never_wait(executor, call, kernels):
    driver = executor(90)
    with counting_waits() as waits:
        call(backend="triton")
    assert (names(driver), waits) == (kernels, [])


def accesses(launch, kind, tensor=None):
    """For each instruction of each warp, the addresses of the bytes that it moves."""
    start, size = (0, 2**62) if tensor is None else (tensor.data_ptr(), tensor.nbytes)
    return [
        (addresses[warps == warp][:, None] + np.arange(width)).ravel()
        for own, warps, addresses, width in launch.accesses
        if own == kind and start <= addresses[0] < start + size
        for warp in np.unique(warps)
    ]


def sectors(moves):
    return sum(len(np.unique(addresses // SECTOR)) for addresses in moves)


@pytest.mark.parametrize("fault", [0.0, torch.nan, 1e-25])
def test_only_a_tile_that_needs_care_is_read_again(executor, fault):
    driver = executor(90)
    driver.noting_accesses = True
    x = X.clone()
    x[100] *= fault
    measure(x, "mxfp8", backend="triton")
    read = [sum(map(len, accesses(launch, "load", x))) for launch in driver.launches[:2]]
    assert read == [x.nbytes, 64 * 128 * 2 if fault else 0]


def test_a_program_adds_each_of_its_scales_to_the_histogram_once(executor):
    driver = executor(90)
    driver.noting_accesses = True
    found = measure(X[:32], "nvfp4", backend="triton")
    atomics = sum(map(len, accesses(driver.launches[1], "atomic"))) // 8
    assert atomics == len(found.scale_histogram) < found.block_count / 10


@pytest.mark.parametrize(
    ("fmt", "columnwise"), [("mxfp8", False), ("nvfp4", False), ("nvfp4", True), ("mxfp4", True)]
)
def test_each_warp_stores_whole_sectors_of_codes(executor, fmt, columnwise):
    driver = executor(90)
    driver.noting_accesses = True
    x = gaussian(1024, 64, dtype=torch.bfloat16)
    data, scales, _ = quantize(x, fmt, columnwise=columnwise, backend="triton")
    launch = driver.launches[-1]
    assert sectors(accesses(launch, "store", data)) == data.nbytes // SECTOR
    # The scales of one row of a tile, which has 128 values, are stored together.
    assert sectors(accesses(launch, "store", scales)) <= x.numel() // 128


@pytest.mark.parametrize("columnwise", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_rows_that_no_vector_fits_are_still_stored_side_by_side(executor, columnwise):
    driver = executor(90)
    driver.noting_accesses = True
    x = gaussian(255, 255, dtype=torch.bfloat16)
    data, _, _ = quantize(x, "mxfp8", columnwise=columnwise, backend="triton")
    # 32 bytes that start anywhere lie in two sectors. A thread to each row would touch 32.
    assert sectors(accesses(driver.launches[-1], "store", data)) <= 2 * data.nbytes / SECTOR


@pytest.mark.parametrize(
    ("shape", "columnwise", "width"), [((40, 200), False, 16), ((201, 64), True, 8)]
)
def test_a_length_that_is_no_multiple_of_16_is_loaded_in_vectors(
    executor, shape, columnwise, width
):
    driver = executor(90)
    driver.noting_accesses = True
    quantize(
        gaussian(*shape, dtype=torch.bfloat16), "mxfp8", columnwise=columnwise, backend="triton"
    )
    assert {size for kind, *_, size in driver.launches[-1].accesses if kind == "load"} == {width}
