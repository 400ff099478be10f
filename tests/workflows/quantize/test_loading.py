"""Written checkpoints, as compressed-tensors and transformers read them."""

import json
from pathlib import Path

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import is_match
from safetensors.torch import load_file

from fpq_kernels import dequantize, quantize
from support.cli import codes, fpq, report, rows, saved
from support.models import language_model, save_language_model, write_text
from support.oracle import sqnr_db
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")
MIXED = ("--rule", "*.0.self_attn.*=mxfp8", "--rule", "*.1.mlp.down*=mxfp4", "--format", "nvfp4")
PRESETS = {
    "nvfp4-pack-quantized": "NVFP4",
    "mxfp4-pack-quantized": "MXFP4",
    "mxfp8-quantized": "MXFP8",
}


def round_trip(x, fmt, amax):
    fixed = amax.float().reshape(1) if fmt == "nvfp4" else None
    return dequantize(*quantize(x, fmt, amax=fixed, backend="reference"), fmt, shape=x.shape)


def dequantized(model, formats):
    """Gives the model our own decoding of its weights."""
    state = {name: weight.clone() for name, weight in model.state_dict().items()}
    for name, fmt in formats.items():
        parent, role, _ = name.rsplit(".", 2)
        sets = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), (role,))
        fused = next(roles for roles in sets if role in roles)
        amax = max(state[f"{parent}.{other}.weight"].abs().max() for other in fused)
        model.get_parameter(name).data.copy_(round_trip(state[name], fmt, amax))
    return model


def load(**options):
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, **options
    )
    assert not any(info.values()), info
    return model


def config():
    settings = json.loads(Path("out/config.json").read_text())["quantization_config"]
    return QuantizationConfig.model_validate(settings)


def written(*flags):
    found = rows("quantize", "model", "--output", "out", "--method", "nearest", *flags)
    linted = report("lint", "out", "--reference", "model")
    assert [finding for finding in linted["findings"] if finding["severity"] != "info"] == []
    return {name: row["format"] for name, row in found.items()}


def notes(*flags):
    return codes(report("quantize", "model", "--output", "out", "--force", *flags))


@torch.no_grad()
def logits(model):
    return model(torch.arange(24)[None]).logits.float()


def assert_same_logits(found, expected):
    """The library applies NVFP4's two scales in its own order, which can move a bf16 weight."""
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("flags", "tied"),
    [
        (("--format", "nvfp4"), True),
        (("--format", "mxfp8", "--exclude", "*.1.mlp.*"), False),
        (("--format", "mxfp4"), False),
        (MIXED, True),
        ((*MIXED, "--rule", "lm_head.weight=mxfp8"), False),
    ],
)
def test_transformers_gives_the_logits_of_our_own_dequantized_weights(flags, tied):
    model = language_model(tie_word_embeddings=tied)
    save_language_model(model, "model", max_shard_size="40KB")
    original, formats = logits(model), written(*flags)
    if "lm_head.weight" in formats:
        head = model.lm_head.weight.data
        head.copy_(round_trip(head, formats.pop("lm_head.weight"), None))
    found, expected = logits(load()), logits(dequantized(model, formats))
    assert sqnr_db(original, found) < 30, "quantization shows"
    assert_same_logits(found, expected)


def test_names_without_the_wrapper_that_transformers_adds_still_match():
    model = language_model(tie_word_embeddings=True)
    save_language_model(model, "model")
    saved("model/model.safetensors", model.model.state_dict(), format="pt")
    formats = {f"model.{name}": fmt for name, fmt in written(*MIXED).items()}
    assert_same_logits(logits(load()), logits(dequantized(model, formats)))


def test_the_three_steps_give_a_checkpoint_whose_inputs_are_quantized_as_planned():
    model = language_model()
    save_language_model(model, "model")
    write_text("text.txt", 200)
    fpq("capture", "model", "--text", "text.txt", "--output", "dump")
    plan = rows("plan", "model", "--dump", "dump", "--bits", 7.5, "--output", "plan.toml")
    formats = written("--config", "plan.toml", "--dump", "dump")
    assert formats == {name: row["format"] for name, row in plan.items()}
    assert set(formats.values()) == {"nvfp4", "mxfp8"}
    loaded, x = load(), gaussian(64, 64).bfloat16() / 4
    logits(loaded)
    dequantized(model, formats)
    for name, fmt in formats.items():
        if name.endswith(("q_proj.weight", "up_proj.weight")):
            layer = loaded.get_submodule(name.removesuffix(".weight"))
            amax = 2688 / layer.input_global_scale.data if fmt == "nvfp4" else None
            weight, found = model.get_parameter(name).data.float(), layer(x).detach().float()
            as_planned = sqnr_db(round_trip(x, fmt, amax) @ weight.T, found)
            assert as_planned > sqnr_db(x.float() @ weight.T, found) + 6, name
    for group in config().config_groups.values():
        preset = preset_name_to_scheme(PRESETS[group.format], ["Linear"])
        for ours, theirs in zip(
            *((s.weights, s.input_activations) for s in (group, preset)), strict=True
        ):
            free = {"observer", "zp_dtype"}
            assert ours.model_dump(exclude=free) == theirs.model_dump(exclude=free)


def test_a_head_that_transformers_renames_is_still_known():
    model = language_model("gpt_neox", num_hidden_layers=1)
    save_language_model(model, "model")
    assert "embed_out.weight" in written("--format", "mxfp4", "--rule", "embed_out.weight=mxfp8")
    for layer in (m for m in model.modules() if isinstance(m, torch.nn.Linear)):
        fmt = "mxfp8" if layer is model.get_output_embeddings() else "mxfp4"
        layer.weight.data.copy_(round_trip(layer.weight.data, fmt, None))
    assert_same_logits(logits(load()), logits(model))


@torch.no_grad()
def test_a_vision_model_whose_layers_are_all_renamed_loads():
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 64, "intermediate_size": 64, "image_size": 16, "initializer_range": 0.1}
    settings = ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = ViTForImageClassification(settings).bfloat16().eval()
    model.save_pretrained("model")
    written("--format", "mxfp8")
    for layer in (m for m in model.vit.modules() if isinstance(m, torch.nn.Linear)):
        layer.weight.copy_(round_trip(layer.weight, "mxfp8", None))
    x, loaded = gaussian(4, 3, 16, 16).bfloat16(), ViTForImageClassification.from_pretrained("out")
    assert_same_logits(loaded(x).logits.float(), model(x).logits.float())
    assert notes("--format", "mxfp8", "--exclude", "*.key.*")[-1] == "may-be-renamed"


def test_a_model_in_another_dtype_loads_as_its_finding_says():
    model = language_model(dtype=torch.float16, num_hidden_layers=1)
    save_language_model(model, "model")
    assert notes("--format", "mxfp8") == ["load-as-bfloat16"]
    expected = logits(dequantized(model, written("--format", "mxfp8", "--force")))
    assert sqnr_db(expected, logits(load(dtype=torch.bfloat16))) > 30


def test_experts_in_high_precision_are_warned_of_where_they_do_not_load():
    save_language_model(language_model("mixtral", num_local_experts=2), "model")
    for fmt, left in (("nvfp4", "*.experts.*"), ("mxfp4", "*.0.block_sparse_moe.experts.*")):
        assert notes("--format", fmt, "--exclude", left) == ["experts-need-engine"]
    assert notes("--format", "mxfp8", "--exclude", "*.experts.*") == []
    load()


@pytest.mark.parametrize("kind", ["mixtral", "phimoe"])
def test_experts_load_and_the_router_stays(kind):
    model = language_model(kind, num_local_experts=3)
    save_language_model(model, "model")
    formats = written("--format", "mxfp4")
    assert len(formats) == 2 * (4 + 3 * 3)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.data.copy_(round_trip(weight.data, "mxfp4", None))
    assert torch.equal(logits(load()), logits(model))


def test_experts_that_no_token_reached_share_their_blocks_format_and_widest_input_range():
    model = language_model("mixtral", num_local_experts=8, num_hidden_layers=1)
    save_language_model(model, "model")
    Path("text.txt").write_text("w5 " * 32)  # Every position goes to the same two experts.
    fpq("capture", "model", "--text", "text.txt", "--output", "dump")
    seen = load_file("dump/rank_0/step_000000.safetensors")
    hidden = [x for name, x in seen.items() if name.endswith("down_proj.input")]
    plan = report("plan", "model", "--dump", "dump", "--bits", 6)
    assert codes(plan) == ["not-in-dump"] * 3 * (8 - len(hidden))
    assert [row["format"] for row in plan["tensors"] if "experts" in row["name"]] == ["nvfp4"] * 24
    written("--format", "nvfp4", "--dump", "dump")
    arrays = load_file("out/model.safetensors")
    scales = [float(x) for name, x in arrays.items() if name.endswith("w2.input_global_scale")]
    assert scales == pytest.approx([2688 / float(torch.cat(hidden).abs().max())] * 8, rel=0.01)
    again = report("quantize", "model", "--output", "out", "--format", "mxfp8", "--force")
    assert codes(again) == ["experts-need-engine"]


def test_the_configuration_gives_each_module_its_own_format_and_no_other():
    blocks = [f"model.layers.{n}.mlp" for n in (1, 2, 11, 12)]
    names = [f"{block}.experts.{e}.w{k}" for block in blocks for e in (0, 1) for k in (1, 2, 3)]
    names += [f"{block}.{role}" for block in blocks for role in ("gate", "shared_experts.fc")]
    names += ["vision.layers.1.mlp.shared_experts.fc", "odd+(name)", "oddd(name)"]
    saved("model/model.safetensors", {f"{name}.weight": gaussian(16, 32) for name in names})
    rules = ("*.1.mlp.experts.*=mxfp8", "*.12.*=skip", "vision*=mxfp4", "odd+*=mxfp8", "*=nvfp4")
    found = rows("quantize", "model", "--output", "out", *(f"--rule={rule}" for rule in rules))
    settings, module = config(), torch.nn.Linear(1, 1)
    for name in names:
        # vLLM asks about an expert's projections by these names, whatever the file calls them.
        asked = name.replace("w1", "gate_proj").replace("w2", "down_proj")
        groups = settings.config_groups.values()
        matched = [PRESETS[g.format].lower() for g in groups if is_match(asked, module, g.targets)]
        row = found.get(f"{name}.weight")
        assert matched == ([row["format"]] if row else []), name
        assert is_match(asked, module, settings.ignore) == (row is None), name
    assert len(found) == 3 * 7 + 3
