"""What only a CUDA device can show. The bodies of the other test files run on it too."""

import warnings

import pytest
import torch

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels import dequantize, fake_quantize, measure, measure_many, quantize, quantize_both
from support.tensors import assert_same_bits, assert_same_measurement, gaussian

pytestmark = pytest.mark.gpu
FORMATS = ["mxfp8", "nvfp4", "nvfp4:rht"]


def assert_same(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        assert_same_bits(a, b)


@pytest.mark.parametrize("fmt", FORMATS)
def test_quantize_and_dequantize_never_wait_for_the_device(cuda, fmt):
    x = gaussian(256, 512)
    on_device = x.to(cuda)
    dequantize(*quantize(on_device, fmt), fmt)
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = dequantize(*quantize(on_device, fmt), fmt)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(values, dequantize(*quantize(x, fmt), fmt))


def test_of_the_training_calls_only_measure_many_waits_and_only_once(cuda):
    x, ends = gaussian(256, 512).to(cuda), torch.tensor([32, 256], dtype=torch.int32, device=cuda)

    def step():
        quantize_both(x, "nvfp4", columnwise_format="nvfp4:rht", groups=ends)
        fake_quantize(x, "nvfp4", amax=3.0)
        measure_many([x, x * 2] * 10, FORMATS)

    step()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as waits:
            warnings.simplefilter("always")
            step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchronizing" in str(wait.message) for wait in waits) == 1


@pytest.mark.parametrize("fmt", FORMATS)
def test_a_captured_graph_replays_on_new_values(cuda, fmt):
    x = gaussian(256, 512).to(cuda)
    out = quantize(x, fmt)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        quantize(x, fmt, out=out)
    smaller = gaussian(256, 512, seed=1) / 8
    x.copy_(smaller)
    graph.replay()
    assert_same(out, quantize(smaller, fmt))


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_out_allocates_nothing(cuda, fmt):
    x = gaussian(256, 512).to(cuda)
    out = quantize(x, fmt)
    amax = out[2] * 2 if fmt == "nvfp4" else None
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    quantize(x, fmt, out=out)
    quantize(x, fmt, out=out, amax=amax)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_a_side_stream_orders_the_kernels_after_its_own_work(cuda):
    x = gaussian(256, 512)
    source, target = x.to(cuda), torch.zeros(256, 512, device=cuda)
    quantize(target, "nvfp4")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        results = quantize(target.copy_(source), "nvfp4")
    torch.cuda.synchronize()
    assert_same(results, quantize(x, "nvfp4"))


def test_a_device_that_is_not_the_current_one(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one CUDA device")
    x = gaussian(256, 512)
    assert_same(quantize(x.to("cuda:1"), "nvfp4"), quantize(x, "nvfp4"))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4:2d", "nvfp4:rht:sr", "fp8:row"])
def test_thousands_of_tiles_at_once_agree_with_the_cpu_and_with_themselves(cuda, fmt):
    x = gaussian(8192, 8192, dtype=torch.bfloat16)
    x[7, 7], x[4000:4003] = torch.nan, x[4000:4003] * 1e-25
    on_device = x.to(cuda)
    assert_same(quantize(on_device, fmt), quantize(x, fmt))
    first = measure(on_device, fmt)
    assert_same_measurement(first, measure(x, fmt))
    assert all(measure(on_device, fmt) == first for _ in range(5))


@pytest.mark.parametrize(("fmt", "largest"), [("mxfp8", 448), ("mxfp8:e5m2", 57344), ("mxfp4", 6)])
def test_every_fp32_value_in_range_rounds_as_in_the_reference(cuda, fmt, largest):
    """Beside the largest value, under the floor rule, a value is cast as it is."""
    limit = int(torch.tensor(2.0 ** largest.bit_length()).view(torch.int32))
    step = 16 << 20
    for first in range(0, limit, step):
        patterns = torch.arange(first, min(first + step, limit), dtype=torch.int32, device=cuda)
        sizes = patterns.view(torch.float32).view(-1, 8)
        x = torch.cat([sizes, -sizes, sizes.new_full((len(sizes), 16), largest)], dim=1)
        actual, expected = (
            quantize(x, f"{fmt}:floor", backend=b)[0] for b in ("triton", "reference")
        )
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)), hex(first)


@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_a_compiled_function_gives_the_eager_bytes(cuda, fmt):
    x = gaussian(256, 512)
    traced = torch.compile(lambda x: quantize(x * 2, fmt), fullgraph=True)
    assert_same(traced(x.to(cuda)), quantize(x * 2, fmt))
