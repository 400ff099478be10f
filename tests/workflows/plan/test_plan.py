import re
import tomllib
from itertools import product
from pathlib import Path

import pytest
import torch
from torch import nn

from support.cli import codes, error, fpq, report, rows, saved
from support.models import Net, batches, captured, observed, output_sums
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
PLAN = ("plan", "net.safetensors", "--dump", "dump")
ROLES = (("gate_proj", "up_proj"), ("down_proj",))
UNITS = [[f"layers.{n}.{role}" for role in roles] for n in range(2) for roles in ROLES]
#: A layer has 2,048 weights. Its scales are padded to 128 rows of 4, and NVFP4 has an fp32 one.
BYTES = {"nvfp4": 1024 + 512 + 4, "mxfp8": 2048 + 512, "float32": 4 * 2048}


def expected_damages(model, weight_only=False, graded=True):
    seen, damages = observed(model, batches()), {}
    for unit, fmt in product(UNITS, ("nvfp4", "mxfp8")):
        weights = {name: model.get_submodule(name).weight.detach() for name in unit}
        amax = max(float(weight.abs().max()) for weight in weights.values())
        for name, weight in weights.items():
            signal, noise, damage = output_sums(weight, *seen[name], fmt, weight_only, amax)
            damages[name, fmt] = damage / 2 if graded else noise / signal
            damages[name, "float32"] = 0
    return damages


def best(damages, formats, bits):
    choices = (
        {name: fmt for unit, fmt in zip(UNITS, picks, strict=True) for name in unit}
        for picks in product(formats, repeat=len(UNITS))
    )
    fitting = (c for c in choices if 8 * sum(map(BYTES.get, c.values())) <= bits * 6 * 2048)
    return min(fitting, key=lambda choice: sum(map(damages.get, choice.items())))


def formats_of(document):
    return {row["name"].removesuffix(".weight"): row["format"] for row in document["tensors"]}


@pytest.mark.parametrize(
    ("bits", "flags"),
    [
        (6.1, ()),
        (7.5, ()),
        (8.7, ("--weight-only",)),
        (13, ("--format", "nvfp4,mxfp8,bf16")),
    ],
)
def test_the_plan_is_the_best_that_brute_force_finds(bits, flags):
    model = Net()
    captured(model, batches())
    found = report(*PLAN, "--bits", bits, "--method", "nearest", *flags)
    damages = expected_damages(model, "--weight-only" in flags)
    assert formats_of(found) == best(damages, list(BYTES)[: 2 + ("--format" in flags)], bits)
    for row, chosen in zip(found["tensors"], formats_of(found).items(), strict=True):
        assert row["damage"] == pytest.approx(damages[chosen], rel=1e-3, abs=0)
        assert row["total_bytes"] == BYTES[row["format"]]
    (point,) = (point for point in found["tradeoff"] if point["chosen"])
    assert point["total_bytes"] == sum(map(BYTES.get, formats_of(found).values()))
    assert point["damage"] == pytest.approx(sum(row["damage"] for row in found["tensors"]), abs=0)
    assert found["tradeoff"][0]["total_bytes"] == 6 * BYTES["nvfp4"]
    assert found["damage_measure"] == "sensitivity"


@pytest.mark.parametrize("frozen", [False, True])
def test_without_gradients_for_every_layer_it_says_that_it_uses_output_error(frozen):
    model = Net()
    expected = best(expected_damages(model, graded=False), ("nvfp4", "mxfp8"), 8)
    model.layers[0].requires_grad_(not frozen)
    captured(model, batches(), backward=frozen)
    found = report(*PLAN, "--bits", 8)
    assert (formats_of(found), found["damage_measure"]) == (expected, "output_error")
    assert "output error" in fpq(*PLAN, "--bits", 8).stderr


def test_every_command_takes_the_plan():
    model = Net()
    captured(model, batches(), exclude="*1.down_proj")
    extras = {"embed_tokens.weight": gaussian(8, 32).half(), "stem.weight": gaussian(4, 4, 3, 3)}
    saved("net.safetensors", model.state_dict() | extras)
    candidates = ("--format", "mxfp8,bfloat16", "--rule", "*.down_proj.weight=nvfp4")
    found = report(*PLAN, "--bits", 19, *candidates, "--output", "p.toml")
    assert codes(found) == ["left-unquantized"]
    planned = {row["name"]: row["format"] for row in found["tensors"]}
    scaled = {name: fmt for name, fmt in planned.items() if fmt != "float32"}
    assert set(planned.values()) == set(BYTES)
    assert tomllib.loads(Path("p.toml").read_text())["version"] == 1

    def run(command, *flags):
        document = report(command, "net.safetensors", "--config", "p.toml", *flags)
        assert set(codes(document)) <= {"no-model-config"}
        return {row["name"]: row["format"] for row in document["tensors"]}

    assert run("stats") == run("check", "--min", "sqnr_db=15") == scaled
    assert run("quantize", "--output", "out") == scaled
    assert {name: row["format"] for name, row in rows("stats", "out").items()} == scaled
    rest = {"layers.1.down_proj.weight": "float32", "stem.weight": "float32"}
    assert run("size") == planned | rest | {"embed_tokens.weight": "float16"}
    assert run("inspect").keys() > planned.keys()


@pytest.mark.parametrize(("flag", "too_small"), [("--bits", "4"), ("--size", "1KiB")])
def test_a_budget_that_cannot_be_met_gives_the_least_that_can(flag, too_small):
    captured(Net(), batches())
    message = error(*PLAN, flag, too_small, "--output", "plan.toml")
    assert not Path("plan.toml").exists()
    number, unit = re.search(rf"{flag} ([0-9.]+)(\w*)\.$", message).groups()
    assert set(formats_of(report(*PLAN, flag, number + unit)).values()) == {"nvfp4"}
    assert "The least" in error(*PLAN, flag, f"{float(number) - 0.011:.3f}{unit}")


def test_size_bounds_the_file_that_is_written_even_with_no_padding_to_spare():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(6)))
    captured(model, [gaussian(4, 128)])
    found = report(*PLAN, "--size", "0.08MB", "--output", "plan.toml")
    fpq("quantize", *PLAN[1:], "--config", "plan.toml", "--output", "out")
    (point,) = (point for point in found["tradeoff"] if point["chosen"])
    size, upgrade = Path("out/model.safetensors").stat().st_size, 128 * 128 * 3.75 / 8
    assert 80_000 - upgrade < size <= point["model_bytes"] <= 80_000


@pytest.mark.parametrize("fmt", ["nvfp4", "nvfp4:2d", "mxfp8"])
@pytest.mark.parametrize("inputs", [(), ("--weight-only",)])
def test_size_allows_what_is_written_but_for_a_few_digits_of_the_header(fmt, inputs):
    captured(Net(), batches(1))
    fpq("quantize", *PLAN[1 : 2 if inputs else 4], "--format", fmt, "--output", "out")
    size = Path("out/model.safetensors").stat().st_size
    (point,) = report(*PLAN, *inputs, "--format", fmt, "--size", size + 100)["tradeoff"]
    assert point["model_bytes"] >= size
    assert "The least" in error(*PLAN, *inputs, "--format", fmt, "--size", size - 1)


def test_only_a_plan_or_a_report_is_replaced():
    captured(Net(1), batches(1))
    Path("model").mkdir()
    Path("net.safetensors").rename("model/model.safetensors")
    plan = ("plan", "model", "--dump", "dump", "--bits", 9)
    for name, text in {"pyproject.toml": "[project]", "model/tokenizer.json": "{}"}.items():
        Path(name).write_text(text)
        assert "Name another file" in error(*plan, "--output", name)
        assert Path(name).read_text() == text
    Path("model/p.toml").touch()
    for _ in range(2):
        fpq(*plan, *(f"--output=model/p.{kind}" for kind in ("toml", "json", "csv", "html")))


@pytest.mark.parametrize("flags", [(), ("--weight-only",)])
def test_a_plan_says_whether_inputs_are_quantized(flags):
    captured(Net(1), batches(1))
    fpq(*PLAN, "--bits", 9, *flags, "--output", "plan.toml")
    quantize = ("quantize", "net.safetensors", "--config", "plan.toml", "--force", "--output", "o")
    written = report(*quantize, "--dump", "dump")
    assert {row["weight_only"] for row in written["tensors"]} == {bool(flags)}
    assert "weight-only-plan" not in codes(written)


def test_quantizing_inputs_against_a_plan_of_release_0_2_is_warned_of():
    captured(Net(1), batches(1))
    heading = "# From `fpq plan`: 4.5 bits for a weight, with inputs in high precision."
    Path("old.toml").write_text(f'{heading}\n[[rule]]\nmatch = "*"\nformat = "nvfp4"\n')
    quantize = ("quantize", "net.safetensors", "--config", "old.toml", "--force", "--output", "o")
    assert "weight-only-plan" not in codes(report(*quantize))
    assert "weight-only-plan" in codes(report(*quantize, "--dump", "dump"))


def test_a_plan_that_quantizes_nothing_has_no_next_step():
    captured(Net(1), batches(1))
    printed = fpq(*PLAN, "--bits", 32, "--format", "nvfp4,bf16", "--output", "plan.toml").stdout
    assert "nothing to quantize" in printed
    assert "Next" not in printed


def test_rules_narrow_the_candidates_of_all_the_layers_that_are_fused():
    captured(Net(), batches())
    pinned = formats_of(report(*PLAN, "--bits", 7.4, "--rule", "layers.0.up_proj.weight=mxfp8"))
    assert [name for name, fmt in pinned.items() if fmt == "mxfp8"] == UNITS[0]
    found = report(*PLAN, "--bits", 9, "--exclude", "layers.0.up_proj.weight")
    assert not formats_of(found).keys() & UNITS[0]
    assert "fused with" in found["findings"][0]["message"]
    assert codes(report(*PLAN, "--bits", 11, "--rule", "*=mxfp8")) == ["no-choice"]
    assert "in common" in error(*PLAN, "--bits", 9, "--rule", "*.up_proj.weight=mxfp4")


def test_fused_layers_that_the_dump_has_only_some_of_are_left():
    captured(Net(1), batches(), exclude="*up_proj")
    assert list(formats_of(report(*PLAN, "--bits", 16))) == ["layers.0.down_proj"]


def test_a_format_whose_blocks_do_not_fit_is_no_candidate():
    captured(nn.Sequential(nn.Linear(32, 48), nn.Linear(48, 40), nn.Linear(40, 8)), batches())
    found = report(*PLAN, "--bits", 16)
    assert formats_of(found) == {"0": "mxfp8", "1": "nvfp4"}
    assert [(f["code"], f["name"]) for f in found["findings"]] == [("left-unquantized", "2.weight")]


def test_names_stay_text_in_the_rules():
    names = ["a*", "ab", 'q"\\\n\x7f\x1b[é', "x[0]", "x0"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Linear(32, 32))
    captured(model, batches())
    pins = [word for name in ("a[*]", "x[[]0]") for word in ("--rule", f"{name}.weight=mxfp4")]
    printed = fpq(*PLAN, "--bits", 16, *pins, "--all", "--output", "plan.toml").stdout
    assert "\x1b" not in printed
    expected = dict(zip(names, ("mxfp4", "mxfp8", "mxfp8", "mxfp4", "mxfp8"), strict=True))
    assert formats_of(report("stats", "net.safetensors", "--config", "plan.toml")) == expected


def test_the_view_shows_the_tradeoff_and_the_next_step():
    captured(Net(), batches())
    printed = fpq(*PLAN, "--bits", 7.5, "--output", "plan.toml").stdout
    assert re.search(r"\n +6\.016 .* 100\.0%\n", printed)
    assert re.search(r"\nthis plan +7\.344 ", printed)
    assert "Next: fpq quantize net.safetensors --config plan.toml --dump dump" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "give one budget"),
        (("--bits", 6, "--size", "1GB"), "give one budget"),
        (("--bits", "nan"), "--bits must be"),
        (("--size", "big"), "40GB"),
        (("--bits", 9, "--format", "nvfp4,int8"), "int8 is no candidate"),
        (("--bits", 9, "--format", "bfloat16"), "no layer can be quantized"),
        (("--bits", 9, "--output", "plan.txt"), ".toml"),
    ],
)
def test_bad_requests_are_explained(flags, message):
    captured(Net(1), batches(1))
    assert message in error(*PLAN, *flags)


def test_it_needs_a_dump_and_sound_weights():
    model = Net(1)
    captured(model, batches(1))
    assert "fpq capture MODEL --text FILE" in error(*PLAN[:2], "--bits", 9)
    model.layers[0].up_proj.weight.data[0, 0] = torch.inf
    saved("net.safetensors", model.state_dict())
    assert "layers.0.up_proj.weight holds NaN or Inf" in error(*PLAN, "--bits", 9)
