"""vLLM's own loader reads what `fpq quantize` writes, and fails where `fpq lint` says it will.

The expected values are what the same loader makes of the unquantized model. `make test-all` builds
vLLM's environment, or FPQ_VLLM_PYTHON names its interpreter.
"""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import fpqcli
from fpqcli.families import all_families
from fpqcli.quantizing.encoded import CacheScales
from support.cli import ROOT, fpq, saved
from support.models import ARCHITECTURES, saved_architecture, write_text
from support.oracle import sqnr_db
from support.tiny import tiny_model
from support.writing import write_nvfp4

PYTHON = Path(os.environ.get("FPQ_VLLM_PYTHON") or ROOT / ".venv/vllm/bin/python")
pytestmark = [
    pytest.mark.exhaustive,
    pytest.mark.skipif(not PYTHON.exists(), reason="vLLM's environment is not installed"),
]

RECIPES = {
    "nvfp4": {"formats": "nvfp4", "weight_only": True},
    "search": {"formats": "nvfp4", "method": "search"},
    "fp8": {"formats": "fp8"},
    "shipped": {"formats": "nvfp4", "rules": {"*att*": "fp8:row"}},
    "tiles": {"formats": "fp8:128x128"},
    "mxfp4": {"formats": "mxfp4"},
    "mixed": {"formats": "nvfp4", "rules": {"*layers.0.*": "mxfp8"}},
    "attention": {"formats": "mxfp8", "tensors": "*att*", "exclude": "*layers.0.*"},
}
#: A little under what each format gives on a Gaussian. A tensor scale that is 14% off gives 15.
LEAST_DB = {"nvfp4": 19.5, "search": 19.5, "mxfp4": 18, "mixed": 19.5, "attention": 30}
LEAST_DB |= {"fp8": 30, "shipped": 19.5, "tiles": 30, "experts": 18}
#: The other architectures that `fpq quantize` says vLLM loads, which are built from their defaults.
OTHERS = [
    kind
    for family in all_families()
    for kind in family.model_types.split()
    if "vllm" in family.loaded_by and kind not in ARCHITECTURES
]
#: Published models have these, and vLLM needs them.
PUBLISHED_SETTINGS = {"glm4_moe": {"head_dim": 64}, "deepseek_v3": {"topk_method": "noaux_tc"}}
WRITTEN = [(kind, recipe) for kind in ARCHITECTURES for recipe in RECIPES if recipe != "tiles"]
WRITTEN += [(kind, recipe) for kind in OTHERS for recipe in ("mixed", "mxfp4", "shipped")]
WRITTEN += [("qwen3", "tiles"), ("qwen2_moe", "tiles"), ("qwen3_moe", "experts")]
RECIPES["experts"] = {"formats": "mxfp4", "tensors": "*experts*", "weight_only": True}


def in_config(old, new, key):
    def edit(folder):
        config = json.loads((file := folder / "config.json").read_text())
        settings = config["quantization_config"]
        for holder in [settings] if key == "ignore" else settings["config_groups"].values():
            edited = [re.sub(old, new, pattern) for pattern in holder[key]]
            assert edited != holder[key]
            holder[key] = list(filter(None, edited))
        file.write_text(json.dumps(config))

    return edit


def own_tensor_scale(role):
    def edit(folder):
        arrays = load_file(file := folder / "model.safetensors")
        name = next(name for name in arrays if name.endswith(f"{role}.weight_scale"))
        arrays[name] = (arrays[name].float() / 2).to(arrays[name].dtype)
        arrays[name.replace("weight_scale", "weight_global_scale")] /= 2
        saved(file, arrays, format="pt")

    return edit


#: The model, the options of `quantize`, a change to its result, and the error that lint must give.
FAULTS = {
    "unshared-qkv": ("llama", RECIPES["nvfp4"], own_tensor_scale("k_proj"), "fused-scale-mismatch"),
    "unshared-gate": (
        "olmo_hybrid",
        RECIPES["nvfp4"],
        own_tensor_scale("g_proj"),
        "fused-scale-mismatch",
    ),
    "router-not-ignored": (
        "qwen3_moe",
        RECIPES["nvfp4"],
        in_config(r".*gate\$", "", "ignore"),
        "config-mismatch",
    ),
    "granite-stacks": (
        "granitemoe",
        {"formats": "nvfp4", "exclude": "*put_linear*"},
        in_config(".*experts.*", "", "ignore"),
        "config-mismatch",
    ),
    "not-ignored": (
        "llama",
        {"formats": "nvfp4", "exclude": "*.mlp.*"},
        in_config(".*mlp.*", "", "ignore"),
        "config-mismatch",
    ),
    "embedding": (
        "llama",
        {"formats": "nvfp4", "rules": {"*embed_tokens*": "nvfp4"}},
        None,
        "engine-refusal",
    ),
    "router": (
        "mixtral",
        {"formats": "nvfp4", "rules": {"*.gate.weight": "nvfp4"}},
        None,
        "must-stay-unquantized",
    ),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder of models, with what vLLM made of each in `results`. It starts only once."""
    root = tmp_path_factory.mktemp("vllm")
    tokens = write_text(text := root / "text.txt", 400)
    (config := root / "fpq.toml").touch()

    def write(kind, name, **options):
        how = {"dump": root / f"dumps/{kind}", "output": root / f"models/{name}", "config": config}
        result = fpqcli.quantize(root / f"models/{kind}", **how, **options)
        (root / f"{name}.json").write_text(json.dumps(result.document["engines"]))

    (root / "dumps").mkdir()
    for kind in ARCHITECTURES:
        saved_architecture(kind, folder := root / f"models/{kind}")
        fpq("capture", folder, "--text", text, "--output", root / f"dumps/{kind}")
    for kind in OTHERS:
        model = tiny_model(kind)
        model.config.update(PUBLISHED_SETTINGS.get(kind, {}))
        model.save_pretrained(root / f"models/{kind}")
        with fpqcli.capture(model, root / f"dumps/{kind}", exclude="*.gate"):
            model(tokens[None])
    for kind, recipe in WRITTEN:
        write(kind, f"{kind}-{recipe}", **RECIPES[recipe])
    for name, (kind, options, edit, _) in FAULTS.items():
        write(kind, name, **options)
        if edit:
            edit(root / f"models/{name}")
    scales = [CacheScales(n, f"model.layers.{n}.self_attn", 0.25 + n, 0.5 + n) for n in range(2)]
    write_nvfp4(f"{root}/models/llama", root / "models/cache", cache_scales=scales)

    (root / "results").mkdir()
    script, folders = Path(__file__).with_name("vllm_loader.py"), sorted(root.glob("models/*"))
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    subprocess.run([PYTHON, script, root / "results", *folders], check=True, env=environment)
    return root


def loaded(root, name):
    if (error := root / f"results/{name}.txt").exists():
        raise RuntimeError(error.read_text())
    return load_file(root / f"results/{name}.safetensors")


def changed_parameters(root, kind, name):
    """The SQNR of each parameter that differs from the original's. One left unread gives NaN."""
    original, found = loaded(root, kind), loaded(root, name)
    return {k: sqnr_db(x, found[k]) for k, x in original.items() if not x.equal(found[k])}


def lint_errors(root, kind, name):
    how = {"reference": root / f"models/{kind}", "engines": "vllm", "config": root / "fpq.toml"}
    findings = fpqcli.lint(root / f"models/{name}", **how).findings
    return {finding.code for finding in findings if finding.severity == "error"}


def is_promised(root, name):
    verdicts = json.loads((root / f"{name}.json").read_text())
    return next(verdict["loads"] for verdict in verdicts if verdict["engine"] == "vllm")


def test_vllm_agrees_with_quantize_and_lint(root, subtests):
    """It is one test, so that only one of several test processes starts vLLM."""
    for kind, recipe in WRITTEN:
        with subtests.test(name := f"{kind}-{recipe}"):
            changed = changed_parameters(root, kind, name)
            assert changed
            assert {k: db for k, db in changed.items() if not db > LEAST_DB[recipe]} == {}
            is_stacked_only_as_mxfp4 = kind == "gpt_oss" and recipe != "mxfp4"
            if "expert" in str(ARCHITECTURES.get(kind)) and recipe != "attention":
                assert any("experts" in key for key in changed) != is_stacked_only_as_mxfp4
            for key, scale in loaded(root, name).items():
                if recipe == "search" and key.endswith("input_global_scale"):
                    assert scale.isfinite().all(), key
            assert is_promised(root, name)
            assert lint_errors(root, kind, name) == set()

    with subtests.test("KV cache"):
        found = loaded(root, "cache")
        scales = [float(found[f"model.layers.1.self_attn.attn.{role}_scale"]) for role in "kv"]
        assert scales == [1.25, 1.5]

    for name, (kind, _, edit, code) in FAULTS.items():
        with subtests.test(name):
            assert loaded(root, kind)
            if not (root / f"results/{name}.txt").exists():
                assert not all(db > 15 for db in changed_parameters(root, kind, name).values())
            assert code in lint_errors(root, kind, name)
            assert edit or not is_promised(root, name)
