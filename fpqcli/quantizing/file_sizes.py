"""A bound on the weight files that `fpq quantize` writes, a layer at a time."""

from collections.abc import Collection

from fpq_kernels.internal import parse_format
from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.checkpoints.writing.header import HeaderEntry, empty_bytes, entry_bytes
from fpqcli.checkpoints.writing.model_folder import METADATA
from fpqcli.measuring.format_sizes import format_size
from fpqcli.quantizing.manifest import most_shards
from fpqcli.quantizing.targets.target import Target, WrittenScheme


class FileSizes:
    """Bounds the bytes that each tensor adds to the written files."""

    def __init__(self, checkpoint: Checkpoint, target: Target, weight_only: bool) -> None:
        self.checkpoint, self.target, self.weight_only = checkpoint, target, weight_only
        # Codes and block scales take less than the original, and two fp32 scales may be added.
        self.most = sum(tensor.nbytes + 8 for tensor in checkpoint.tensors)

    def of(self, tensor: TensorInfo, name: str, columnwise: bool = False) -> int:
        """A layer's bytes with its header entries, and without the padding that an engine adds."""
        if name in BITS:
            return self._copied(tensor)
        fmt, matrix = parse_format(name), tensor.view.matrix
        writable = self.target.can_hold(fmt) and not columnwise
        # What cannot be written is taken to need as many arrays as any format does.
        scheme = WrittenScheme(fmt if writable else parse_format("nvfp4"), not self.weight_only)
        entries = list(filter(None, self.target.arrays_of(tensor.name, matrix, scheme)))
        header = sum(entry_bytes(entry, self.most) for entry in entries)
        if writable:
            return header + sum(entry.nbytes for entry in entries)
        size = format_size(fmt, matrix, columnwise)
        return header + size.total_bytes - size.padding_bytes

    def besides(self, planned: Collection[TensorInfo]) -> int:
        """The bytes of everything but the planned layers."""
        kept = sum(self._copied(t) for t in self.checkpoint.tensors if t not in planned)
        return kept + most_shards(self.checkpoint, self.most) * empty_bytes(METADATA)

    def _copied(self, tensor: TensorInfo) -> int:
        entry = HeaderEntry(tensor.name, tensor.dtype, tensor.shape or ())
        return tensor.nbytes + entry_bytes(entry, self.most)
