"""Finds the tensors in the inert form of a torch.save pickle."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.checkpoints.containers import limits
from fpqcli.checkpoints.containers.archive import (
    Array,
    Foreign,
    Loader,
    Shape,
    check_count,
    check_name,
    checked_shape,
    is_count,
)
from fpqcli.checkpoints.containers.dtypes import BITS, item_type
from fpqcli.checkpoints.containers.files import File
from fpqcli.checkpoints.containers.pickles import Global, Persistent, PickledCall, sizes
from fpqcli.errors import DamagedError, LimitError

STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
    "ComplexDoubleStorage": "complex128",
}
#: torch counts these in bytes, two elements to each.
_PAIRS = {"float4_e2m1fn_x2": "float4_e2m1fn"}
#: Where a pickled nn.Module keeps its members. They add nothing to a name.
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
#: The fields in which a DTensor, or a hybrid of Transformer Engine, holds another special tensor.
_INNER = ("_local_tensor", "_rowwise_storage", "_columnwise_storage", 0, 1)
#: A DTensor may hold a hybrid, which holds quantized tensors.
_MAX_WRAPPERS = 2

#: Takes a storage's key, and returns its size in bytes and its loader.
Storages = Callable[[str], tuple[int, Loader]]


class TensorFinder:
    """Walks a parsed pickle, and collects its tensors in `entries`."""

    def __init__(self, file: File, storages: Storages) -> None:
        self.file, self.storages = file, storages
        self.entries: dict[str, Array | Foreign] = {}
        self.seen: set[int] = set()
        self.wrappers = 0

    def find(self, node: Any, name: str = "", depth: int = 0, joint: str = "/") -> None:
        """Adds every tensor under `node`, named by its nested keys joined with "/".

        Each container is entered only once, so a pickle with a cycle cannot loop.
        """
        if not isinstance(node, dict | list | tuple | PickledCall):
            return
        if depth > limits.NESTING:
            raise LimitError(self.file, "the depth of nesting", limits.NESTING)
        if (tensor := self.tensor(node, name, depth)) is not None:
            check_name(self.file, name)
            check_count(self.file, len(self.entries) + 1)
            while name in self.entries:  # as for the keys 1 and "1"
                name += "'"
            self.entries[name] = tensor
            return
        if id(node) in self.seen:
            return
        self.seen.add(id(node))
        for key, child in _children(node):
            if isinstance(node, PickledCall) and key in _MODULE_TABLES:
                self.find(child, name, depth + 1, ".")
            elif isinstance(child, dict | list | tuple | PickledCall):
                label = _label(key)[: limits.NAME_LENGTH + 1]
                self.find(child, f"{name}{joint}{label}" if name else label, depth + 1)

    def tensor(self, node: Any, name: str, depth: int) -> Array | Foreign | None:
        """Returns the tensor that `node` would rebuild, or None if it is not a tensor."""
        if not isinstance(node, PickledCall):
            return None
        if depth > limits.NESTING:
            raise LimitError(self.file, "the depth of nesting", limits.NESTING)
        function, args = _callee(node), node.args
        if function is None:
            return None
        if function.module.startswith("transformer_engine"):
            if "_in_reduce_ex" in function.name:
                return self._foreign(function.module, None, enumerate(args), name)
            if function.name.endswith("TensorStorage"):
                return self._foreign(function.module, None, node.attributes.items(), name)
        if not (function.module.startswith("torch") and function.name.startswith("_rebuild_")):
            return None
        match function.name, args:
            case "_rebuild_tensor" | "_rebuild_tensor_v2" | "_rebuild_tensor_v3", _:
                return self._strided(function.name, args, name)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (inner, *_):
                return self.tensor(inner, name, depth + 1)
            case "_rebuild_from_type_v2", (
                Global() as inner,
                Global() as cls,
                tuple() as rest,
                state,
            ):
                if inner.name != "_rebuild_wrapper_subclass" or len(rest) < 3:
                    return self.tensor(PickledCall(inner, rest), name, depth + 1)
                shape = checked_shape(self.file, name, sizes(rest[2]))
                fields = PickledCall(None, (), state).attributes.items()
                return self._foreign(f"{cls.module}.{cls.name}", shape, fields, name)
        parts = [part for arg in args for part in (arg if isinstance(arg, tuple) else [arg])]
        return self._foreign(f"torch {function.name[9:]}", None, enumerate(parts), name)

    def _foreign(
        self, kind: str, shape: Shape | None, fields: Iterable[tuple[Any, Any]], name: str
    ) -> Foreign:
        """Tensors among the fields become entries, and the rest stay inert."""
        converted = {key: self._field(key, value, name) for key, value in fields}
        nbytes = sum(v.nbytes for v in converted.values() if isinstance(v, Array | Foreign))
        return Foreign(kind, shape, nbytes, converted)

    def _field(self, key: Any, value: Any, name: str) -> Any:
        if not isinstance(value, PickledCall):
            return value
        if value.name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._strided(value.name, value.args, name)
        if key not in _INNER or self.wrappers == _MAX_WRAPPERS:
            return value
        self.wrappers += 1
        inner = self.tensor(value, name, 0)
        self.wrappers -= 1
        return inner or value

    def _strided(self, rebuild: str, args: tuple[Any, ...], name: str) -> Array | Foreign:
        file = self.file
        match args:
            case (
                Persistent(("storage", Global() as cls, str(key), *_)),
                offset,
                size,
                step,
                *rest,
            ):
                shape = checked_shape(file, name, sizes(size))
                strides = checked_shape(file, name, step)
            case _:
                raise DamagedError(file, f"the record of tensor {name!r} is malformed")
        if not is_count(offset) or len(strides) != len(shape):
            raise DamagedError(file, f"the offset or strides of {name!r} are malformed")
        nbytes, data = self.storages(key)
        typed = rebuild.endswith("v3") and len(rest) > 2 and isinstance(rest[2], Global)
        dtype = rest[2].name if typed else STORAGE_DTYPES.get(cls.name, cls.name)
        item = "uint8" if dtype in _PAIRS else dtype
        if BITS.get(item, 0) < 8:
            return Foreign(f"dtype {dtype}", shape, nbytes)
        if rest and isinstance(rest[-1], dict) and rest[-1].get("neg"):
            return Foreign("a negated view", shape, nbytes)

        numel = math.prod(shape)
        span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        if numel and (offset + span) * BITS[item] // 8 > nbytes:
            raise DamagedError(file, f"tensor {name!r} reaches past the end of its storage")
        if numel > max(span, limits.REPEATED_ELEMENTS):
            raise LimitError(
                file, f"the size of the expanded view {name!r}", limits.REPEATED_ELEMENTS
            )
        load = partial(_view, data, item, offset, shape, strides)
        transposed = len(shape) > 1 and min(shape[-2:]) > 1 and strides[-2] < strides[-1]
        if dtype not in _PAIRS:
            return Array(dtype, shape, load, transposed)
        if transposed:
            return Foreign(f"a transposed {dtype} view", shape, numel)
        return Array(_PAIRS[dtype], (*shape[:-1], 2 * (shape[-1] if shape else 1)), load)


def _view(data: Loader, dtype: str, offset: int, shape: Shape, strides: Shape) -> NDArray[Any]:
    item = item_type(dtype)
    if 0 in shape:
        return np.empty(shape, item)
    steps = [
        stride * item.itemsize if n > 1 else 0 for n, stride in zip(shape, strides, strict=True)
    ]
    return np.ndarray(shape, item, data(), offset * item.itemsize, steps)


def _callee(node: PickledCall) -> Global | None:
    match node.function:
        case Global():
            return node.function
        case PickledCall(Global(name="getattr"), (Global(module), "_make_in_reduce_ex")):
            return Global(module, "_make_in_reduce_ex")
    return None


def _children(
    node: dict[Any, Any] | list[Any] | tuple[Any, ...] | PickledCall,
) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if not isinstance(node, PickledCall):
        return enumerate(node)
    positional = enumerate((*node.args, *node.appended))
    return [*node.items.items(), *node.attributes.items(), *positional]


def _label(key: Any) -> str:
    if isinstance(key, tuple):
        return ",".join(map(_label, key))
    printable = isinstance(key, str | float | None) or (isinstance(key, int) and abs(key) < 2**64)
    return str(key) if printable else "?"
