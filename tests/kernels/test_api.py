import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx
from torchao.prototype.mx_formats.utils import to_blocked

from fpq_kernels import arguments, dequantize, measure, quantize, shortcuts
from fpq_kernels.cpu.threads import cpu_quota
from support.tensors import assert_same_bits, gaussian, raw

X = gaussian(100, 48)


@pytest.mark.parametrize(
    ("fmt", "columnwise", "layout", "data", "scales", "amax"),
    [
        ("mxfp8", False, "compact", (100, 48), (100, 2), 1),
        ("mxfp8", False, "padded", (100, 48), (128, 4), 1),
        ("mxfp8", True, "compact", (100, 48), (4, 48), 1),
        ("mxfp8", True, "padded", (100, 48), (4, 128), 1),
        ("mxfp8", True, "swizzled", (100, 48), (512,), 1),
        ("mxfp6", True, "compact", (100, 48), (4, 48), 1),
        ("mxfp4", True, "compact", (48, 50), (48, 4), 1),
        ("nvfp4", False, "compact", (100, 24), (100, 3), 1),
        ("nvfp4", True, "padded", (48, 50), (128, 8), 1),
        ("nvfp4:2d", False, "compact", (100, 24), (100, 3), 1),
        ("nvfp4:rowscaled", True, "compact", (48, 50), (48, 7), 48),
        ("fp8", True, "compact", (48, 100), (1,), 1),
        ("fp8:row", False, "padded", (100, 48), (100, 1), 1),
        ("fp8:1x128", False, "padded", (100, 48), (1, 100), 1),
        ("fp8:128x128", False, "padded", (100, 48), (1, 4), 1),
    ],
)
def test_result_shapes(backend, fmt, columnwise, layout, data, scales, amax):
    results = quantize(X, fmt, columnwise=columnwise, scale_layout=layout, backend=backend)
    assert [t.shape for t in results] == [data, scales, (amax,)]
    assert all(type(t) is torch.Tensor and t.is_contiguous() for t in results)


@pytest.mark.parametrize(
    ("fmt", "data", "scales"),
    [
        ("mxfp8", torch.float8_e4m3fn, torch.float8_e8m0fnu),
        ("mxfp8:e5m2", torch.float8_e5m2, torch.float8_e8m0fnu),
        ("mxfp6", torch.uint8, torch.float8_e8m0fnu),
        ("nvfp4", torch.uint8, torch.float8_e4m3fn),
        ("fp8", torch.float8_e4m3fn, torch.float32),
    ],
)
def test_result_dtypes(fmt, data, scales):
    assert [t.dtype for t in quantize(X, fmt)] == [data, scales, torch.float32]


def test_torchao_writes_the_same_mxfp8_and_swizzle(backend):
    x = gaussian(200, 160, dtype=torch.bfloat16)
    scale, data = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    ours = quantize(x, "mxfp8", scale_layout="swizzled", backend=backend)
    assert_same_bits(ours[0], data)
    assert_same_bits(ours[1], to_blocked(raw(scale)).flatten())


def test_leading_axes_survive_a_round_trip(backend):
    x = gaussian(2, 3, 33)
    results = quantize(x, "nvfp4", backend=backend)
    assert results[0].shape == (2, 3, 17)
    flat = dequantize(*quantize(x.flatten(0, 1), "nvfp4"), "nvfp4")[:, :33]
    assert torch.equal(dequantize(*results, "nvfp4", shape=x.shape), flat.reshape(x.shape))


def test_out_is_overwritten_in_place_with_its_padding(backend):
    expected = quantize(X, "nvfp4", scale_layout="swizzled")
    out = tuple(torch.empty_like(t) for t in expected)
    for t in out:
        t.view(torch.uint8).fill_(0xAB)
    results = quantize(X, "nvfp4", scale_layout="swizzled", out=out, backend=backend)
    for result, given, wanted in zip(results, out, expected, strict=True):
        assert result is given
        assert_same_bits(result, wanted)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: t[:-1],
        lambda t: t.view(torch.int8),
        lambda t: t.T.contiguous().T,
        lambda t: t.to("meta"),
        lambda t: t.to_sparse(),
        lambda t: t.tolist(),
    ],
)
def test_out_is_checked_again_after_a_good_one(spoil):
    data, *others = quantize(X, "nvfp4", out=quantize(X, "nvfp4"))
    with pytest.raises(ValueError, match="out's data"):
        quantize(X, "nvfp4", out=(spoil(data), *others))


def test_a_torch_without_the_private_shortcuts_gives_the_same_results(monkeypatch):
    expected = quantize(X, "nvfp4", backend="reference")
    monkeypatch.setattr(shortcuts, "_GUARDS", None)
    arguments.prepare.cache_clear()
    results = quantize(X, "nvfp4")
    for _ in range(2):
        results = quantize(X, "nvfp4", out=results)
    for actual, wanted in zip(results, expected, strict=True):
        assert_same_bits(actual, wanted)
    arguments.prepare.cache_clear()


def test_out_allocates_no_tensor():
    out = quantize(X, "nvfp4")
    with torch.profiler.profile(profile_memory=True) as profile:
        quantize(X, "nvfp4", out=out)
    assert not [event for event in profile.events() if event.cpu_memory_usage > 0]


@pytest.mark.parametrize("amax", [8.0, 8, torch.tensor(8.0), torch.tensor([8], dtype=torch.half)])
def test_a_given_amax_is_the_scale_of_a_larger_tensor(backend, amax):
    fused = quantize(torch.cat([X, torch.full((1, 48), 8.0)]), "nvfp4")
    data, scale, used = quantize(X, "nvfp4", amax=amax, backend=backend)
    assert used.tolist() == [8.0]
    assert_same_bits(data, fused[0][:100])
    assert_same_bits(scale, fused[1][:100])


def test_formats_without_a_tensor_scale_return_the_observed_amax(backend):
    for fmt in ("mxfp8", "fp8:row", "fp8:128x128"):
        assert quantize(X, fmt, backend=backend)[2] == X.abs().max()


def test_parameters_and_torch_settings_change_nothing(backend):
    expected = quantize(X, "nvfp4")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            results = quantize(torch.nn.Parameter(X), "nvfp4", backend=backend)
    finally:
        torch.set_default_dtype(torch.float32)
    for result, wanted in zip(results, expected, strict=True):
        assert not result.requires_grad
        assert_same_bits(result, wanted)


def test_flushing_subnormals_elsewhere_changes_no_byte(isa):
    x = X * 1e-39
    expected = quantize(x, "mxfp8", backend="reference")
    torch.set_flush_denormal(True)
    try:
        results = quantize(x, "mxfp8")
    finally:
        torch.set_flush_denormal(False)
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, wanted)


def test_offsets_past_32_bits(isa):
    # Only the touched pages of this are ever backed by memory.
    spread = torch.empty(2**32 + 64, dtype=torch.bfloat16).as_strided((17, 64), (2**28, 1))
    x = spread.copy_(gaussian(17, 64))
    for columnwise in (False, True):
        assert_same_bits(
            quantize(x, "nvfp4", columnwise=columnwise)[0],
            quantize(x.contiguous(), "nvfp4", columnwise=columnwise, backend="reference")[0],
        )


def test_many_threads_can_call_at_once():
    inputs = [gaussian(700, 512, seed=n) for n in range(8)]
    expected = [measure(x, "nvfp4") for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda x: measure(x, "nvfp4"), inputs * 10)) == expected * 10


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_call():
    x = gaussian(700, 512)
    expected = measure(x, "mxfp8")
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(0 if measure(x, "mxfp8") == expected else 1)
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def freed():
    x = torch.ones(4, 32)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: quantize(X.numpy(), "nvfp4"), TypeError, "must be a torch.Tensor"),
        (lambda: quantize(X.double(), "nvfp4"), TypeError, "not torch.float64"),
        (lambda: quantize(X.to_sparse(), "nvfp4"), TypeError, "dense"),
        (lambda: quantize(freed(), "nvfp4"), ValueError, "freed"),
        (lambda: measure(X, "nvpf4"), ValueError, "Did you mean 'nvfp4'"),
        (lambda: quantize(X, "nvfp4", scale_layout="swizzle"), ValueError, "'swizzled'"),
        (lambda: quantize(X, "fp8", scale_layout="swizzled"), ValueError, "no swizzled"),
        (lambda: quantize(X, "nvfp4", backend="gpu"), ValueError, "unknown backend"),
        (lambda: quantize(X, "nvfp4", backend="triton"), ValueError, "cannot run on cpu"),
        (lambda: quantize(X, "mxfp8", amax=1.0), ValueError, "no tensor scale"),
        (lambda: measure(X, "fp8:row", amax=1.0), ValueError, "no tensor scale"),
        (lambda: quantize(X, "nvfp4", amax=-1.0), ValueError, "not negative"),
        (lambda: quantize(X, "nvfp4", amax=torch.tensor(torch.nan)), ValueError, "finite"),
        (lambda: quantize(X, "nvfp4", amax=torch.ones(2)), ValueError, "one value"),
        (lambda: quantize(X, "nvfp4:sr", seed=0.5), TypeError, "integer"),
        (lambda: quantize(X, "nvfp4", out=quantize(X[1:], "nvfp4")), ValueError, "out's data"),
        (lambda: quantize(X, "nvfp4", out=quantize(X, "mxfp4")), ValueError, "out's scale_inv"),
        (lambda: quantize(X, "nvfp4", out=quantize(X, "nvfp4")[:2]), TypeError, "earlier call"),
        (lambda: dequantize(*quantize(X, "mxfp4"), "nvfp4"), TypeError, "float8_e4m3fn"),
        (lambda: dequantize(*quantize(X, "mxfp8"), "mxfp8", columnwise=True), ValueError, "Pass"),
        (lambda: dequantize(*quantize(X, "nvfp4"), "nvfp4", shape=(100, 64)), ValueError, "shape"),
        (lambda: dequantize(*quantize(X, "nvfp4")[:2], None, "nvfp4"), TypeError, "amax"),
    ],
)
def test_bad_arguments_name_the_cause(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_without_the_extension_the_reference_runs_after_one_warning():
    script = """
import sys, warnings
sys.modules["fpq_kernels.cpu._native"] = None
warnings.simplefilter("always")
import torch
from fpq_kernels import quantize
for rows in (1, 2):
    print(quantize(torch.full((rows, 2), 6.0), "nvfp4")[0].tolist())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[[119]]\n[[119], [119]]\n"
    assert done.stderr.count("cpu backend did not load") == 1


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, float("inf")),
        ({"cpu.max": "max 100000\n"}, float("inf")),
        ({"cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_a_container_quota_limits_the_threads(tmp_path, files, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == cores
