"""Transformer Engine's pickled tensors, in state dicts and in DumpTensors files."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from fpq_kernels.internal import (
    E4M3,
    UE5M3,
    Format,
    FormatError,
    Geometry,
    matrix_shape,
    parse_format,
    round_up,
)
from fpqcli.checkpoints.containers.archive import Array, Foreign, Shape, is_count
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.containers.pickles import PickledCall, attributes, sizes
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
    "nvfp4_tensor": (
        "shape rd rs cd cs ra ca fmt dtype quantizer swizzled rowscaled 4over6 range scale_type"
    ),
    "float8_blockwise_tensor": "shape rd rs cd cs fmt dtype quantizer 2d",
    "hybrid_tensor": "rowwise columnwise quantizer dtype shape",
    "identity_tensor": "values quantizer dtype shape",
}
_EARLY_BLOCKWISE = "rd rs cd cs fmt dtype quantizer 2d"
#: Each class has a storage class, which is pickled with the same things as attributes.
_ATTRIBUTES = {
    "_data": "rd",
    "_scale_inv": "rs",
    "_transpose": "cd",
    "_rowwise_data": "rd",
    "_rowwise_scale_inv": "rs",
    "_columnwise_data": "cd",
    "_columnwise_scale_inv": "cs",
    "_amax_rowwise": "ra",
    "_amax_columnwise": "ca",
    "_fp8_dtype": "fmt",
    "_quantizer": "quantizer",
    "_with_gemm_swizzled_scales": "swizzled",
    "_row_scaled_nvfp4": "rowscaled",
    "_nvfp4_use_4over6": "4over6",
    "_nvfp4_e4m3_max": "range",
    "_scale_dtype": "scale_type",
    "_is_2D_scaled": "2d",
    "_rowwise_storage": "rowwise",
    "_columnwise_storage": "columnwise",
    "_hp_data": "values",
}
#: By their numbers in its `DType`.
_ELEMENTS = {7: "e4m3", 8: "e5m2"}
_SCALE_TYPES = {7: "e4m3", 11: "ue5m3"}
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
        if original and pool.tensors[-1].values is original:
            del pool.entries["high_precision"]
    if original and list(pool.archive.entries) == ["high_precision"]:
        view = View(1, matrix_shape(original.shape))
        tensor = replace(plain_tensor("", original), view=view)
        pool.claim("", ["high_precision"], lambda: tensor, _PRODUCER)


def _build(name: str, entry: Foreign, original: Array | None) -> TensorInfo:
    kind, args = _arguments(entry)
    # The tensor that holds each orientation, and whether that is the columnwise one.
    sides = [(kind, args, False), (kind, args, True)]
    if kind == "hybrid_tensor":
        held = (args["rowwise"], False), (args["columnwise"], True)
        sides = [(*_arguments(side), columnwise) for side, columnwise in held if side is not None]
    plain = {
        way: fields["values"] for _, fields, way in sides if isinstance(fields.get("values"), Array)
    }
    sides = [side for side in sides if side[1].get("cd" if side[2] else "rd") is not None]
    if not sides and not plain:
        raise UnreadableError("a Transformer Engine tensor without data")
    if not sides:
        values = next(iter(plain.values()))
        return replace(plain_tensor(name, values), view=View(1, matrix_shape(values.shape)))

    shape = sizes(args.get("shape"))
    if shape is None:
        shape = _shape_of_data(*sides[0])
    if not isinstance(shape, tuple | list) or not all(is_count(n) and n for n in shape):
        raise UnreadableError("a Transformer Engine tensor without a shape")
    view = View(1, matrix_shape(tuple(shape)))
    copies = [_copy(own_kind, fields, view, columnwise) for own_kind, fields, columnwise in sides]
    tensor = quantized_tensor(name, tuple(shape), view, *copies)
    tensor.nbytes = sum(values.nbytes for values in plain.values())
    # A hybrid's plain columnwise side may be a decoding of its rowwise one, and so no original.
    from_original = attributes(args.get("quantizer")).get("columnwise_source") == "original"
    if original and original.dtype in HIGH_PRECISION and original.numel == tensor.numel:
        tensor.values = original
        tensor.nbytes += original.nbytes
    elif (values := plain.get(from_original) or plain.get(False)) and (
        values.dtype in HIGH_PRECISION and values.numel == tensor.numel
    ):
        tensor.values = values
    return tensor


def _arguments(entry: object) -> tuple[str, dict[str, Any]]:
    """Returns a tensor's kind, and its fields under the names in `_ARGUMENTS`."""
    if not isinstance(entry, Foreign):
        raise UnreadableError("a Transformer Engine hybrid with a part of a custom type")
    module = entry.kind.rpartition(".")[2]
    if (kind := module.removesuffix("_storage")) not in _ARGUMENTS:
        raise UnreadableError(f"Transformer Engine's {module}")
    names = _ARGUMENTS[kind].split()
    if kind != module:
        given = {_ATTRIBUTES[key]: v for key, v in entry.fields.items() if key in _ATTRIBUTES}
        if entry.fields.get("_transpose_invalid") is True:
            given["cd"] = None
        return kind, dict.fromkeys(names) | given
    if kind == "float8_blockwise_tensor" and not isinstance(
        entry.fields.get(0), PickledCall | tuple
    ):
        names = _EARLY_BLOCKWISE.split()
    return kind, {argument: entry.fields.get(n) for n, argument in enumerate(names)}


def _shape_of_data(kind: str, args: Mapping[str, Any], columnwise: bool) -> Shape | None:
    """Storage classes, and the oldest tensors, do not record their shape."""
    data = args["cd" if columnwise else "rd"]
    if not isinstance(data, Array) or not data.shape:
        return None
    shape = (*data.shape[:-1], data.shape[-1] * (2 if kind == "nvfp4_tensor" else 1))
    return (*shape[1:], shape[0]) if columnwise and kind != "mxfp8_tensor" else shape


def _type_name(dtype: object, known: Mapping[int, str], what: str) -> str:
    match dtype:
        case PickledCall(args=(int(code),)) | int(code) if code in known:
            return known[code]
    raise UnreadableError(f"a Transformer Engine tensor of an unknown {what} type")


def _scale_type(args: Mapping[str, Any]) -> str:
    """NVFP4 from before release 2.21 does not say, and has E4M3."""
    given = args["scale_type"]
    return "e4m3" if given is None else _type_name(given, _SCALE_TYPES, "scale")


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
    tensor_scale, encoding = None, "e8m0" if fmt.scale_bytes == 1 else scale.dtype
    if fmt.rule == "two_level":
        encoding = _scale_type(args)
        if isinstance(amax := args[f"{side}a"], Array):
            tensor_scale = TensorScale(amax, "amax", per_row=fmt.row_scaled)
        elif attributes(args.get("quantizer")).get("disable_second_level_scale") is not True:
            raise MissingPartError("Transformer Engine NVFP4 whose amax is")
    scales = _scales(scale, encoding, geometry, args.get("swizzled") is True)
    return stored_copy(fmt, view, codes, scales, tensor_scale, columnwise)


def _scales(scale: Array, encoding: str, geometry: Geometry, swizzled: bool) -> Scales:
    fmt, grid = geometry.format, geometry.oriented_scales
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
    quantizer = attributes(args.get("quantizer"))
    tiled = ["2d"] if quantizer.get("with_2d_quantization") is True else []
    if kind == "nvfp4_tensor":
        return _nvfp4(args, quantizer, tiled, columnwise)
    element = _type_name(args["fmt"], _ELEMENTS, "element")
    if kind == "mxfp8_tensor":
        return parse_format(":".join(["mxfp8", element, *tiled]))
    if kind == "float8_tensor":
        return parse_format(f"fp8:{element}")
    return parse_format(f"fp8:{element}:{'128x128' if args['2d'] is True else '1x128'}")


def _nvfp4(
    args: Mapping[str, Any], quantizer: Mapping[str, Any], options: list[str], columnwise: bool
) -> Format:
    is_wide = _scale_type(args) == "ue5m3"
    largest = UE5M3.max if is_wide else E4M3.max
    # Zero, or nothing, stands for the whole range of the scales' type.
    scale_max = args["range"] or largest
    if scale_max not in (256, 448, largest):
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
        fmt = parse_format(":".join(["nvfp4", *options, *["rht"] * rotated, *["ue5m3"] * is_wide]))
    except FormatError as error:
        raise UnreadableError(str(error).rstrip(".")) from None
    fmt = replace(fmt, scale_max=float(scale_max))
    return replace(fmt, hadamard_signs=signs & 0xFFFF) if rotated and signs is not None else fmt
