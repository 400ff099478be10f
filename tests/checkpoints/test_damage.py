"""Seeded damage to every container: a named error or a sound report, and nothing else."""

import json
import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.errors import FpqError
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import Wanted
from fpqcli.runtime.devices import Compute
from fpqcli.settings.rules import Selection
from fpqcli.workflows.inspect import inspect_report
from fpqcli.workflows.measured import stats_report
from support.cli import error, report
from support.writers import CONTAINERS, write

pytestmark = pytest.mark.usefixtures("workdir")

ROUNDS = int(os.environ.get("FPQ_DAMAGE_ROUNDS", "120"))


def analyse(path):
    """Whether it was refused. Anything but an FpqError fails the test."""
    try:
        checkpoint = open_checkpoint(str(path))
        inspect_report(checkpoint, Selection(), None)
        stats_report(Subject(checkpoint, Selection()), Compute("cpu"), Wanted())
    except FpqError as refusal:
        return refusal
    return None


def changed(data, seed, reach):
    """A few bytes changed within `reach` of the start, or of the end, where a zip's index is."""
    chance, data = random.Random(seed), bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(min(reach, len(data))) * chance.choice([1, 1, -1])
        data[at] = chance.choice(
            [0, 255, data[at] ^ 1, data[at] ^ 128, chance.randrange(256), ord("9")]
        )
    return bytes(data)


def repickle(path, change):
    """Changes the pickle but keeps its checksum right, so that the damage reaches the parser."""
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile("changed.pt", "w") as target:
        for name, data in members.items():
            target.writestr(name, change(data) if name.endswith("data.pkl") else data)
    return "changed.pt"


@pytest.mark.parametrize("kind", CONTAINERS)
def test_every_truncation_is_refused(kind):
    path, _ = write(kind)
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        data = file.read_bytes()
        for length in (0, 1, 9, len(data) - 1, *random.Random(0).sample(range(len(data)), 25)):
            file.write_bytes(data[:length])
            assert path.name in error("stats", path), length
        file.write_bytes(data)


@pytest.mark.parametrize("kind", CONTAINERS)
def test_changed_bytes_never_crash_or_allocate_much(kind):
    path, file = write(kind)
    data, refused = file.read_bytes(), 0
    tracemalloc.start()
    try:
        for seed in range(ROUNDS):
            file.write_bytes(changed(data, seed, 200 if kind in ("safetensors", "npy") else 1500))
            refused += analyse(path) is not None
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert refused > ROUNDS // 10
    assert peak < 30e6


@pytest.mark.parametrize("kind", ["pt", "npz", "deflated"])
def test_a_changed_value_fails_the_checksum(kind):
    path, _ = write(kind)
    member = max(zipfile.ZipFile(path).infolist(), key=lambda info: info.file_size)
    data = bytearray(path.read_bytes())
    data[member.header_offset + 700] ^= 1
    path.write_bytes(data)
    assert "damaged" in error("stats", path)


@pytest.mark.parametrize(
    "file",
    [
        "torchao-nvfp4-pt/model.pt",
        "torchao-unswizzled-pt/model.pt",
        "te-legacy-state-dict/model.pt",
        "te-dump/tensor_dumps/rank_0/iter_000100/decoder_0_nvfp4_fc1_activation.pt",
        "te-dump/tensor_dumps/rank_0/iter_000100/decoder_0_blockwise_fc1_activation.pt",
        "container-native-fp4/model.pt",
    ],
)
def test_changed_pickles_of_quantized_tensors_never_crash(conformance, file):
    path = conformance / "checkpoints" / file
    outcomes = {
        analyse(repickle(path, lambda d, s=seed: changed(d, s, 2500))) is None
        for seed in range(ROUNDS)
    }
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    "folder",
    [
        *("modelopt-nvfp4-fused-experts", "modelopt-fp8-block", "modelopt-nvfp4-swizzled"),
        *("ct-mixed", "deepseek-fp8-e8m0", "gpt-oss-mxfp4", "mlx-nvfp4-moe", "comfy-mxfp8"),
        *("torchao-nvfp4-safetensors", "torchao-fp8-safetensors", "container-native-fp4"),
    ],
)
def test_arrays_of_the_wrong_shape_or_dtype_never_crash_a_layout(conformance, folder):
    shutil.copytree(conformance / "checkpoints" / folder, "m", copy_function=shutil.copyfile)
    Path("m").chmod(0o755)
    file = Path("m/model.safetensors")
    data = file.read_bytes()
    length = int.from_bytes(data[:8], "little")
    same_width = [
        ["U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "BOOL"],
        ["F32", "U32", "I32"],
        ["BF16", "F16", "I16"],
    ]
    for seed in range(ROUNDS // 6):
        chance, header = random.Random(seed), json.loads(data[8 : 8 + length])
        for entry in (
            entry for entry in header.values() if "shape" in entry and chance.random() < 0.4
        ):
            shape, count = entry["shape"], int(np.prod(entry["shape"]))
            entry["shape"] = chance.choice(
                [shape, shape, shape[::-1], [count], [1, *shape], [*shape, 1], [1, count]]
            )
            for dtypes in same_width:
                if entry["dtype"] in dtypes and chance.random() < 0.5:
                    entry["dtype"] = chance.choice(dtypes)
        text = json.dumps(header).encode()
        file.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])
        refusal = analyse(file)
        assert refusal is None or "nothing was measured" in str(refusal)


def with_pickle(data):
    return repickle(write("pt")[0], lambda _: data)


def test_claims_past_the_limits_are_refused_at_once():
    files = {
        "header's size": (limits.SAFETENSORS_HEADER_BYTES + 1).to_bytes(8, "little") + b"{}",
        "number of tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
        "metadata items": b"GGUF" + struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**40),
        "depth of nesting": b"GGUF"
        + struct.pack("<IQQQI", 3, 0, 1, 0, 9)
        + struct.pack("<IQ", 9, 1) * 500,
    }
    for what, data in files.items():
        Path("m").write_bytes(data)
        message = error("inspect", "m")
        assert what in message
        assert "over the limit" in message
    assert "depth of nesting" in error(
        "inspect", with_pickle(b"\x80\x02)" + b"\x85" * 200_000 + b".")
    )
    torch.save(torch.ones(1, 32).expand(2**40, 32), "m")
    assert "expanded view" in error("stats", "m")


def test_pickles_that_would_exhaust_the_standard_unpickler():
    doubling = []
    for _ in range(80):
        doubling = [doubling, doubling]
    deep_key = b"\x80\x02})" + b"\x85" * 200_000 + b"Ns."
    far_memo = b"\x80\x02}r\xff\xff\xff\x7f."
    for data in (pickle.dumps(doubling), deep_key, far_memo):
        assert "holds no tensors" in error("inspect", with_pickle(data))
    assert "damaged" in error("inspect", with_pickle(b"\x80\x05\x96" + struct.pack("<Q", 2**40)))


def test_many_tensors_are_fine():
    count = 30_000
    header = {
        f"e.{n}.w": {"dtype": "BF16", "shape": [1, 1], "data_offsets": [2 * n, 2 * n + 2]}
        for n in range(count)
    }
    text = json.dumps(header).encode()
    Path("m").write_bytes(len(text).to_bytes(8, "little") + text + bytes(2 * count))
    assert report("inspect", "m")["summary"]["parameters"] == count
    assert limits.TENSORS > 5 * 300_000
