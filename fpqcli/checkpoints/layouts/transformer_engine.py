"""Transformer Engine's pickled tensors, in state dicts and in DumpTensors files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fpq_kernels.internal import Format, FormatError, Geometry, matrix_shape, parse_format, round_up
from fpqcli.checkpoints.containers.archive import Array, Foreign, is_count
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.containers.pickles import PickledCall, sizes
from fpqcli.checkpoints.layouts.form import (
    code_rows,
    grid_scales,
    quantized_tensor,
    stored_copy,
    swizzled_scales,
)
from fpqcli.checkpoints.layouts.pool import MissingPartError, Pool, UnreadableError
from fpqcli.checkpoints.stored import Scales, Stored, TensorScale
from fpqcli.checkpoints.tensors import TensorInfo, View, plain_tensor

#: The arguments of each class's rebuild function. Older files lack some of the last.
#: r and c are the rowwise and columnwise copy; d, s and a their data, scales and amax.
_ARGUMENTS = {
    "float8_tensor": "rd fmt rs dtype shape cd",
    "mxfp8_tensor": "rd rs cd cs fmt dtype shape quantizer swizzled",
    "nvfp4_tensor": "shape rd rs cd cs ra ca fmt dtype quantizer swizzled rowscaled 4over6 range",
    "float8_blockwise_tensor": "shape rd rs cd cs fmt dtype quantizer 2d",
}
_EARLY_BLOCKWISE = "rd rs cd cs fmt dtype quantizer 2d"
_ELEMENTS = {7: "e4m3", 8: "e5m2"}
_PRODUCER = "transformer-engine"


def read(pool: Pool) -> None:
    """Claims each pickled tensor, together with its original if a dump holds both."""
    # A dump is one tensor, as `quantized`, as `high_precision`, or as both.
    is_dump = pool.archive.container == "torch" and set(pool.entries) <= {
        "quantized",
        "high_precision",
    }
    original = pool.array("high_precision") if is_dump else None
    for name, entry in pool.foreign("transformer_engine"):
        logical = "" if is_dump and name == "quantized" else name
        build = partial(_build, logical, entry, original)
        pool.claim(logical, [name], build, _PRODUCER)
        if pool.tensors[-1].values is not None:
            del pool.entries["high_precision"]
    if original and list(pool.archive.entries) == ["high_precision"]:
        view = View(1, matrix_shape(original.shape))
        tensor = replace(plain_tensor("", original), view=view)
        pool.claim("", ["high_precision"], lambda: tensor, _PRODUCER)


def _build(name: str, entry: Foreign, original: Array | None) -> TensorInfo:
    kind = entry.kind.rpartition(".")[2]
    if kind not in _ARGUMENTS:
        raise UnreadableError(f"Transformer Engine's {kind}")
    early = kind == "float8_blockwise_tensor" and not isinstance(
        entry.fields.get(0), PickledCall | tuple
    )
    names = (_EARLY_BLOCKWISE if early else _ARGUMENTS[kind]).split()
    args = {argument: entry.fields.get(n) for n, argument in enumerate(names)}
    shape = sizes(args.get("shape"))
    if shape is None and isinstance(args["rd"], Array) and kind != "nvfp4_tensor":
        shape = args["rd"].shape
    if not isinstance(shape, tuple | list) or not all(is_count(n) and n for n in shape):
        raise UnreadableError("a Transformer Engine tensor without a shape")
    shape = tuple(shape)
    view = View(1, matrix_shape(shape))
    copies = [
        _copy(kind, args, view, columnwise)
        for columnwise, data in ((False, args["rd"]), (True, args["cd"]))
        if data is not None
    ]
    if not copies:
        raise UnreadableError("a Transformer Engine tensor without data")
    tensor = quantized_tensor(name, shape, view, *copies)
    if original and original.dtype in HIGH_PRECISION and original.numel == tensor.numel:
        tensor.values, tensor.nbytes = original, original.nbytes
    return tensor


def _copy(kind: str, args: Mapping[str, Any], view: View, columnwise: bool) -> Stored:
    side = "c" if columnwise else "r"
    data, scale = args[f"{side}d"], args.get(f"{side}s", args["rs"])
    fmt = _format(kind, args, columnwise)
    geometry = Geometry(fmt, view.matrix, columnwise, "padded")
    if scale is None:
        raise MissingPartError(f"Transformer Engine {fmt} whose scales are")
    if not (
        isinstance(data, Array)
        and isinstance(scale, Array)
        and data.dtype == "uint8"
        and data.numel == math.prod(geometry.data_shape)
    ):
        raise UnreadableError(f"Transformer Engine {fmt} buffers that do not fit its shape")
    codes = code_rows(data, 1, geometry.oriented[0], geometry.upright)
    tensor_scale = None
    if fmt.rule == "two_level":
        if not isinstance(amax := args[f"{side}a"], Array):
            raise MissingPartError("Transformer Engine NVFP4 whose amax is")
        tensor_scale = TensorScale(amax, "amax", per_row=fmt.row_scaled)
    scales = _scales(scale, geometry, args.get("swizzled") is True)
    return stored_copy(fmt, view, codes, scales, tensor_scale, columnwise)


def _scales(scale: Array, geometry: Geometry, swizzled: bool) -> Scales:
    fmt, grid = geometry.format, geometry.oriented_scales
    encoding = {"float8_e4m3fn": "e4m3", "float8_e8m0fnu": "e8m0"}.get(fmt.scale_dtype, scale.dtype)
    if swizzled:
        return swizzled_scales(scale, encoding, 1, grid)
    flipped = geometry.scales_flipped
    padded = grid
    if len(scale.shape) == 2 and not fmt.is_one_block:
        sides = scale.shape[flipped], scale.shape[not flipped]
        if all(
            n in (m, round_up(m, 4), round_up(m, 128)) for n, m in zip(sides, grid, strict=True)
        ):
            padded = sides
    height = fmt.block_rows if fmt.scale_bytes > 1 and fmt.block_rows else 1
    return grid_scales(scale, encoding, 1, grid, padded=padded, transposed=flipped, height=height)


def _format(kind: str, args: Mapping[str, Any], columnwise: bool) -> Format:
    quantizer = (
        args["quantizer"].attributes if isinstance(args.get("quantizer"), PickledCall) else {}
    )
    tiled = ["2d"] if quantizer.get("with_2d_quantization") is True else []
    if kind == "nvfp4_tensor":
        return _nvfp4(args, quantizer, tiled, columnwise)
    match args["fmt"]:
        case PickledCall(args=(int(code),)) | int(code) if code in _ELEMENTS:
            element = _ELEMENTS[code]
        case _:
            raise UnreadableError("a Transformer Engine tensor of an unknown element type")
    if kind == "mxfp8_tensor":
        return parse_format(":".join(["mxfp8", element, *tiled]))
    if kind == "float8_tensor":
        return parse_format(f"fp8:{element}")
    return parse_format(f"fp8:{element}:{'128x128' if args['2d'] is True else '1x128'}")


def _nvfp4(
    args: Mapping[str, Any], quantizer: Mapping[str, Any], options: list[str], columnwise: bool
) -> Format:
    scale_max = 448 if args["range"] is None else args["range"]
    if scale_max not in (256, 448):
        raise UnreadableError("Transformer Engine NVFP4 with an unknown scale range")
    if args["4over6"] is True:
        options = [*options, "4over6", str(int(scale_max))]
    amax = args["ca" if columnwise else "ra"]
    if args["rowscaled"] is True and isinstance(amax, Array) and amax.numel > 1:
        options = [*options, "rowscaled"]
    signs = quantizer.get("rht_matrix_random_sign_mask_t")
    rotated = columnwise and quantizer.get("with_rht") is True
    if rotated and not is_count(signs):
        raise UnreadableError("Transformer Engine NVFP4 with a Hadamard transform but no signs")
    try:
        fmt = parse_format(":".join(["nvfp4", *options, *["rht"] * rotated]))
    except FormatError as error:
        raise UnreadableError(str(error).rstrip(".")) from None
    fmt = replace(fmt, scale_max=float(scale_max))
    return replace(fmt, hadamard_signs=signs & 0xFFFF) if rotated and signs is not None else fmt
