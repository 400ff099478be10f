"""A copy of an exporter's own checkpoint, in which a test plants a fault without using fpq."""

import json
import pickle
import shutil
import sys
import types
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors import safe_open

from support.cli import report, saved
from support.writers import write_gguf

DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"

#: The module in which faults go, and the endings of its codes, scales and tensor scale.
_MODELOPT = (DOWN, ".weight", ".weight_scale", ".weight_scale_2")
_PACKED = (DOWN, ".weight_packed", ".weight_scale", ".weight_global_scale")
_DEEPSEEK = (DOWN, ".weight", ".weight_scale_inv", "-")
_MLX = (DOWN, ".weight", ".scales", ".global_scale")
_TORCHAO = (DOWN, "._weight_qdata", "._weight_scale", "._weight_per_tensor_scale")
_SAFETENSORS = {
    **dict.fromkeys(("comfy-mxfp8", "comfy-nvfp4", "quark-mxfp4", "quark-nvfp4"), _MODELOPT),
    **dict.fromkeys(("ct-fp8-block", "ct-fp8-channel", "ct-fp8-tensor", "ct-mxfp8"), _MODELOPT),
    **dict.fromkeys(("modelopt-fp8", "modelopt-fp8-block", "modelopt-fp8-channel"), _MODELOPT),
    **dict.fromkeys(("modelopt-mxfp4", "modelopt-mxfp8", "modelopt-nvfp4"), _MODELOPT),
    "modelopt-nvfp4-swizzled": _MODELOPT,
    "modelopt-nvfp4-moe": (f"{EXPERTS}.1.down_proj", *_MODELOPT[1:]),
    "modelopt-nvfp4-fused-experts": (
        f"{EXPERTS}.down_proj",
        "",
        "_weight_scale",
        "_weight_scale_2",
    ),
    **dict.fromkeys(("ct-mxfp4", "ct-nvfp4"), _PACKED),
    "ct-nvfp4-moe": (f"{EXPERTS}.1.down_proj", *_PACKED[1:]),
    **dict.fromkeys(("deepseek-fp8", "deepseek-fp8-e8m0"), _DEEPSEEK),
    "gpt-oss-mxfp4": (f"{EXPERTS}.down_proj", "_blocks", "_scales", "-"),
    **dict.fromkeys(("mlx-mxfp4", "mlx-mxfp8", "mlx-nvfp4"), _MLX),
    "mlx-nvfp4-moe": ("model.layers.0.mlp.switch_mlp.down_proj", *_MLX[1:]),
    **{f"torchao-{name}-safetensors": _TORCHAO for name in ("fp8", "mxfp4", "nvfp4")},
}
#: A dump's file, and which of its arguments are the rowwise codes, scales and amax.
_DUMPS = {
    "te-fp8": ("decoder_0_fp8_fc1_weight", 0, 2, None),
    "te-fp8-blockwise": ("decoder_0_blockwise_fc1_weight", 1, 2, None),
    "te-mxfp8": ("decoder_0_mxfp8_fc1_weight", 0, 1, None),
    "te-nvfp4": ("decoder_0_nvfp4_fc1_weight", 1, 2, 5),
}
LAYOUTS = [
    *_SAFETENSORS,
    "gguf-mxfp4",
    "gguf-nvfp4",
    "torchao-mxfp8-pt",
    "torchao-nvfp4-pt",
    *_DUMPS,
]
WITH_TENSOR_SCALE = [name for name in LAYOUTS if "nvfp4" in name and name != "mlx-nvfp4"]


def layouts(*words, without=()):
    return [n for n in LAYOUTS if any(w in n for w in words) and not any(w in n for w in without)]


class Export:
    """`export[part]` is its "codes", "scales" or "tensor_scale". Setting None removes one."""

    def __init__(self, checkpoints, layout, monkeypatch):
        self.layout, self.path, self.reference = layout, Path("export"), []
        self.config = None
        if layout in _DUMPS:
            self._open_dump(checkpoints / "te-dump", monkeypatch)
            return
        source = checkpoints / layout
        original = json.loads((source / "expected.json").read_text())["original"]
        self.reference = ["--reference", source / original]
        shutil.copytree(source, self.path, copy_function=shutil.copyfile)
        self.path.chmod(0o755)
        if (self.path / "config.json").exists():
            self.config = json.loads((self.path / "config.json").read_text())
        if layout in _SAFETENSORS:
            self._open_safetensors()
        else:
            self._open_gguf() if layout.startswith("gguf") else self._open_pickle()

    def __getitem__(self, part):
        return self.arrays[self.keys[part]]

    def __setitem__(self, part, value):
        self.arrays[self.keys[part]] = value

    def bytes(self, part):
        """Flat, and writable."""
        return self[part].reshape(-1).view(torch.uint8)

    def lint(self, *args, status=1):
        self._save()
        if self.config is not None:
            (self.path / "config.json").write_text(json.dumps(self.config))
        return report("lint", self.path, *args, status=status)["findings"]

    def errors(self, *args):
        return [f for f in self.lint(*args) if f["severity"] == "error"]

    def only_error(self, code, *args, name=None):
        """Its message."""
        found = self.errors(*args)
        assert [(f["code"], f["name"]) for f in found] == [(code, name or self.name)], found
        return found[0]["message"]

    def _name(self, *keys):
        self.keys = dict(zip(("codes", "scales", "tensor_scale"), keys, strict=True))

    def _open_safetensors(self):
        self.module, *endings = _SAFETENSORS[self.layout]
        self.name = self.module + ".weight" * (self.module != f"{EXPERTS}.down_proj")
        self._name(*(self.module + ending for ending in endings))
        (self.path / "model.safetensors.index.json").unlink(missing_ok=True)
        file = self.path / "model.safetensors"
        with safe_open(file, "pt") as opened:
            self.arrays = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
            self.metadata = opened.metadata() or {}

        def save():
            saved(file, {k: v for k, v in self.arrays.items() if v is not None}, **self.metadata)

        self._save = save

    def _open_pickle(self):
        import torchao.prototype.mx_formats  # noqa: F401

        state = torch.load(self.path / "model.pt", weights_only=False)
        self.name = f"{DOWN}.weight"
        self.arrays = vars(state[self.name])
        self._name("qdata", "scale", "per_tensor_scale")
        self._save = lambda: torch.save(state, self.path / "model.pt")

    def _open_dump(self, folder, monkeypatch):
        self.name, *places = _DUMPS[self.layout]
        self._name(*places)
        self.path = Path(f"{self.name}.pt")
        (file,) = folder.rglob(f"iter_000100/{self.path}")
        dump = torch.load(file, "cpu", _stand_ins(monkeypatch), weights_only=False)
        self.arrays = dump["quantized"].arguments
        self._save = lambda: torch.save(dump, self.path)

    def _open_gguf(self):
        file = self.path / "model.gguf"
        tensors = {t.name: (np.array(t.data), t.tensor_type) for t in gguf.GGUFReader(file).tensors}
        self.name = "blk.0.ffn_down.weight"
        data, kind = tensors.pop(self.name)
        count, size = (4, 36) if "nvfp4" in self.layout else (1, 17)
        records = torch.from_numpy(data).reshape(len(data), -1, size)
        self.arrays = {
            "codes": records[..., count:].clone(),
            "scales": records[..., :count].clone(),
        }
        self._name("codes", "scales", "blk.0.ffn_down.scale")
        if second := tensors.pop(self.keys["tensor_scale"], None):
            self["tensor_scale"] = torch.from_numpy(second[0])

        def save():
            own = {}
            if self["codes"] is not None:
                packed = torch.cat([self["scales"], self["codes"]], -1).reshape(len(data), -1)
                own[self.name] = packed.numpy(), kind
            if second and self["tensor_scale"] is not None:
                own[self.keys["tensor_scale"]] = self["tensor_scale"].numpy()
            write_gguf(file, tensors | own)

        self._save = save


def _stand_ins(monkeypatch):
    """A pickle module that makes Transformer Engine's objects into ones that pickle the same."""

    class StandIn:
        def __new__(cls, *arguments):
            made = super().__new__(cls)
            made.arguments, made.state = list(arguments), None
            return made

        def __setstate__(self, state):
            self.state = state

        def __reduce__(self):
            return type(self), tuple(self.arguments), self.state

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("transformer_engine"):
                for end in range(1, module.count(".") + 2):
                    if (parent := ".".join(module.split(".")[:end])) not in sys.modules:
                        monkeypatch.setitem(sys.modules, parent, types.ModuleType(parent))
                made = type(name, (StandIn,), {"__module__": module})
                return vars(sys.modules[module]).setdefault(name, made)
            return super().find_class(module, name)

    return types.SimpleNamespace(__name__="stand_ins", Unpickler=Unpickler, load=pickle.load)
