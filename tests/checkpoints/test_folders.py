"""A part of a folder that cannot be read, or that is there twice, is never passed over."""

import json
from pathlib import Path

import pytest

from support.cli import codes, error, report, saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")

W = {"a.weight": gaussian(4, 32)}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123\n"


@pytest.fixture
def vae():
    saved("m/unet/diffusion_pytorch_model.safetensors", W)
    Path("m/vae").mkdir()
    return Path("m/vae")


@pytest.mark.parametrize(
    "name", ["diffusion_pytorch_model.bin", "ae.sft", "x.bin", "x.safetensors"]
)
def test_weights_without_their_data_are_an_error(vae, name):
    (vae / name).write_text(POINTER)
    assert f"{vae / name}: this is a Git LFS pointer" in error("lint", "m")
    (vae / name).write_text("")
    assert "is empty" in error("stats", "m")
    (vae / name).unlink()
    (vae / name).symlink_to("gone")
    assert "a link to gone, which does not exist" in error("stats", "m")


def test_a_file_with_the_name_of_weights_must_be_weights(vae):
    (vae / "diffusion_pytorch_model.bin").write_text("<!DOCTYPE html>")
    assert "a web page" in error("stats", "m")


def test_a_pointer_to_a_picture_is_no_part_of_the_model(vae):
    (vae / "sample.png").write_text(POINTER)
    assert codes(report("inspect", "m")) == []


def test_what_may_have_been_a_part_gets_a_warning(vae):
    (vae / "config.json").write_text("{}")
    Path("m/text_encoder").symlink_to("gone")
    found = report("inspect", "m")
    assert codes(found) == ["unread-file"] * 2
    assert all(part in json.dumps(found["findings"]) for part in ("m/text_encoder", "m/vae"))


def test_a_model_folder_names_the_weights_below_it(vae):
    saved("m/model.safetensors", W)
    Path("m/config.json").write_text("{}")
    (finding,) = report("inspect", "m")["findings"]
    assert finding["message"].startswith("unet/diffusion_pytorch_model.safetensors is not part")


@pytest.mark.parametrize("config", ["config.json", "hf_quant_config.json", "params.json"])
def test_a_dangling_configuration_is_an_error(config):
    path = saved("m/consolidated.safetensors", W)
    Path("m", config).symlink_to("../blobs/gone")
    for location in ("m", path):
        assert f"{config}: it is a link to ../blobs/gone" in error("lint", location)


@pytest.mark.parametrize("indexed", [False, True])
def test_one_name_in_two_shards_fails_lint_and_stops_other_commands(indexed):
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    saved(f"m/{first}", W)
    saved(f"m/{second}", {"a.weight": gaussian(4, 32, seed=1), "b.weight": gaussian(4, 32)})
    if indexed:
        index = {"weight_map": {"a.weight": first, "b.weight": second}}
        Path("m/model.safetensors.index.json").write_text(json.dumps(index))
    for command in ("inspect", "stats", "size", "check"):
        assert f"'a.weight' is in both {first} and {second}" in error(command, "m")
    findings = report("lint", "m", status=1)["findings"]
    (found,) = (finding for finding in findings if finding["severity"] == "error")
    assert (found["code"], found["name"]) == ("index-mismatch", "a.weight")
    assert f"in both {first} and {second}" in found["message"]


def test_a_bare_name_of_a_model_suggests_the_hub():
    assert "write hf://org/model-7.1B" in error("inspect", "org/model-7.1B")
    Path("runs").mkdir()
    for path in ("runs/model", "org/model.safetensors", "./org/model"):
        assert "hf://" not in error("inspect", path)
