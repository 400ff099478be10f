"""What no layout claimed: plain tensors, bookkeeping, and quantization that fpq does not read.

The parts of an unknown layout must never pass for plain values, so they are gathered first.
"""

import re
from functools import lru_cache, partial

import numpy as np

from fpq_kernels.internal import matrix_shape
from fpqcli.checkpoints.containers.archive import Array, Foreign
from fpqcli.checkpoints.containers.dtypes import BITS, HIGH_PRECISION
from fpqcli.checkpoints.layouts.pool import MissingPartError, Pool, UnreadableError
from fpqcli.checkpoints.layouts.scaled_weights import FP8_OPTIONS, scaled_weight
from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import TensorInfo, View, plain_tensor
from fpqcli.findings import Finding

#: The member of a module that gives away each kind of quantization that fpq does not read.
_MARKS = {
    "wscales": "nunchaku's SVDQuant quantization",
    "qweight": "GPTQ or AWQ integer quantization",
    "weight.absmax": "bitsandbytes quantization",
    "SCB": "bitsandbytes quantization",
    "W_q": "HQQ quantization",
    "q_weight": "EXL2 quantization",
    "trellis": "EXL3 quantization",
    "codebooks": "codebook quantization",
}
_MEMBER = re.compile(
    r"(.*?\.|)(weight\.(?:nested_)?(?:absmax|quant_map|quant_state\..*)|[^.]*)", re.S
)
_BOOKKEEPING = re.compile(
    r"""(^|[._/])(
        (weight|input|output|k|v|q|prob|pre_quant)_(global_)?(scale|zero_point)(_2|_inv|_ub)?
        | proj_scale(_inv|s)? | scale_(input|weight) | weight_(shape|g_idx) | qzeros
        | activation_scale | qscale_(act|weight) | comfy_quant | scaled_fp8 | extra_state
    )$""",
    re.VERBOSE,
)
_NO_BLOCK_SCALE = re.compile(
    r"input|global_scale|scale_2|qscale_act|^(activation|output|k|v|q|prob|pre_quant)_scale$"
)
_STACKED_EXPERTS = re.compile(r"experts\.(gate_up|gate|up|down)_proj$")
_SCALE_ENDS = ("_scale", "_scales", "_scale_inv", ".scale", ".scales", ".scale_inv")
_NEVER_CODES = (*HIGH_PRECISION, "int64", "bool", "complex64", "complex128")
_ONE = Array("float32", (), lambda: np.ones((), np.float32))


def read(pool: Pool) -> None:
    """Claims everything that is left, as unsupported, bookkeeping or plain tensors."""
    for name, entry in pool.foreign(""):
        pool.refuse(name, [name], UnreadableError(entry.kind))
        if not entry.kind.startswith("GGUF"):
            pool.oddities.add(name)
    for module, members in _suspect_modules(pool).items():
        if found_layout := _unknown_layout(pool, members):
            mark, reason = found_layout
            parts = [name for member, name in members.items() if member != "bias"]
            pool.refuse(f"{module}weight", [members[mark], *parts], reason, pool.method)

    for name, array in list(pool.entries.items()):
        assert not isinstance(array, Foreign)
        leaf = name.rpartition(".")[2]
        if _is_bookkeeping(leaf) or (leaf in ("scales", "biases") and pool.method and "." in name):
            pool.tensors.append(
                TensorInfo(
                    name,
                    array.shape,
                    array.dtype,
                    "auxiliary",
                    View(1, matrix_shape(array.shape)),
                    nbytes=array.nbytes,
                    arrays=(array,),
                )
            )
        elif array.dtype in HIGH_PRECISION:
            pool.tensors.append(plain_tensor(name, array))
        elif array.dtype in FP8_OPTIONS and len(array.shape) > 1 and array.numel:
            pool.claim(name, [name], partial(_unscaled, pool, name, array), None)
        elif array.dtype.startswith("float") and BITS[array.dtype] <= 8 and len(array.shape) > 1:
            pool.refuse(
                name, [name], UnreadableError(f"{array.dtype} without scales that fpq can read")
            )
        elif array.dtype == "uint8" and len(array.shape) == 3 and _STACKED_EXPERTS.search(name):
            pool.refuse(name, [name], MissingPartError("uint8 data whose scales are"), pool.method)
        else:
            pool.tensors.append(plain_tensor(name, array))


@lru_cache(maxsize=1024)
def _is_bookkeeping(leaf: str) -> bool:
    return _BOOKKEEPING.search(leaf) is not None


def _suspect_modules(pool: Pool) -> dict[str, dict[str, str]]:
    """The members of each module that is not all plain floats."""

    def module_and_member(name: str) -> tuple[str, str]:
        if "weight." in name and (found := _MEMBER.fullmatch(name)):
            return found[1], found[2]
        module, dot, member = name.rpartition(".")
        return module + dot, member

    modules: dict[str, dict[str, str]] = {
        module_and_member(name)[0]: {}
        for name, array in pool.entries.items()
        if isinstance(array, Array) and (array.dtype not in HIGH_PRECISION or "absmax" in name)
    }
    for name in pool.entries if modules else ():
        module, member = module_and_member(name)
        if module in modules:
            modules[module][member] = name
    return modules


def _unknown_layout(pool: Pool, members: dict[str, str]) -> tuple[str, UnreadableError] | None:
    """The member that shows that a module is quantized, and how."""
    for mark, reason in _MARKS.items():
        if mark in members and len(members.keys() - {"bias"}) > 1:
            dtypes = {array.dtype for name in members.values() if (array := pool.array(name))}
            if "." in mark or not dtypes <= set(HIGH_PRECISION):
                return "qweight" if "qweight" in members else mark, UnreadableError(reason)
    mark = next(
        (member for member in ("weight", "weight_packed", "qweight") if member in members), ""
    )
    weight = pool.array(members[mark]) if mark else None
    if weight is None or weight.dtype in _NEVER_CODES or len(weight.shape) < 2:
        return None
    if any("scale" in member and not _NO_BLOCK_SCALE.search(member) for member in members):
        return mark, UnreadableError(f"{weight.dtype} data with scales in an unknown layout")
    if weight.dtype in FP8_OPTIONS and pool.method is None:
        return None
    return mark, MissingPartError(f"{weight.dtype} data whose scales are")


def _unscaled(pool: Pool, name: str, array: Array) -> TensorInfo:
    """Reads values that were cast to FP8 without a scale."""
    if any(f"{name}{end}" in pool.archive.entries for end in _SCALE_ENDS):
        raise UnreadableError(f"{array.dtype} data whose scales are in an unknown layout")
    if pool.method is not None and _STACKED_EXPERTS.search(name):
        raise MissingPartError(f"{array.dtype} data whose scales are")
    if pool.method is not None:
        raise UnreadableError(
            f"{array.dtype} data whose scales are missing or in an unknown layout"
        )
    tensor = scaled_weight(name, array, _ONE)
    (copy,) = tensor.copies
    copy.size = Size(array.nbytes)
    message = "it is FP8 with no scale that fpq knows of, so the scale is taken as 1."
    pool.findings.append(Finding("no-scale", "warning", name, message))
    return tensor
