"""What `fpq quantize` writes, and how it treats the disk."""

import errno
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fpq_kernels import dequantize, quantize
from fpqcli.checkpoints.writing import shard
from fpqcli.quantizing import layers, manifest, writer
from support.cli import codes, error, fpq, peak_megabytes, report, rows, saved
from support.models import Net, batches, captured, decoded, observed
from support.tensors import assert_same_bits, gaussian
from support.writers import write

pytestmark = pytest.mark.usefixtures("workdir")
QUANTIZE = ("quantize", "in", "--output", "out", "--method", "nearest")
NVFP4 = (*QUANTIZE, "--format", "nvfp4")


def folder(tensors, **config):
    saved("in/model.safetensors", tensors)
    Path("in/config.json").write_text(json.dumps({"model_type": "test"} | config))
    return tensors


def weights(*names, shape=(8, 64)):
    return {f"{name}.weight": gaussian(*shape, seed=n) * (1 + n) for n, name in enumerate(names)}


def written():
    return {k: v for file in Path("out").glob("*.safetensors") for k, v in load_file(file).items()}


def read_back(arrays, name):
    """By the layout's description alone."""
    scale = arrays[f"{name}_scale"].double()
    if (packed := arrays.get(f"{name}_packed")) is not None:
        nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(1).numpy()
        values = torch.tensor(nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float64))
    else:
        values = arrays[name].double()
    if (divisor := arrays.get(f"{name}_global_scale")) is not None:
        return values * scale.repeat_interleave(16, 1) / divisor
    return values * 2 ** (scale - 127).repeat_interleave(32, 1)


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("fmt", ["nvfp4", "mxfp8"])
def test_the_bytes_decode_as_the_oracle_says_with_one_scale_for_fused_layers(fmt):
    tensors = folder(weights("a.q_proj", "a.k_proj", "a.v_proj", "a.o_proj", "b.q_proj"))
    found = report(*QUANTIZE, "--format", fmt)
    shared = max(float(tensors[f"a.{role}_proj.weight"].abs().max()) for role in "qkv")
    for name, x in tensors.items():
        expected = decoded(x, fmt, shared if name[:3] in ("a.q", "a.k", "a.v") else None)
        torch.testing.assert_close(read_back(written(), name), expected, rtol=1e-6, atol=0)
    assert sum(row["total_bytes"] for row in found["tensors"]) == sum(
        array.nbytes for array in written().values()
    )
    assert found["model_bytes"] == Path("out/model.safetensors").stat().st_size


@pytest.mark.parametrize(
    "fmt",
    ["nvfp4", "nvfp4:4over6", "nvfp4:2d", "nvfp4:sr", "mxfp8:floor:2d", "mxfp4", "mxfp4:even"],
)
def test_pieces_of_rows_and_columns_give_the_bytes_of_the_whole(monkeypatch, fmt):
    for module in (layers, writer):
        monkeypatch.setattr(module, "BAND_ITEMS", 32 * 64)
    monkeypatch.setattr(shard, "_BACKGROUND_BYTES", 16)
    tensors = folder(weights("wide", shape=(70, 160)) | weights("tall", shape=(150, 32)))
    fpq(*QUANTIZE, "--format", fmt)
    for name, x in tensors.items():
        expected = dequantize(*quantize(x, fmt, seed=0, backend="reference"), fmt, shape=x.shape)
        torch.testing.assert_close(read_back(written(), name), expected.double(), rtol=1e-6, atol=0)


def test_zero_and_tiny_weights_get_sound_scales():
    folder({"zero.weight": torch.zeros(4, 32), "tiny.weight": torch.full((4, 32), 1e-37)})
    fpq(*NVFP4)
    assert written()["zero.weight_global_scale"] == 1
    assert not read_back(written(), "zero.weight").any()
    assert read_back(written(), "tiny.weight") == pytest.approx(1e-37, rel=0.1, abs=0)


def test_input_scales_come_from_the_dump():
    model = Net()
    captured(model, batches(), max_tokens=1, exclude="*1.down_proj")
    found = report("quantize", "net.safetensors", *NVFP4[2:], "--dump", "dump")
    assert codes(found) == ["not-in-dump", "no-model-config"]
    for name, (x, _) in observed(model, batches()).items():
        expected = [] if name == "layers.1.down_proj" else [2688 / float(x.abs().max())]
        found = written().get(f"{name}.input_global_scale", torch.empty(0))
        assert found.tolist() == pytest.approx(expected)
    groups = json.loads(Path("out/config.json").read_text())["quantization_config"]["config_groups"]
    assert [group["input_activations"] is None for group in groups.values()] == [False, True]


def test_what_is_no_ordinary_linear_layer_is_copied_bit_for_bit(monkeypatch):
    monkeypatch.setattr(writer, "_COPY_BYTES", 40)
    kept = weights("embed_tokens", "lm_head", "mlp.gate", "classifier", "q_norm", "a.k_proj")
    kept |= weights("ragged", shape=(8, 40)) | weights("conv", shape=(8, 32, 3, 3))
    kept |= {"mlp.experts.down_proj": gaussian(2, 8, 64), "table": gaussian(8, 64).double()}
    kept |= {"steps": torch.tensor(7), "none": torch.ones(0, 3), "mask": torch.ones(3).bool()}
    folder(kept | weights("fc", "a.q_proj"))
    found = report(*NVFP4, "--exclude", "a.q_proj.weight")
    assert [row["name"] for row in found["tensors"]] == ["fc.weight"]
    warned = {finding["name"] for finding in found["findings"]}
    assert warned == {"ragged.weight", "mlp.experts.down_proj", "a.k_proj.weight"}
    for name, x in kept.items():
        assert written()[name].dtype == x.dtype
        assert torch.equal(written()[name], x), name


def test_a_head_is_quantized_only_if_singled_out_and_untied():
    folder(weights("lm_head", "embed_tokens", "mlp.gate", "mlp.fc"))
    flags = (*QUANTIZE, "--force", "--rule", "*mlp*=nvfp4", "--rule", "*head*=mxfp8")
    assert list(rows(*flags)) == ["lm_head.weight", "mlp.fc.weight"]
    folder(weights("lm_head", "embed_tokens", "mlp.fc"), tie_word_embeddings=True)
    assert list(rows(*flags)) == ["mlp.fc.weight"]


@pytest.mark.parametrize("kind", ["pt", "npz", "dcp", "gguf"])
def test_other_containers_give_the_same_checkpoint(kind):
    tensors = folder({"a.weight": gaussian(64, 6).T, "b.bias": gaussian(5, 3).T})
    fpq(*NVFP4)
    expected = written()
    path, _ = write(kind, tensors)
    fpq("quantize", path, *NVFP4[2:], "--force")
    assert written().keys() == expected.keys()
    for name, array in written().items():
        assert_same_bits(array, expected[name], name)


def test_shards_have_an_index_and_the_other_files_come_along(monkeypatch):
    monkeypatch.setattr(manifest, "_SHARD_BYTES", 700)
    folder(weights("a", "b", "c", "d", "e"), hidden_size=64)
    copied = ["tokenizer.json", "templates/tool use.jinja"]
    for name in (*copied, "pytorch_model.bin", "onnx/model.onnx", "onnx/a.json", ".git/HEAD"):
        Path("in", name).parent.mkdir(exist_ok=True)
        Path("in", name).write_text(name)
    assert codes(report(*NVFP4)) == ["not-copied"]
    shards = [f"model-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    files = {path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")}
    assert files == {*shards, *copied, "config.json", "model.safetensors.index.json"}
    assert [Path("out", name).read_text() for name in copied] == copied
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"] == {k: name for name in shards for k in load_file(f"out/{name}")}
    assert index["metadata"]["total_size"] == sum(array.nbytes for array in written().values())
    assert json.loads(Path("out/config.json").read_text())["hidden_size"] == 64
    monkeypatch.setattr(manifest, "_SHARD_BYTES", 10**9)
    fpq(*NVFP4, "--force")
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--format nvfp4"),
        (("--format", "nvfp4,mxfp8"), "only one"),
        (("--format", "nvfp4:rht"), "cannot hold"),
        (("--format", "mxfp8:e5m2"), "cannot hold"),
        (("--format", "bfloat16"), "no layer can be quantized"),
        (("--format", "nvfp4", "--rule", "*.1.w2.weight=mxfp8"), "engines fuse them"),
        (("--format", "mxfp4", "--dump", "dump"), "no such dump"),
        (("--format", "mxfp4"), "z.weight holds NaN or Inf"),
        (("--format", "mxfp4", "--output", "new/folders/out"), "z.weight holds NaN or Inf"),
        (("--format", "nvfp4", "--output", "in", "--force"), "never writes into its input"),
        (("--format", "nvfp4", "--output", "in/out"), "never writes into its input"),
        (("--format", "nvfp4", "--output", ".", "--force"), "holds an input"),
    ],
)
def test_what_cannot_be_done_is_explained_and_changes_nothing(flags, message):
    tensors = weights("m.experts.0.w2", "m.experts.1.w2", "z")
    tensors["z.weight"][7, 63] = torch.nan
    folder(tensors)
    before = snapshot()
    assert message in error(*QUANTIZE, *flags)
    assert snapshot() == before


def test_a_quantized_checkpoint_or_a_folder_of_them_is_refused():
    folder(weights("a"))
    fpq(*NVFP4)
    again = ("--format", "mxfp8", "--output", "again")
    assert "already quantized" in error("quantize", "out", *again)
    Path("out/config.json").unlink()
    assert "a.weight is already nvfp4" in error("quantize", "out", *again)
    assert "folder of checkpoints" in error(
        "quantize", ".", "--format", "mxfp8", "--output", "../again"
    )


def test_force_replaces_only_what_fpq_wrote():
    folder(weights("a"))
    Path("out").mkdir()
    fpq(*NVFP4)
    assert "Pass --force" in error(*NVFP4)
    fpq(*QUANTIZE, "--format", "mxfp8", "--force")
    assert written()["a.weight"].dtype == torch.float8_e4m3fn
    Path("out/notes.txt").write_text("mine")
    shutil.copytree("in", "other")
    before = snapshot()
    assert "notes.txt, which would be lost" in error(*NVFP4, "--force")
    assert "model.safetensors, which would be lost" in error(*NVFP4, "--force", "--output", "other")
    assert "not a folder" in error(*NVFP4, "--force", "--output", "out/notes.txt")
    assert snapshot() == before


def test_force_keeps_a_copied_file_that_was_edited():
    folder(weights("a"))
    Path("in/README.md").write_text("theirs")
    fpq(*NVFP4)
    fpq(*NVFP4, "--force")
    Path("out/README.md").write_text("my own")
    assert "README.md differs" in error(*NVFP4, "--force")
    assert Path("out/README.md").read_text() == "my own"


def test_an_embedding_with_no_telling_name_is_known_by_its_shape():
    tensors = weights("transformer.w") | weights("h.0.fc", shape=(16, 64))
    folder(tensors | {"lm_head.bias": gaussian(8)}, vocab_size=8, n_embd=64)
    assert list(rows(*NVFP4, "--rule", "*.w.*=mxfp8")) == ["h.0.fc.weight"]


def test_a_language_models_towers_stay_unless_singled_out():
    names = ["audio_tower.fc", "language_model.fc", "multi_modal_projector.fc", "vision_tower.fc"]
    tensors = weights(*names, "vision_tower.position_embedding", "lm_head")
    folder(tensors, architectures=["LlavaForConditionalGeneration"])
    assert list(rows(*NVFP4)) == ["language_model.fc.weight"]
    found = rows(*NVFP4, "--force", "--rule", "*_tower*=mxfp8", "--rule", "*projector*=mxfp8")
    assert list(found) == [f"{name}.weight" for name in names]
    folder(tensors, architectures=["CLIPModel"])
    assert len(rows(*NVFP4, "--force")) == 4


def test_space_is_checked_first(monkeypatch):
    folder(weights("a"))
    fpq(*NVFP4)
    size = sum(path.stat().st_size for path in Path("out").iterdir())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size - 1))
    assert "Free some space" in error(*NVFP4, "--output", "second")
    assert not Path("second").exists()


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize("fault", ["interrupt", "full disk", "input changes"])
def test_a_run_that_is_cut_short_leaves_the_earlier_result(monkeypatch, fault, in_background):
    folder(weights("a", "b", "c"))
    fpq(*QUANTIZE, "--format", "mxfp8")
    before, real, calls = snapshot(), os.pwrite, []

    def pwrite(*args):
        calls.append(args)
        if len(calls) == 3 and fault == "input changes":
            os.utime("in/model.safetensors", (0, 0))
        elif len(calls) == 3:
            raise KeyboardInterrupt if fault == "interrupt" else OSError(errno.ENOSPC, "No space")
        return real(*args)

    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(shard, "_BACKGROUND_BYTES", 1 if in_background else 1 << 20)
    if fault == "interrupt":
        fpq(*NVFP4, "--force", status=130)
    else:
        assert ("No space" if fault == "full disk" else "it changed") in error(*NVFP4, "--force")
    assert snapshot() == before


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
def test_memory_does_not_grow_with_a_tensor():
    shapes = {"wide.weight": [2, 1 << 26], "embed_tokens.weight": [1 << 14, 1 << 13]}
    header = {
        name: {"dtype": "BF16", "shape": shape, "data_offsets": [n << 28, (n + 1) << 28]}
        for n, (name, shape) in enumerate(shapes.items())
    }
    text = json.dumps(header).encode()
    with Path("large.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + (2 << 28))
    assert peak_megabytes("quantize", "large.safetensors", *NVFP4[2:]) < 200
    shutil.rmtree("out")
