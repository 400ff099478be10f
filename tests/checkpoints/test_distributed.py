"""Checkpoints that ranks saved in parts. torch writes them, playing each rank in turn."""

import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor import init_device_mesh as device_mesh
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from fpqcli.checkpoints.containers.chunks import Chunk, covers
from fpqcli.checkpoints.opening import open_checkpoint
from support.cli import codes, error, report, rows, saved
from support.tensors import gaussian

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.filterwarnings("ignore")]

#: Each tensor with its placements on a mesh of 2 x 2. Some have ragged or empty chunks.
SHARDED = {
    "rows.weight": (gaussian(9, 32), [Shard(0), Shard(0)]),
    "tiles.weight": (gaussian(7, 64, seed=1), [Shard(1), Shard(0)]),
    "replicas.weight": (gaussian(6, 32, seed=2), [Replicate(), Shard(1)]),
    "short.weight": (gaussian(1, 32, seed=3), [Shard(0), Replicate()]),
    "experts.weight": (gaussian(3, 4, 32, seed=4), [Shard(0), Shard(1)]),
}


@contextmanager
def as_rank(rank):
    dist.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
    try:
        yield device_mesh("cpu", (2, 2))
    finally:
        dist.destroy_process_group()


def save_each_rank(save, tensors=SHARDED):
    for rank in range(4):
        with as_rank(rank) as mesh:
            state = {
                name: distribute_tensor(x, mesh, placements, src_data_rank=None)
                for name, (x, placements) in tensors.items()
            }
            save(state, rank)


def assert_whole(path, tensors=SHARDED):
    found = {tensor.name: tensor for tensor in open_checkpoint(path).tensors}
    assert found.keys() == tensors.keys()
    for name, (x, _) in tensors.items():
        np.testing.assert_array_equal(found[name].values.load(), x.numpy())
    original = saved("original.safetensors", {name: x for name, (x, _) in tensors.items()})
    assert report("stats", path)["tensors"] == report("stats", original)["tensors"]


@pytest.mark.parametrize("serialization", SerializationFormat)
def test_ranks_that_saved_without_collectives(serialization):
    def save(state, _):
        writer = dcp.FileSystemWriter("m", serialization_format=serialization, sync_files=False)
        dcp.save(state | {"note": "bytes come first"}, storage_writer=writer, use_collectives=False)

    save_each_rank(save)
    assert_whole("m")
    assert rows("inspect", "m/__1.metadata") == rows("inspect", "m")
    Path("m/__3.metadata").unlink()
    assert "a rank's files may be missing" in error("inspect", "m")


def test_one_index_of_safetensors_chunks():
    writer = dcp.FileSystemWriter("m", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({name: x for name, (x, _) in SHARDED.items()}, storage_writer=writer, no_dist=True)
    assert_whole("m")


def test_hugging_faces_distributed_writer():
    def save(state, rank):
        files = {name: 1 + n % 2 for n, name in enumerate(state)}
        writer = dcp.HuggingFaceStorageWriter("one", files, save_distributed=True)
        dcp.save(state, storage_writer=writer, use_collectives=False)
        # Alone, every rank takes itself for the first.
        for file in Path("one").glob("shard-00001-*"):
            file.rename(Path("m", file.name.replace("shard-00001", f"shard-{rank + 1:05}")))

    Path("m").mkdir()
    save_each_rank(save)
    assert_whole("m")
    one = "m/shard-00002-model-00001-of-00002.safetensors"
    assert_whole(one)
    assert codes(report("inspect", "m")) == ["joined-ranks"]
    Path(one).rename("renamed.safetensors")
    for path in ("m", "renamed.safetensors"):
        assert "Copy every rank's files" in error("inspect", path)


def test_hugging_faces_writer_on_one_rank():
    state = {name: x for name, (x, _) in SHARDED.items()}
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter("m"), no_dist=True)
    assert "weight_map" in json.loads(Path("m/model.safetensors.index.json").read_text())
    assert_whole("m")


def test_dtensors_are_joined_if_every_rank_is_there():
    strided = [_StridedShard(0, split_factor=2), Shard(0)]
    tensors = SHARDED | {"fsdp.weight": (gaussian(16, 32, seed=5), strided)}
    Path("m").mkdir()
    save_each_rank(lambda state, rank: torch.save(state, f"m/model_rank_{rank}.pt"), tensors)
    assert_whole("m", tensors)

    Path("m/model_rank_3.pt").unlink()
    found = report("inspect", "m")
    assert codes(found) == ["partial-tensor"] * 3
    row = rows("stats", "m/model_rank_1.pt", "--format", "mxfp8")["tiles.weight"]
    assert row["shape"] == [3, 32]
    assert row["amax"] == pytest.approx(SHARDED["tiles.weight"][0][4:, :32].abs().max().item())


def test_plain_tensors_beside_dtensors_are_kept_for_every_rank():
    def save(state, rank):
        Path(f"m/rank_{rank}").mkdir(parents=True)
        torch.save(state | {"own": gaussian(2, 32, seed=rank)}, f"m/rank_{rank}/state.pt")

    save_each_rank(save, {"w": SHARDED["rows.weight"]})
    names = [name.removeprefix("ranks/state.pt/") for name in rows("inspect", "m")]
    assert names == ["own", "rank_1/own", "rank_2/own", "rank_3/own", "w"]


def test_an_unreduced_dtensor_is_named_and_not_measured():
    with as_rank(0) as mesh:
        torch.save({"g": DTensor.from_local(gaussian(4, 32), mesh, [Partial()] * 2)}, "g.pt")
    assert "has not been reduced" in error("stats", "g.pt")


def test_megatrons_stacks_are_measured_a_matrix_at_a_time():
    experts = gaussian(2, 3, 16, 32) * 10.0 ** torch.arange(-5.0, 7, 2).reshape(2, 3, 1, 1)
    name = "decoder.layers.mlp.experts.experts.linear_fc1.weight"
    vectors = {
        "decoder.layers.self_attention.linear_qkv.layer_norm_weight": gaussian(2, 32),
        "decoder.layers.pre_mlp_layernorm.weight": gaussian(2, 32),
        "decoder.layers.mlp.experts.experts.linear_fc1.bias": gaussian(2, 3, 32),
        "decoder.layers.3.mlp.experts.experts.linear_fc1.bias": gaussian(3, 32),
    }
    dcp.save({name: experts} | vectors, checkpoint_id="m", no_dist=True)
    found = report("stats", "m", "--format", "nvfp4")
    apart = {f"w{n}.weight": x for n, x in enumerate(experts.flatten(0, 1))}
    (total,) = report("stats", saved("apart.safetensors", apart), "--format", "nvfp4")["totals"]
    (row,) = found["tensors"]
    for key in ("block_sqnr_db", "underflow_pct", "total_bytes"):
        assert row[key] == pytest.approx(total[key])
    assert {s["name"]: s["reason"] for s in found["skipped"]} == dict.fromkeys(
        vectors, "a stack of norms or biases"
    )


@given(st.lists(st.tuples(*[st.integers(0, 1)] * 2, *[st.integers(1, 2)] * 2), max_size=4))
def test_chunks_cover_a_tensor_only_if_each_element_is_in_exactly_one(boxes):
    counts = np.zeros((3, 3), int)
    for row, col, height, width in boxes:
        counts[row : row + height, col : col + width] += 1
    chunks = [Chunk(box[:2], box[2:], None) for box in boxes]
    assert covers((2, 2), chunks) == ((counts[:2, :2] == 1).all() and counts.sum() == 4)
