"""Every exporter's fixture gives the exporter's own figures."""

import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fpq_kernels.formats import parse_format
from support.cli import codes, fpq, report, rows, saved

pytestmark = pytest.mark.usefixtures("workdir")

_ROOT = Path(os.environ.get("FPQ_CONFORMANCE_DIR", "unset")).resolve() / "checkpoints"
FOLDERS = sorted(path.parent.name for path in _ROOT.glob("*/expected.json")) or ["all"]
NAMES = {"mxfp8_e4m3": "mxfp8", "mxfp8_e5m2": "mxfp8", "fp8_e4m3": "fp8", "fp8_e5m2": "fp8"}


def expectations(folder):
    """Each path to open, with what it should hold."""
    document = json.loads((folder / "expected.json").read_text())
    by_file = {}
    for tensor in document["tensors"]:
        files = (
            ["model.pt", "model.safetensors"]
            if "native" in folder.name
            else [tensor.get("file", "")]
        )
        for file in files:
            name = (
                Path(file).stem
                if "dump" in folder.name or file.endswith(".npy")
                else tensor["name"]
            )
            by_file.setdefault(folder / file, {})[name] = tensor
    return by_file, document["original"] and folder / document["original"]


@pytest.mark.parametrize("name", FOLDERS)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_fixture(conformance, name, backend):
    by_file, original = expectations(conformance / "checkpoints" / name)
    for path, expected in by_file.items():
        quantized = {name: t for name, t in expected.items() if "sqnr_db" in t}
        if quantized:
            check_quantized(path, quantized, original, backend)
        else:
            check_plain(path, expected, backend)


def check_plain(path, expected, backend):
    # A comparison with itself measures every tensor, vectors too.
    found = rows("stats", path, "--reference", path, "--tensor", "*", "--backend", backend)
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name]["shape"], found[name]["dtype"]) == (tensor["shape"], tensor["format"])
        assert found[name]["l1_norm"] == pytest.approx(tensor["sum_abs"], rel=1e-5)
        assert found[name]["mse"] == 0


def check_quantized(path, expected, original, backend):
    both = any("columnwise" in tensor for tensor in expected.values())
    options = ["--backend", backend, *["--orientation", "both"] * both]
    reference = ["--reference", original] if original else []
    stored = [
        {
            (r["name"], both and r["orientation"] == "columnwise"): r
            for r in document["tensors"]
            if r["origin"] == "stored"
        }
        for document in (
            report("stats", path, *options),
            report("stats", path, *options, *reference),
        )
    ]
    wanted = {(name, False): t for name, t in expected.items()}
    wanted |= {
        (name, True): t | t["columnwise"] for name, t in expected.items() if "columnwise" in t
    }
    assert stored[0].keys() == stored[1].keys() == wanted.keys()
    for key, tensor in wanted.items():
        alone, compared = stored[0][key], stored[1][key]
        assert alone["shape"] == tensor["shape"]
        check_format(alone, tensor, transposed=alone["orientation"] == "columnwise" and not key[1])
        if original:
            assert alone["l1_norm"] == pytest.approx(tensor["sum_abs"], rel=1e-5)
            assert alone["sqnr_db"] is None
        else:
            assert decoded_l1(path, alone["orientation"]) == pytest.approx(
                tensor["sum_abs"], rel=1e-5
            )
        sqnr = (
            tensor.get("sqnr_db_smoothing_undone") if "smoothing" in tensor else tensor["sqnr_db"]
        )
        if sqnr is None and "smoothing" in tensor:  # The factor between two layers is worked out.
            assert 19.5 < compared["sqnr_db"] < 22, key
            continue
        assert compared["sqnr_db"] == (sqnr and pytest.approx(sqnr, abs=0.01)), key


def check_format(row, tensor, transposed):
    fmt = parse_format(row["format"])
    assert fmt.name.split(":")[0] == NAMES.get(tensor["format"], tensor["format"])
    assert ("e5m2" in fmt.name) == ("e5m2" in tensor["format"])
    block = None if fmt.is_one_block else [fmt.block_rows, fmt.block_cols or tensor["shape"][-1]]
    assert (block[::-1] if transposed else block) == tensor["block"]


def decoded_l1(path, orientation):
    blocks = report("stats", path, "--orientation", orientation, "--block", "all")["blocks"]
    return sum(abs(value) for block in blocks for value in block["dequantized"])


@pytest.mark.parametrize("name", FOLDERS)
def test_every_command_takes_every_fixture(conformance, name):
    folder = conformance / "checkpoints" / name
    listing = report("inspect", folder)
    summary = listing["summary"]
    assert summary["unsupported_bytes"] == 0
    if summary["container"] == "safetensors":
        headers = sum(
            8 + int.from_bytes(f.read_bytes()[:8], "little") for f in folder.glob("*.safetensors")
        )
        data = sum(f.stat().st_size for f in folder.glob("*.safetensors")) - headers
        assert (
            sum(v for k, v in summary.items() if k.endswith("_bytes") and k != "file_bytes") == data
        )
    for command in (
        ["inspect"],
        ["size", "--format", "nvfp4,int4", "--tp", "2"],
        ["stats", "--format", "mxfp4", "--block", "0"],
        ["stats", "--format", "nvfp4:2d", "--requantize", "--orientation", "both"],
        ["stats", "--dump-blocks", "b.safetensors", "--output", "r.csv"],
        ["check"],
    ):
        assert max(map(len, fpq(*command, folder).stdout.splitlines())) <= 80, command


@pytest.mark.parametrize(
    "name",
    ["modelopt-nvfp4", "ct-mixed", "comfy-nvfp4", "mlx-mxfp4", "gguf-mxfp4", "torchao-nvfp4-pt"],
)
def test_parameters_are_counted_as_in_the_original(conformance, name):
    folder = conformance / "checkpoints"
    original = load_file(folder / "original" / "model.safetensors")
    summary = report("inspect", folder / name)["summary"]
    assert summary["parameters"] == sum(tensor.numel() for tensor in original.values())
    assert summary["tensor_count"] == len(original)
    assert summary["producer"][:2] == {"ct": "co"}.get(name[:2], name[:2])


@pytest.mark.parametrize("name", ["container-dcp", "container-torch-train", "container-sharded"])
def test_any_container_serves_as_the_reference(conformance, name):
    folder = conformance / "checkpoints"
    by_file, _ = expectations(folder / "ct-nvfp4")
    found = rows("stats", folder / "ct-nvfp4", "--reference", folder / name)
    for key, tensor in by_file[folder / "ct-nvfp4"].items():
        assert found[key]["sqnr_db"] == pytest.approx(tensor["sqnr_db"], abs=0.01)


def test_a_folder_of_dumps_has_rows_by_path_with_step_and_rank(conformance):
    found = report("stats", conformance / "checkpoints" / "te-dump")["tensors"]
    assert len({row["name"] for row in found}) == 11
    for row in found:
        assert row["name"].startswith(f"tensor_dumps/rank_0/iter_000{row['step']}/decoder_0_")
        assert (row["rank"], row["origin"]) == (0, "stored" if row["step"] == 100 else "simulated")
        assert row["sqnr_db"] > 15


def test_awqs_factors_are_all_undone_though_some_are_not_stored(conformance):
    folder = conformance / "checkpoints"
    args = folder / "modelopt-nvfp4-awq", "--reference", folder / "original"
    assert "transform-lost" not in codes(report("check", *args, "--min", "sqnr_db=19.5"))


def test_a_swizzle_that_the_file_does_not_record_is_reported(conformance):
    assert "scale-layout-guess" in codes(
        report("stats", conformance / "checkpoints" / "modelopt-nvfp4-swizzled")
    )


def test_transformer_engine_statistics(conformance):
    golden = load_file(conformance / "golden" / "te_stats.safetensors")
    for case in {key.split("/")[0] for key in golden}:
        x = golden[f"{case}/x"]
        te = {
            key.split("/")[2]: v.item()
            for key, v in golden.items()
            if key.startswith(f"{case}/stats/")
        }
        path = saved("x.safetensors", {"x": x})
        found = report(
            "stats",
            path,
            "--format",
            "mxfp8,nvfp4,nvfp4:2d",
            "--orientation",
            "both",
            "--metrics",
            "all",
        )
        mx, mx_col, nv, _, tiles, _ = found["tensors"]
        ours = {key: mx[key] for key in ("min", "max", "mean", "l1_norm")} | {
            "cur_amax": mx["amax"],
            "dynamic_range": float("inf") if mx["dynamic_range"] is None else mx["dynamic_range"],
            "max_blockwise_dynamic_range_block_size_32_dims_1": mx["max_blockwise_dynamic_range"],
            "max_blockwise_dynamic_range_block_size_32_dims_1_max_over_orientations": max(
                row["max_blockwise_dynamic_range"] for row in (mx, mx_col)
            ),
            "max_blockwise_dynamic_range_block_size_16_dims_2": tiles[
                "max_blockwise_dynamic_range"
            ],
            "mxfp8_underflows%": mx["underflow_pct"],
            "mxfp8_underflows%_columnwise": mx_col["underflow_pct"],
        }
        if "subnormal" not in case:  # there Transformer Engine's fp32 squares vanish
            ours |= {
                "l2_norm": mx["l2_norm"],
                "std": mx["std"] * (x.numel() / (x.numel() - 1)) ** 0.5,
            }
        if not nv["flushed_blocks"] and "subnormal" not in case:  # it counts codes, not values
            ours["nvfp4_underflows%"] = nv["underflow_pct"]
        assert ours == pytest.approx({key: te[key] for key in ours}, rel=1e-4, abs=1e-6), case
        for row, suffix in ((mx, ""), (mx_col, "_columnwise")):
            for key in ("scale_inv_min", "scale_inv_max"):
                if byte := te[f"mxfp8_{key}{suffix}"]:
                    hidden_by_te = key.endswith("min") and row[key] == 2.0**-127
                    assert hidden_by_te or row[key] == 2.0 ** (byte - 127)
