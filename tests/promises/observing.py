"""What a program or a user can see of fpq: its interface, and the results of a few runs.

`record.py` saves these for a release, and `test_promises.py` holds today's code to what was saved.
It imports only what every release has, and runs in a copy of the release's folder.
"""

import dataclasses
import hashlib
import inspect
import json
import shlex
import typing

import torch
import typer
from safetensors.torch import load_file
from typer.testing import CliRunner

import fpq_kernels
import fpqcli
from fpqcli.main import app

#: Between them, these open every stored format. Each is given `--json`.
RUNS = (
    "formats",
    "inspect model",
    "inspect quantized",
    "size model --tp 2",
    "stats model --tensor *.mlp.* --format mxfp8,nvfp4:rht,fp8:row --orientation both",
    "stats model --tensor *.q_proj.* --format nvfp4 --block worst:2",
    "stats model --dump dump --format nvfp4",
    "stats dump --tensor *.down_proj.* --format nvfp4",
    "stats quantized --reference model",
    "check model --baseline baseline.json",
    "check model --format nvfp4 --min sqnr_db=25",
    "check model --config plan.toml --min sqnr_db=15",
    "lint quantized --reference model",
    "plan model --dump dump --bits 6",
    "quantize model --config plan.toml --dump dump --output again",
    "diff quantized quantized",
    "lint smoothed --reference model",
    "eval model --tokens ids.npy --format nvfp4 --weight-only --baseline eval.json",
    "stats log",
    "check log --min sqnr_db=5",
)
FORMATS = ("mxfp8", "mxfp4:floor", "nvfp4", "nvfp4:2d:rht:sr", "nvfp4:4over6", "fp8:1x128")


def fpq(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


def run(command):
    result = fpq(f"{command} --json")
    return {"status": result.exit_code, "json": json.loads(result.stdout)}


def flags():
    """Each spelling of each command's options, and its arguments by position."""
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for p in command.params:
            about = {"takes_value": not getattr(p, "is_flag", False), "required": p.required}
            about |= {"repeatable": p.multiple, "default": repr(p.default)}
            spellings = [str(arguments.index(p))] if p in arguments else p.opts + p.secondary_opts
            found |= {f"{name} {spelling}": about for spelling in spellings}
    return found


def _parameters(function):
    found = {}
    for index, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind is p.VAR_KEYWORD:
            (keywords,) = typing.get_args(p.annotation)
            found |= {name: {"optional": True} for name in keywords.__annotations__}
        elif not p.name.startswith("_"):
            about = {} if p.default is p.empty else {"optional": True, "default": repr(p.default)}
            found[p.name] = about | ({} if p.kind is p.KEYWORD_ONLY else {"position": index})
    return found


def signatures():
    """The parameters of each public function and record, and the bases of each error."""
    found = {}
    for module in (fpqcli, fpq_kernels):
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isclass(member) and not dataclasses.is_dataclass(member):
                about = {base.__name__: True for base in member.__mro__}
            else:
                about = _parameters(member)
            found[f"{module.__name__}.{name}"] = about
    return found


def digest(tensor):
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(data).hexdigest()[:16]}"


def kernel_results():
    x, found = load_file("model/model.safetensors")["model.embed_tokens.weight"], {}
    for fmt in FORMATS:
        for columnwise in (False, True):
            how = {"columnwise": columnwise, "seed": 1}
            results = fpq_kernels.quantize(x, fmt, scale_layout="padded", **how)
            figures = dataclasses.asdict(fpq_kernels.measure(x, fmt, **how))
            figures["scale_histogram"] = [*map(list, figures["scale_histogram"].items())]
            found[f"{fmt} {how}"] = {"quantize": list(map(digest, results)), "measure": figures}
    return found
