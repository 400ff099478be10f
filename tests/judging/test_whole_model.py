"""No gate passes a model whose plain tensors, KV-cache scales or settings were destroyed."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import fpqcli
from fpqcli.engines import model_settings
from support.cli import codes, error, fpq, report, saved
from support.models import language_model, save_language_model, write_text
from support.quality import IDS, evaluated, log_probabilities

GATES = {
    "check": ("check", "q", "--reference", "m", "--min", "sqnr_db=15"),
    "lint": ("lint", "q", "--reference", "m"),
    "diff": ("diff", "m", "q", "--format", "nvfp4"),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    root = tmp_path_factory.mktemp("sound")
    save_language_model(language_model(num_hidden_layers=4), root / "m")
    write_text(root / "text.txt", 400)
    np.save(root / "ids.npy", np.random.default_rng(0).integers(0, 64, (4, 48)))
    how = {"formats": "nvfp4", "method": "nearest", "kv_cache": "fp8"}
    fpqcli.quantize(root / "m", calibrate=root / "text.txt", output=root / "q", **how)
    return root


@pytest.fixture(autouse=True)
def _copied(sound, workdir):
    shutil.copytree(sound, workdir, dirs_exist_ok=True)


def edit_tensors(part, change, folder="q"):
    """`change` returns None to drop a tensor."""
    arrays = load_file(file := f"{folder}/model.safetensors")
    assert any(part in name for name in arrays)
    changed = {name: change(a) if part in name else a for name, a in arrays.items()}
    saved(file, {name: a for name, a in changed.items() if a is not None}, format="pt")


def edit_config(folder="q", without=(), **changes):
    config = json.loads((file := Path(folder, "config.json")).read_text())
    file.write_text(json.dumps({k: v for k, v in config.items() if k not in without} | changes))


def rope(**changes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | changes}


def failed(*args):
    return {failure["code"] for failure in report(*args, status=1)["failures"]}


@pytest.mark.parametrize("gate", GATES)
def test_a_sound_export_passes_and_is_told_what_only_text_can_show(gate):
    screen = " ".join(fpq(*GATES[gate]).stdout.split())
    assert "Not checked: its input and KV-cache scales on real text" in screen
    assert "Not checked" in fpq(*GATES[gate], "--quiet").stderr
    fpq(*GATES[gate], "-o", "r.md", "-o", "r.xml")
    assert all("on real text" in Path(name).read_text() for name in ("r.md", "r.xml"))


@pytest.mark.parametrize(
    ("part", "change", "code"),
    [
        ("lm_head", torch.zeros_like, "changed-tensor"),
        ("embed_tokens", lambda a: a.flip(0), "changed-tensor"),
        ("layers.2.input_layernorm", lambda a: 2 * a, "changed-tensor"),
        ("model.norm", lambda _: None, "missing-tensor"),
        ("layers.3.", lambda _: None, "missing-tensor"),
        ("k_scale", lambda a: a / 1000, "kv-range"),
        ("v_scale", lambda a: a * 1e6, "kv-range"),
        ("1.self_attn.v_scale", lambda a: a / 1000, "kv-range"),
        ("k_scale", lambda _: None, "missing-scale"),
        ("2.self_attn.k_scale", lambda a: -a, "bad-global-scale"),
        ("input_global_scale", lambda a: a * 1000, "input-range"),
        ("1.mlp.up_proj.input_global_scale", lambda a: a / 1e7, "input-range"),
    ],
)
def test_every_gate_fails_a_destroyed_tensor(part, change, code):
    edit_tensors(part, change)
    for args in GATES.values():
        assert code in failed(*args), args[0]


def test_nan_in_a_plain_tensor_fails_every_gate():
    edit_tensors("embed_tokens", lambda a: a * torch.nan)
    found = [failed(*args) for args in GATES.values()]
    assert found == [{"nonfinite"}, {"nonfinite-value"}, {"changed-tensor"}]


def test_the_gate_that_init_writes_covers_the_tensors_that_have_no_row():
    fpq("init", "q", "--reference", "m")
    fpq("check")
    edit_tensors("norm", torch.zeros_like)
    assert failed("check") == {"changed-tensor"}
    before = Path("fpq-baseline.json").read_text()
    fpq("check", "--update-baseline", status=1)
    assert Path("fpq-baseline.json").read_text() == before


def test_a_gate_with_no_reference_says_that_it_has_none():
    for args in (("check", "q", "--max", "nonfinite=0"), ("check", "m", "--min", "sqnr_db=5")):
        assert "are the original's (--reference)" in report(*args)["not_checked"][0]


def test_a_copy_with_nothing_quantized_is_compared_too():
    shutil.copytree("m", "copy")
    assert report("lint", "copy", "--reference", "m")["not_checked"] == []
    edit_tensors("mlp.", torch.zeros_like, "copy")
    assert failed("lint", "copy", "--reference", "m") == {"changed-tensor"}
    shutil.copytree("m", "short")
    edit_tensors("layers.3.", lambda _: None, "short")
    edit_config("short", num_hidden_layers=3)
    for args in (("lint",), ("check", "--min", "sqnr_db=40")):
        assert failed(*args, "short", "--reference", "m") == {"missing-tensor", "changed-setting"}


def test_a_table_of_integers_is_compared():
    for folder, table in (("m", torch.arange(8)), ("q", torch.arange(8).flip(0).int())):
        file = f"{folder}/model.safetensors"
        saved(file, load_file(file) | {"model.layers.0.mlp.token_to_expert": table})
    assert failed(*GATES["lint"]) == {"changed-tensor"}


def test_a_stored_head_is_held_to_the_embedding_that_it_was_tied_to():
    save_language_model(model := language_model(tie_word_embeddings=True), "tied")
    shutil.copytree("tied", "untied")
    saved("untied/model.safetensors", model.state_dict())
    edit_config("untied", tie_word_embeddings=False)
    fpq("lint", "untied", "--reference", "tied")
    edit_tensors("lm_head", lambda a: a.flip(0), "untied")
    assert failed("lint", "untied", "--reference", "tied") == {"changed-tensor"}


def is_the_same_model(folder):
    """By transformers itself."""
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, np.load("ids.npy")
    return torch.equal(
        *(log_probabilities(load(own, dtype=torch.float32), ids) for own in ("m", folder))
    )


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        (rope(rope_theta=500.0), "rope_theta"),
        ({"without": ["rope_parameters"], "rope_theta": 1e6}, "rope_theta"),
        (rope(rope_type="linear", factor=4.0), "rope_type"),
        ({"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"without": ["hidden_act"], "rms_norm_eps": 0.01}, "rms_norm_eps"),
    ],
)
def test_every_gate_fails_a_setting_that_changes_the_outputs(changes, name):
    shutil.copytree("m", "copy")
    shutil.copytree("q", "before")
    for folder in ("q", "copy"):
        edit_config(folder, **changes)
    assert not is_the_same_model("copy")
    for args in (*GATES.values(), ("diff", "before", "q"), ("diff", "m", "copy")):
        assert [f["name"] for f in report(*args, status=1)["failures"]] == [f"setting:{name}"]
    assert "FAILED: 1 setting." in fpq(*GATES["check"], status=1).stdout
    accepted = report(*GATES["lint"], "--exclude", f"setting:{name}")
    assert f"setting:{name}, left out as asked" in accepted["not_checked"]
    assert "unmatched-pattern" not in codes(accepted)


@pytest.mark.parametrize("has_transformers", [True, False])
def test_settings_that_change_nothing_raise_no_alarm(has_transformers, monkeypatch):
    shutil.copytree("m", "copy")
    changes = {"transformers_version": "4.1", "_name_or_path": "x", "use_cache": False}
    changes |= {"torch_dtype": "float16", "attention_dropout": 0.1, "initializer_range": 1.0}
    changes |= {"rope_theta": 10000, "rope_scaling": None, "pad_token_id": 3, "unsloth_fixed": True}
    edit_config("copy", ["rope_parameters", "head_dim", "mlp_bias", "dtype"], **changes)
    assert is_the_same_model("copy")
    if not has_transformers:
        monkeypatch.setattr(model_settings, "find_spec", lambda _: None)
    found = report("diff", "m", "copy")
    assert found["findings"] == []
    lone = ["setting:mlp_bias, set on one side only"]
    assert found["not_checked"] == ([] if has_transformers else lone)


def test_a_setting_that_was_dropped_is_held_to_the_default():
    edit_config("m", rms_norm_eps=0.01)
    edit_config("q", ["rms_norm_eps"])
    assert failed(*GATES["lint"]) == {"changed-setting"}


def test_two_exports_that_declare_other_schemes_differ():
    shutil.copytree("q", "before")
    settings = json.loads(Path("q/config.json").read_text())["quantization_config"]
    edit_config(quantization_config=settings | {"version": "9", "ignore": ["re:.*lm_head"]})
    fpq("diff", "before", "q")
    weight_only = {"group_0": settings["config_groups"]["group_0"] | {"input_activations": None}}
    for change in ({"kv_cache_scheme": None}, {"config_groups": weight_only}):
        edit_config(quantization_config=settings | change)
        assert failed("diff", "before", "q") == {"changed-setting"}
    edit_config(without=["quantization_config"])
    assert failed("diff", "before", "q") == {"changed-setting"}


def test_a_tokenizer_with_other_ids_fails_every_gate():
    tokenizer = json.loads((file := Path("q/tokenizer.json")).read_text())
    file.write_text(json.dumps(tokenizer))
    assert "tokenizer.json, saved" in " ".join(report(*GATES["lint"])["not_checked"])
    tokenizer["model"]["vocab"] |= {"w1": 2, "w2": 1}
    file.write_text(json.dumps(tokenizer))
    for args in (*GATES.values(), ("eval", "q", "--reference", "m", *IDS, "--max", "kl_mean=9")):
        assert failed(*args) == {"changed-setting"}


def test_a_quantized_model_cannot_vouch_for_itself():
    for args in (("eval", *IDS), ("lint",), ("check", "--min", "sqnr_db=15")):
        assert "is its own --reference" in error(args[0], "q", "--reference", "./q", *args[1:])
    shutil.copytree("q", "twin")
    found = report("eval", "q", "--reference", "twin", *IDS, "--max", "kl_mean=9")
    assert "quantized-reference" in codes(found)
    assert "quantized too" in found["not_checked"][0]


def write_gguf(
    path, rope_theta=10000.0, factors=None, dropped="nothing", interleaved=True, more=None
):
    """The model in fp32, with llama.cpp's names and its order of q and k rows."""
    writer, names = (
        gguf.GGUFWriter(path, "llama"),
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 4),
    )
    writer.add_block_count(4)
    writer.add_embedding_length(64)
    writer.add_head_count(2)
    writer.add_head_count_kv(1)
    writer.add_rope_dimension_count(32)
    writer.add_rope_freq_base(rope_theta)
    writer.add_layer_norm_rms_eps(1e-6)
    for name, tensor in load_file("m/model.safetensors").items():
        if interleaved and ("q_proj" in name or "k_proj" in name):
            tensor = tensor.view(-1, 2, 16, 64).transpose(1, 2).reshape(-1, 64)
        if dropped not in name:
            writer.add_tensor(
                names.get_name(name, try_suffixes=[".weight"]), tensor.float().numpy()
            )
    if more:
        more(writer)
    if factors is not None:
        writer.add_tensor("rope_freqs.weight", factors)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_gguf_is_held_to_its_metadata_and_run_by_it():
    good, bad = write_gguf("good.gguf"), write_gguf("bad.gguf", 100.0)
    fpq("lint", good, "--reference", "m")
    assert failed("lint", bad, "--reference", "m") == {"changed-setting"}
    assert failed("diff", good, bad) == {"changed-setting"}
    assert failed("lint", write_gguf("x.gguf", dropped="layers.3"), "--reference", "m") == {
        "missing-tensor"
    }
    shutil.copytree("m", "copy")
    edit_config("copy", **rope(rope_theta=100.0))
    kl = [evaluated(path, "--reference", "m")["stored"]["kl_mean"] for path in (good, bad, "copy")]
    assert kl[0] < 1e-6 < 1e-3 < kl[1] == pytest.approx(kl[2], rel=1e-3)


def test_a_ggufs_table_of_llama_3s_rotary_scaling_is_compared():
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
    scaling |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
    edit_config("m", **rope(**scaling))
    plain, scaled = (
        language_model(**own).model.rotary_emb.inv_freq for own in ({}, rope(**scaling))
    )
    factors = (plain / scaled).numpy()
    fpq("lint", write_gguf("good.gguf", factors=factors), "--reference", "m")
    for wrong in (None, np.ones_like(factors)):
        bad = write_gguf("bad.gguf", factors=wrong)
        assert failed("lint", bad, "--reference", "m") == {"changed-setting"}
        assert "cannot run it with that" in error("eval", bad, "--reference", "m", *IDS)


def test_a_llama_gguf_must_have_its_heads_interleaved():
    bad = write_gguf("bad.gguf", interleaved=False)
    assert failed("lint", bad, "--reference", "m") == {"changed-tensor"}


def test_two_ggufs_are_compared_by_what_they_compute():
    def with_tokens(path, tokens, **options):
        return write_gguf(path, more=lambda writer: writer.add_token_list(tokens), **options)

    def spelt_out(writer):
        writer.add_token_list(["a", "b"])
        writer.add_key_length(32)
        writer.add_vocab_size(64)
        writer.add_rope_scaling_type(gguf.RopeScalingType.NONE)

    good = with_tokens("good.gguf", ["a", "b"])
    fpq("diff", good, write_gguf("same.gguf", more=spelt_out))
    scaled = with_tokens("scaled.gguf", ["a", "b"], factors=np.full(16, 50, np.float32))
    for bad in (scaled, with_tokens("swapped.gguf", ["b", "a"])):
        assert failed("lint", bad, "--reference", good) == {"changed-setting"}


@pytest.mark.parametrize("gate", GATES)
def test_a_norm_of_integers_or_a_padded_table_is_still_compared(gate):
    edit_tensors("embed_tokens", lambda a: torch.cat([a, a[:8]]))
    fpq(*GATES[gate])
    edit_tensors("embed_tokens", lambda a: a.flip(0))
    edit_tensors("model.norm", lambda a: a.view(torch.int16))
    names = {failure["name"] for failure in report(*GATES[gate], status=1)["failures"]}
    assert names == {"model.embed_tokens.weight", "model.norm.weight"}


INTEGERS = {"num_bits": 2, "type": "int", "strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("top", "group"),
    [
        ({"quantization_status": "frozen"}, {}),
        ({"kv_cache_scheme": INTEGERS}, {}),
        ({}, {"format": "dense"}),
        ({}, {"input_activations": INTEGERS}),
        ({}, {"output_activations": INTEGERS}),
    ],
)
def test_a_quantization_config_that_ruins_the_model_fails(top, group):
    shutil.copytree("q", "sound")
    settings = json.loads(Path("q/config.json").read_text())["quantization_config"]
    settings["config_groups"]["group_0"] |= group
    edit_config(quantization_config=settings | top)
    assert "config-mismatch" in failed("lint", "q")
    assert failed("diff", "sound", "q") == {"changed-setting"}


def test_another_name_for_the_same_activation_passes_and_an_adapter_is_mentioned():
    edit_config(hidden_act="swish", auto_map={"AutoModel": "theirs.Model"})
    Path("q/adapter_config.json").write_text("{}")
    gaps = str(report(*GATES["lint"])["not_checked"])
    assert "auto_map" in gaps
    assert "adapter_config.json" in gaps
