"""The rows that describe tensors as they are stored, from their headers alone."""

from collections.abc import Sequence

from fpqcli.checkpoints.stored import Size
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.results.rows import Row, identity, size_keys


def stored_rows(tensors: Sequence[TensorInfo], extra_keys: Sequence[str]) -> list[Row]:
    """A row for each stored copy. A model has few kinds of tensor, each worked out once."""
    known: dict[object, list[Row]] = {}
    rows = []
    for tensor in tensors:
        if (alike := known.get(key := storage_of(tensor))) is None:
            alike = known[key] = _rows(tensor)
        for template in alike:
            rows.append(row := template.copy())
            row["name"] = tensor.name
            for extra in extra_keys:
                row[extra] = getattr(tensor, extra)
    return rows


def storage_of(tensor: TensorInfo) -> object:
    """Equal for tensors that differ only in their names and their values."""
    copies = [(c.format.name, c.columnwise, c.size) for c in tensor.copies] if tensor.copies else ()
    original = tensor.values and tensor.values.dtype
    return (
        tensor.kind,
        tensor.dtype,
        tensor.shape,
        tensor.view,
        tensor.nbytes,
        tensor.producer,
        original,
        *copies,
    )


def _rows(tensor: TensorInfo) -> list[Row]:
    copies = [
        (tensor.dtype, copy.format.name, copy.columnwise, copy.size) for copy in tensor.copies
    ]
    if tensor.values is not None:
        copies.append((tensor.values.dtype, tensor.values.dtype, False, Size(tensor.nbytes)))
    elif tensor.kind == "unsupported":
        copies.append((tensor.dtype, "unsupported", False, Size(tensor.nbytes)))
    return [
        identity(tensor, dtype, name, columnwise, "stored")
        | size_keys(size, tensor.numel)
        | {"producer": tensor.producer}
        for dtype, name, columnwise, size in copies
    ]
