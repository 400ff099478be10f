"""The page of `fpq eval` draws what its JSON holds, which other tests hold to transformers."""

import json
from pathlib import Path

import pytest

from fpqcli.models.streaming import tokens
from support.cli import fpq
from support.models import language_model, save_language_model, write_text
from support.pages import figures, packed, point_at, table, traces, written

pytestmark = pytest.mark.usefixtures("workdir")
TEXT = "--text", "text.txt", "--steps", 3, "--length", 16


@pytest.fixture(autouse=True)
def _model(workdir):
    save_language_model(language_model(), "model")
    write_text("text.txt", 60)


@pytest.mark.exhaustive
def test_quality_drift_layers_and_tokens_are_drawn_and_text_stays_text(visit, monkeypatch):
    monkeypatch.setattr(tokens, "decoder_of", lambda _: lambda ids: f"<img src=x>\n{ids[-1]}")
    args = "eval", "model", *TEXT, "--max", "kl_mean@nvfp4=1e-9", "-o", "r.json"
    page, found = visit(written(*args, status=1)), json.loads(Path("r.json").read_text())
    assert page.locator(".verdict").text_content().startswith("Failed1 error in 1 variant")
    limit = "kl_mean at most 1e-09 in nvfp4"
    assert figures(page.locator(".context")) == {"Text": "text.txt", "Limit": limit}

    chart = page.locator("#quality .chart")
    *points, floor = traces(chart)
    assert floor["y"] == pytest.approx([found["noise_floor_kl"]] * 2)
    lines = traces(page.locator("#drift .chart"))
    for row, point, line in zip(found["models"], points, lines, strict=True):
        expected = [row[key] for key in ("bits_per_element", "kl_mean", "kl_stderr")]
        assert point["x"] + point["y"] + point["error_y"]["array"] == pytest.approx(expected)
        own = [r for r in found["layers"] if (r["variant"], r["kind"]) == (row["variant"], "block")]
        assert line["y"] == pytest.approx([r["sqnr_db"] for r in own])
    assert point_at(chart, *expected[:2])[0] == "nvfp4"

    inputs = [r for r in found["layers"] if (r["variant"], r["kind"]) == ("nvfp4", "linear")]
    worst = max(inputs, key=lambda row: row["input_underflow_pct"])
    share = f"{worst['input_underflow_pct']:.3g}"
    assert table(page, ".flush")[0] == {"layer": worst["name"], "% of inputs": share}
    for variant in ("nvfp4", "mxfp8"):
        page.locator("#damage").get_by_role("button", name=variant).click()
        texts = [r["context"] for r in found["worst_tokens"] if r["variant"] == variant]
        shown = page.locator(".passage").all_text_contents()
        assert shown == [text.replace("\n", r"\n") for text in texts] != []
    assert page.locator("img").count() == 0


@pytest.mark.exhaustive
def test_a_stored_model_with_no_quantized_inputs_names_its_reference(visit):
    fpq("quantize", "model", "--format", "nvfp4", "-o", "q")
    page = visit(written("eval", "q", "--reference", "model", *TEXT), width=390)
    assert figures(page.locator(".context"))["Reference"] == "model"
    assert "none is clipped or flushed" in page.locator("#damage").text_content()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.exhaustive
def test_a_variant_that_gives_nan_has_no_figures():
    model = language_model()
    model.model.layers[0].input_layernorm.weight.data[0] = float("nan")
    save_language_model(model, "broken")
    (card,) = packed("eval", "broken", "--reference", "model", *TEXT, status=1).data["cards"]
    assert (card["figures"][0]["text"], "NaN" in card["caveat"]) == ("-", True)
