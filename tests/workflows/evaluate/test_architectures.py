"""Each architecture gives the logits that transformers gives it, a block at a time."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fpqcli.models import sources
from fpqcli.models.streaming import attention, comparing, lockstep
from support.cli import codes, error, fpq, report
from support.models import language_model, save_language_model, write_text
from support.quality import evaluated, figures, log_probabilities

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
GROUPS = {
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 2,
}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
LINEAR |= {f"linear_{key}": 16 for key in ("key_head_dim", "value_head_dim")}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "gemma2": {"head_dim": 32, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "intermediate_size": 64,
        "sliding_window": 8,
    },
    "deepseek_v3": EXPERTS | LATENT | GROUPS,
    "gpt2": {},
    "llama4_text": {
        "num_local_experts": 2,
        "intermediate_size_mlp": 64,
        "head_dim": 32,
        "pad_token_id": 0,
    },
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 2.0},
    "gpt_neox": {},
    "gemma3": None,
    "qwen3_next": EXPERTS | LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_5_text": LINEAR,
    "gemma4_text": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "sliding_window": 8,
        "head_dim": 32,
        "global_head_dim": 32,
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": 64,
    },
    "nemotron_h": EXPERTS
    | {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3, "head_dim": 32}
    | {
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 1,
        "ssm_state_size": 16,
        "chunk_size": 16,
    }
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
    "glm4_moe": EXPERTS | GROUPS | {"head_dim": 32},
    "glm4_moe_lite": EXPERTS | LATENT | GROUPS,
}


def built(kind):
    import transformers

    if kind != "gemma3":
        return language_model(kind, torch.float32, **ARCHITECTURES[kind])
    text = language_model("gemma3_text", head_dim=32, sliding_window=8).config
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=63
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_a_changed_model_has_the_figures_that_transformers_gives(kind, ids, monkeypatch):
    monkeypatch.setattr(sources, "_BAND_ITEMS", 64)
    monkeypatch.setattr(lockstep, "_LOGIT_ITEMS", 64 * 10)
    monkeypatch.setattr(comparing, "_HIDDEN_BYTES", 80_000)
    monkeypatch.setattr(attention, "_LONGEST_WHOLE", 8)
    monkeypatch.setattr(attention, "_BAND_ITEMS", 1)
    torch.manual_seed(0)
    other = copy.deepcopy(model := built(kind))
    for parameter in other.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    save_language_model(model, "m"), save_language_model(other, "other")
    expected = figures(*(log_probabilities(own, ids) for own in (model, other)), ids)
    found = evaluated("other", "--reference", "m")["stored"]
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("kind", [kind for kind in ARCHITECTURES if kind != "gpt2"])
def test_a_simulation_is_what_quantize_would_write(kind):
    save_language_model(built(kind), "m")
    write_text("text.txt", 200)
    fpq("capture", "m", "--text", "text.txt", "--length", 32, "--no-gradients", "--output", "dump")
    fmt = "mxfp4" if kind == "gpt_oss" else "nvfp4"
    flags = "--format", fmt, "--dump", "dump", "--method", "search"
    fpq("quantize", "m", *flags, "--output", "q")
    found = evaluated("q", "--reference", "m", *flags)
    assert found["stored"]["weight_only"] == found[fmt]["weight_only"] == (kind == "gpt_oss")
    assert found["stored"]["bits_per_element"] == found[fmt]["bits_per_element"]
    # A last bit of a weight can move an input across a rounding boundary.
    assert found["stored"]["kl_mean"] == pytest.approx(found[fmt]["kl_mean"], rel=0.03)


@pytest.mark.parametrize(
    "kind", ["qwen3_next", "gemma4_text", "nemotron_h", "glm4_moe_lite", "gpt_oss"]
)
def test_a_hybrids_kl_is_explained_with_its_kv_cache(kind):
    np.save("ids.npy", np.random.default_rng(0).integers(1, 60, (16, 40)))
    save_language_model(built(kind), "m")
    found = report(
        "eval", "m", "--tokens", "ids.npy", "--format", "mxfp8", "--kv-cache", "fp8", "--explain"
    )
    assert {row["part"] for row in found["shares"]} == {"weight", "input", "kv_cache"}
    ratio = sum(row["kl"] for row in found["shares"]) / found["models"][0]["kl_mean"]
    assert (abs(ratio - 1) > 0.1) == ("shares-inexact" in codes(found))
    # A token that goes to another expert adds to the KL, and has no slope.
    assert (0.8 if kind == "gemma4_text" else 0.2) < ratio < 1.2


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_the_streamed_capture_records_the_inputs_that_the_whole_model_does(kind):
    save_language_model(built(kind), "m")
    write_text("text.txt", 64)
    for folder, flags in (("whole", []), ("streamed", ["--no-gradients"])):
        fpq("capture", "m", "--text", "text.txt", "--length", 32, "--output", folder, *flags)
    whole, streamed = (
        load_file(f"{f}/rank_0/step_000001.safetensors") for f in ("whole", "streamed")
    )
    assert streamed.keys() == {name for name in whole if not name.endswith("output_grad")}
    for name, rows in streamed.items():
        torch.testing.assert_close(rows, whole[name], rtol=1e-4, atol=1e-5)
    assert evaluated("m", "--format", "mxfp8", "--dump", "streamed")["mxfp8"]["kl_mean"] > 0


def test_a_model_that_multiplies_by_a_layers_weight_itself_is_refused(ids):
    save_language_model(language_model("mamba", state_size=4), "m")
    assert "weight outside that layer" in error("eval", "m", "--tokens", "ids.npy")


def test_an_infinite_setting_is_read_as_transformers_saves_it(ids):
    model = language_model(
        "mamba2", torch.float32, num_heads=8, head_dim=16, n_groups=1, state_size=4, chunk_size=16
    )
    save_language_model(model, "m")
    expected = figures(*[log_probabilities(model, ids)] * 2, ids)["perplexity"]
    assert evaluated("m", "--reference", "m")["stored"]["perplexity"] == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("width", [32, 64])
@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_square_stack_of_experts_lies_as_its_sibling_does(width, is_flipped, ids):
    model = language_model(
        "qwen3_moe",
        torch.float32,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=width,
    )
    save_language_model(model, "m"), save_language_model(model, "stacked")
    arrays = {
        n: (a.mT if is_flipped and a.ndim == 3 else a).contiguous()
        for n, a in model.state_dict().items()
    }
    save_file(arrays, "stacked/model.safetensors")
    assert evaluated("stacked", "--reference", "m")["stored"]["kl_mean"] < 1e-6
