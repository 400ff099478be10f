import json
import os
import pickle
import zipfile
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch

from fpqcli.checkpoints.containers import gguf as gguf_container
from support import oracle
from support.cli import error, fpq, report, rows, saved
from support.tensors import gaussian
from support.writers import CONTAINERS, WEIGHTS, modelopt_nvfp4, write, write_gguf

pytestmark = pytest.mark.usefixtures("workdir")


def assert_holds(path, tensors):
    found = rows("stats", path, "--format", "nvfp4")
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        x = np.asarray(tensor.detach().float() if torch.is_tensor(tensor) else tensor, np.float32)
        assert found[name]["shape"] == list(x.shape)
        x = x.reshape(-1, x.shape[-1])
        assert found[name]["sqnr_db"] == pytest.approx(
            oracle.sqnr_db(x, oracle.decoded(x, "nvfp4"))
        )


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_file_is_known_by_its_content(kind):
    path = write(kind)[0].rename("mystery.bin")
    assert_holds(path, {"mystery": WEIGHTS["a.weight"]} if kind == "npy" else WEIGHTS)


@pytest.mark.parametrize("zipped", [True, False])
def test_torch_views_nesting_and_cycles(zipped):
    flat = gaussian(4096, dtype=torch.bfloat16)
    views = {
        "offset": flat[100:228].view(4, 32),
        "transposed": flat.view(64, 64).T,
        "gaps": flat.view(64, 64)[::3, 1::2],
        "permuted": flat.view(4, 32, 32).permute(1, 0, 2),
        "expanded": flat[:32].expand(5, 32),
        "parameter": torch.nn.Parameter(gaussian(2, 16)),
    }
    state = {"views": views, 7: [(views["gaps"],)], "rng": np.arange(3), "when": Path("x")}
    state["self"] = state
    torch.save(state, "m.pt", _use_new_zipfile_serialization=zipped)
    assert_holds("m.pt", {f"views/{k}": v for k, v in views.items()} | {"7/0/0": views["gaps"]})


def test_a_whole_pickled_module():
    module = torch.nn.Sequential(
        torch.nn.Linear(32, 4), torch.nn.Sequential(torch.nn.Linear(16, 2))
    )
    torch.save(module, "m.pt")
    assert_holds("m.pt", {k: v for k, v in module.state_dict().items() if k.endswith("weight")})


def test_tensors_saved_from_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    assert_holds(write("pt")[0], WEIGHTS)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_pickle_that_names_a_callable_does_not_call_it(protocol):
    torch.save(WEIGHTS | {"x": Payload(), "y": {1, 2}}, "m.pt", pickle_protocol=protocol)
    assert_holds("m.pt", WEIGHTS)
    Path("d").mkdir()
    Path("d/.metadata").write_bytes(pickle.dumps(Payload(), protocol))
    assert "not the index" in error("stats", "d")
    assert not Path("ran").exists()
    torch.load("m.pt", weights_only=False)
    assert Path("ran").exists(), "the payload is live"


def test_numpy_orders_and_dtypes():
    x = gaussian(5, 48).numpy()
    arrays = {
        "fortran": np.asfortranarray(x),
        "big_endian": x.astype(">f4"),
        "double": x.astype("f8"),
        "half": x.astype("f2"),
        "bf16": x.astype(ml_dtypes.bfloat16),
    }
    np.savez("m.npz", **arrays)
    assert_holds("m.npz", arrays)
    np.savez("m.npz", fp8=x.astype(ml_dtypes.float8_e4m3fn), objects=np.array([{}, None]))
    assert all(
        "unsupported: numpy dtype" in s["reason"] for s in report("inspect", "m.npz")["skipped"]
    )


def test_gguf_block_sizes_are_those_of_its_own_library():
    for code, (name, *size) in gguf_container.BLOCK_TYPES.items():
        kind = gguf.GGMLQuantizationType(code)
        # ggml's own Q8_1 block is two fp16 numbers and 32 bytes. The package has two fp32.
        expected = [32, 36] if name == "Q8_1" else list(gguf.GGML_QUANT_SIZES[kind])
        assert (kind.name, expected) == (name, size)


def test_any_part_of_a_split_gguf_opens_the_whole():
    write_gguf("m.gguf", {name: x.numpy() for name, x in WEIGHTS.items()}, split_max_tensors=1)
    assert_holds("m-00002-of-00002.gguf", WEIGHTS)


def sharded(index=True):
    tensors = modelopt_nvfp4("a.weight", WEIGHTS["a.weight"])
    weight_map = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate(tensors, 1)}
    for name, file in weight_map.items():
        saved(f"m/{file}", {name: tensors[name]})
    if index:
        Path("m/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return weight_map


@pytest.mark.parametrize(
    ("path", "index"), [("m", True), ("m/model.safetensors.index.json", True), ("m", False)]
)
def test_a_scale_may_sit_in_another_shard(path, index):
    sharded(index)
    assert rows("stats", path)["a.weight"]["format"] == "nvfp4"
    Path("m/model-00002-of-00003.safetensors").unlink()
    assert "shard model-00002-of-00003.safetensors is missing" in error("stats", path)


def test_one_shard_alone_is_never_misread():
    for file in sharded().values():
        found = fpq("stats", f"m/{file}", "--json", status=None)
        assert "nothing was measured" in found.stderr or json.loads(found.stdout)["tensors"] == []


def test_an_index_must_match_its_shards_and_stay_in_its_folder():
    weight_map, index = sharded(), Path("m/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": weight_map | {"c": weight_map["a.weight"]}}))
    assert "does not hold it" in error("stats", "m")
    index.write_text(json.dumps({"weight_map": {"c": f"../{saved('c.safetensors', WEIGHTS)}"}}))
    assert "not the name of a file in its folder" in error("stats", "m")


def test_a_model_folder_ignores_its_training_files():
    saved("m/model.safetensors", WEIGHTS)
    torch.save({"state": gaussian(4, 32)}, "m/optimizer.pt")
    Path("m/config.json").write_text("{}")
    assert_holds("m", WEIGHTS)
    saved("m/mtp.safetensors", WEIGHTS)
    assert "mtp.safetensors is not part" in report("stats", "m")["findings"][0]["message"]


def test_a_folder_of_dumps_is_named_by_path():
    for step, rank in ((10, 0), (9, 1)):
        Path(f"d/step_{step}").mkdir(parents=True)
        torch.save(gaussian(4, 32), f"d/step_{step}/act.rank{rank}")
    np.savez("d/more.npz", x=np.ones((2, 32)))
    Path("d/notes.txt").write_text("not a tensor")
    Path("d/loop").symlink_to(".")
    found = rows("stats", "d", "--format", "mxfp8")
    assert [(name, row["step"], row["rank"]) for name, row in found.items()] == [
        ("more.npz/x", None, None),
        ("step_9/act.rank1", 9, 1),
        ("step_10/act.rank0", 10, 0),
    ]


@pytest.mark.parametrize("command", ["inspect", "stats", "size", "check"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no such file"),
        (b"", "is empty"),
        (b"\x10\0\0", "truncated"),
        (b"\xff\0\0\0\0\0\0\0{}", "truncated"),
        (b"just some text, long enough", "not a checkpoint"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b'{"hidden_size": 4}', "not a shard index"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_checkpoint_gets_its_cause(command, content, cause):
    if content is not None:
        Path("m.safetensors").write_bytes(content)
    message = error(command, "m.safetensors")
    assert message.startswith("error: m.safetensors: ")
    assert cause in message


def test_other_things_that_cannot_be_opened():
    Path("empty").mkdir()
    os.mkfifo("pipe")
    zipfile.ZipFile("docs.zip", "w").writestr("a.txt", "")
    path = saved("m.safetensors", {"mlp.weight": gaussian(2, 32)})
    assert "holds no checkpoint" in error("stats", "empty")
    assert "not a regular file" in error("stats", "pipe")
    assert "holds no tensors" in error("stats", saved("none.safetensors", {}))
    assert "path is empty" in error("stats", "")
    assert "Did you mean 'nvfp4'" in error("stats", path, "--format", "nvpf4")
    assert "only `fpq size`" in error("stats", path, "--format", "int4")
    assert "try '*mlp*'" in error("stats", path, "--tensor", "mlp")
    assert "leaves no tensor" in error("stats", path, "--exclude", "*")
