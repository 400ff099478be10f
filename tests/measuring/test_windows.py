"""No figure depends on how a matrix is cut into windows."""

import pytest

from fpq_kernels.cpu.backend import CpuBackend
from fpq_kernels.scan import patches
from support.cli import assert_same_rows, codes, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("shape", [(1, 2**31 + 5), (130, 2**24), (2**26, 33), (46400, 46400)])
def test_windows_are_bounded_and_cover_the_matrix(shape):
    sizes = [(r.stop - r.start) * (c.stop - c.start) for r, c in patches(shape, 2**23)]
    assert sum(sizes) == shape[0] * shape[1]
    assert max(sizes) <= 2**24


def whole_and_cut(monkeypatch, *args):
    whole = report("stats", *args, "--orientation", "both")
    monkeypatch.setattr(CpuBackend, "max_items", 1)
    cut = report("stats", *args, "--orientation", "both")
    assert_same_rows(cut, whole)
    return whole, cut


def test_simulations_and_their_outliers(monkeypatch):
    x = gaussian(150, 300)
    x[:, 290] *= 30
    formats = "mxfp8,mxfp4:floor,nvfp4:2d:sr,nvfp4:rht,nvfp4:rowscaled,fp8,fp8:row,fp8:128x128"
    whole, cut = whole_and_cut(monkeypatch, saved("m.safetensors", {"w": x}), "--format", formats)
    assert_same_rows({"tensors": cut["hotspots"]}, {"tensors": whole["hotspots"]})


def test_outliers_summed_while_measuring_are_those_of_the_references_own_pass():
    x = gaussian(3, 150, 320).bfloat16()
    x[:, :, 290] *= 30
    x[2, 9] *= 50
    path = saved("m.safetensors", {"experts.weight": x})
    ours, expected = (report("stats", path, "--backend", name) for name in ("cpu", "reference"))
    assert_same_rows({"tensors": ours["hotspots"]}, {"tensors": expected["hotspots"]})
    outliers = {(row["axis"], row["index"]) for row in ours["hotspots"] if row["outlier"]}
    assert outliers == {("row", 309), ("column", 290)}


@pytest.mark.parametrize("layout", ["comfy-nvfp4", "deepseek-fp8", "gguf-mxfp4", "ct-fp8-channel"])
def test_stored_tensors(monkeypatch, conformance, layout):
    folder = conformance / "checkpoints"
    whole_and_cut(monkeypatch, folder / layout, "--reference", folder / "original")


def test_an_axis_too_long_to_rank_leaves_the_other(monkeypatch):
    for module in ("measuring.outliers.channels", "workflows.stats"):
        monkeypatch.setattr(f"fpqcli.{module}.MAX_LINES", 100)
    x = gaussian(300, 64)
    x[:, 7] *= 30
    found = report("stats", saved("m.safetensors", {"w": x}), "--format", "mxfp8")
    assert codes(found) == ["no-hotspots"]
    assert {row["axis"] for row in found["hotspots"]} == {"column"}
    assert [row["index"] for row in found["hotspots"] if row["outlier"]] == [7]
