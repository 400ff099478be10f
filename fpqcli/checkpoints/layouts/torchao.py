"""torchao's MXTensor, NVFP4Tensor and Float8Tensor: pickled, or flattened into safetensors."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from fpq_kernels.internal import ceil_div, parse_format
from fpqcli.checkpoints.containers.archive import Array
from fpqcli.checkpoints.containers.pickles import Global
from fpqcli.checkpoints.layouts.form import (
    code_rows,
    grid_scales,
    quantized_tensor,
    stacked_view,
    stored_copy,
    swizzled_scales,
)
from fpqcli.checkpoints.layouts.pool import (
    MisfitError,
    MissingPartError,
    Pool,
    UnreadableError,
    table,
)
from fpqcli.checkpoints.layouts.scaled_weights import FP8_OPTIONS, as_tile, scaled_weight
from fpqcli.checkpoints.stored import TensorScale
from fpqcli.checkpoints.tensors import Rescaling, TensorInfo

_MX_FORMATS = {
    "float8_e4m3fn": "mxfp8",
    "float8_e5m2": "mxfp8:e5m2",
    "float4_e2m1fn_x2": "mxfp4",
}
_CLASSES = ("MXTensor", "NVFP4Tensor", "Float8Tensor")
_NVFP4_FORMATS = {16: "nvfp4", 32: "nvfp4:1x32"}


def read(pool: Pool) -> None:
    """Claims torchao's pickled tensors, and those that it flattened into `_qdata` and `_scale`."""
    for name, entry in pool.foreign("torchao."):
        build = partial(_build, name, entry.kind.rpartition(".")[2], entry.fields)
        pool.claim(name, [name], build, "torchao")

    # The field `qdata` of P.weight is stored as P._weight_qdata.
    for stem, _ in pool.ending("_qdata"):
        module, dot, leaf = stem.rpartition(".")
        if not leaf.startswith("_"):
            continue
        name = f"{module}{dot}{leaf[1:]}"
        record = pool.metadata_json(name)
        listed = record.get("_tensor_data_names")
        names = ["qdata", "scale", "per_tensor_scale", "zero_point", "scale_and_zero"]
        names += map(str, listed if isinstance(listed, list) else ())
        fields = table(record.get("_data")) | {n: pool.array(f"{stem}_{n}") for n in names}
        fields["_tensor_data_names"] = listed
        build = partial(_build, name, str(record.get("_type", "tensor without metadata")), fields)
        pool.claim(name, [f"{stem}_{n}" for n in names], build, "torchao")


def _build(name: str, cls: str, fields: Mapping[Any, Any]) -> TensorInfo:
    tensor = _decodable(name, cls, fields)
    if isinstance(factors := fields.get("act_pre_scale"), Array):
        tensor.rescaling = Rescaling("a smoothing factor", True, factors)
    if isinstance(scale := fields.get("act_per_tensor_scale"), Array):
        tensor.input_scale = scale
    return tensor


def _decodable(name: str, cls: str, fields: Mapping[Any, Any]) -> TensorInfo:
    codes, scale, block = fields.get("qdata"), fields.get("scale"), fields.get("block_size")
    listed = fields.get("_tensor_data_names")
    for field in ("scale", "per_tensor_scale") if cls in _CLASSES else ():
        expected = field == "scale" or (isinstance(listed, list) and field in listed)
        if isinstance(codes, Array) and expected and fields.get(field) is None:
            raise MissingPartError(f"a torchao {cls} whose {field} is")
    if not isinstance(codes, Array) or not isinstance(scale, Array):
        raise UnreadableError(f"torchao {cls}")
    if cls == "Float8Tensor" and codes.dtype in FP8_OPTIONS:
        tile = as_tile(block[-2:]) if isinstance(block, list | tuple) else None
        # A block as wide or as tall as the matrix is a row, a column or the whole tensor.
        whole = tile and all(
            side in (1, n) for side, n in zip(tile, codes.shape[-2:], strict=False)
        )
        return scaled_weight(name, codes, scale, tiles=[tile] if tile and not whole else [])

    spelling = None
    if cls == "NVFP4Tensor" and isinstance(block, int):
        spelling = _NVFP4_FORMATS.get(block)
    elif cls == "MXTensor" and block == 32:
        spelling = _MX_FORMATS.get(_dtype_name(fields.get("elem_dtype")))
    if spelling is None or not codes.shape or codes.nbytes > codes.numel:
        raise UnreadableError(f"torchao {cls} of this element type or block size")
    fmt = parse_format(spelling)
    # torchao transposes a tensor by transposing its arrays. Blocks then run down the columns.
    columnwise = codes.transposed
    if columnwise:
        codes, scale = codes.swapped(), scale.swapped() if len(scale.shape) > 1 else scale
    packing = 1 if codes.dtype == "float4_e2m1fn" else fmt.element.codes_per_byte
    shape = (*codes.shape[:-1], codes.shape[-1] * packing)
    rows, cols = stacked_view(shape).matrix
    if columnwise:
        shape = (*shape[:-2], cols, rows)
    view = stacked_view(shape)
    grid, encoding = (
        (rows, ceil_div(cols, fmt.block_cols)),
        "e4m3" if cls == "NVFP4Tensor" else "e8m0",
    )
    swizzled = fields.get("is_swizzled_scales", fields.get("_is_swizzled_scales"))
    if not isinstance(swizzled, bool):
        raise UnreadableError(f"a torchao {cls} that does not say whether it is swizzled")
    if not swizzled and len(scale.shape) > 1 and scale.shape[-1] != grid[1]:
        raise MisfitError(f"a torchao {cls} whose scales do not fit it")
    scales = (swizzled_scales if swizzled else grid_scales)(scale, encoding, view.parts, grid)
    second = fields.get("per_tensor_scale")
    tensor_scale = TensorScale(second) if isinstance(second, Array) else None
    copy = stored_copy(
        fmt, view, code_rows(codes, view.parts, rows), scales, tensor_scale, columnwise
    )
    return quantized_tensor(name, shape, view, copy)


def _dtype_name(value: object) -> str:
    return value.name if isinstance(value, Global) else str(table(value).get("_data"))
