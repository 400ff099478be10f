"""Checkpoints in each container, written by the libraries that users write them with."""

import argparse
import warnings
from pathlib import Path

import gguf
import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from fpq_kernels import quantize
from support.cli import saved
from support.tensors import gaussian

WEIGHTS = {"a.weight": gaussian(6, 64), "b.weight": gaussian(3, 32, seed=1)}


def write_gguf(path, tensors, heads=None, architecture="llama", **options):
    """Each tensor is an array, or an array and the type to quantize it to."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "b"])
    if heads:
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        packed = gguf.quantize(array, kind) if kind and array.dtype != np.uint8 else array
        writer.add_tensor(name, packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def modelopt_nvfp4(name, x, **options):
    data, scale, amax = quantize(x, "nvfp4", backend="reference", **options)
    return {name: data, f"{name}_scale": scale, f"{name}_scale_2": (amax / 2688).reshape(())}


def write(kind, tensors=WEIGHTS):
    """Returns the path to open, and the file that describes its contents."""
    arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    path = described_by = Path(f"sample.{kind}")
    if kind == "safetensors":
        saved(path, tensors)
    elif kind in ("pt", "legacy"):
        state = tensors | {"args": argparse.Namespace(lr=0.1)}
        torch.save(state, path, _use_new_zipfile_serialization=kind == "pt")
    elif kind == "gguf":
        write_gguf(path, arrays)
    elif kind == "dcp":
        with warnings.catch_warnings(action="ignore"):
            dcp.save(tensors, checkpoint_id=path, no_dist=True)
        described_by = path / ".metadata"
    else:
        with path.open("wb") as file:
            if kind == "npy":
                np.save(file, next(iter(arrays.values())))
            else:
                {"npz": np.savez, "deflated": np.savez_compressed}[kind](file, **arrays)
    return path, described_by


CONTAINERS = ("safetensors", "pt", "legacy", "gguf", "dcp", "npy", "npz", "deflated")
