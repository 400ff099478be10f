"""Pairs the tensors of two checkpoints, whatever their layouts call them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fpq_kernels.internal import Backend
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.pairing import Original, Reference
from fpqcli.checkpoints.stored import Stored
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo
from fpqcli.measuring.cases import decoded, own_values
from fpqcli.runtime.read_ahead import FileRange

Side = Original | Stored


@dataclass(eq=False)
class Pair:
    """A tensor and its partner, as a job that `runtime/parallel.py` can hand to a core."""

    tensor: TensorInfo
    #: Whether `tensor` is from B, and so its partner from A.
    is_b: bool
    #: The tensor of its name on the other side. Rearranged experts have none.
    partner: TensorInfo | None
    #: Each way in which the partner's values may be arranged as this tensor's are.
    others: Sequence[Side] = ()
    #: Whether those values are quantized too, even if they had to be decoded to be rearranged.
    is_quantized_twice: bool = False

    def __post_init__(self) -> None:
        arrays = (*self.tensor.arrays, *(self.partner.arrays if self.partner else ()))
        self.extents: Sequence[FileRange] = [array.extent for array in arrays if array.extent]
        self.nbytes, self.elements = self.tensor.file_size.total_bytes, self.tensor.numel
        # Comparing bytes takes one thread, so only processes can divide it among the cores.
        self.is_large = False

    def fingerprint(self) -> object:
        """Describes the work in plain values."""
        return self.tensor.name, self.tensor.shape


def side_of(tensor: TensorInfo) -> Side | None:
    """What a tensor's values are read from, or None if they are not floating-point numbers."""
    if tensor.copies:
        return tensor.copies[0]
    return own_values(tensor) if tensor.dtype in HIGH_PRECISION else None


def pairing_of(a: Checkpoint, b: Checkpoint, backend: Backend[Any]) -> Reference:
    """The side with more quantized tensors leads, since an original can be arranged to fit it."""
    is_b = sum(bool(t.copies) for t in b.tensors) > sum(bool(t.copies) for t in a.tensors)
    lead, other = (b, a) if is_b else (a, b)
    return Reference(lead, other, partial(decoded, backend))


def find_pairs(reference: Reference, is_b: bool) -> Iterator[Pair]:
    """Yields a pair for every tensor, with no partner if it is only on one side.

    `is_b` says whether B is the side that leads.
    """
    lead, other = reference.checkpoint, reference.reference
    by_name, paired = {tensor.name: tensor for tensor in other.tensors}, set()
    for tensor in lead.tensors:
        partner = by_name.get(tensor.name)
        if side_of(tensor) is None:
            pair = Pair(tensor, is_b, partner)
        else:
            partner = partner or reference.index.named(tensor.name) or reference.only
            pair = _with_values(tensor, is_b, partner, reference)
        paired.add(partner)
        yield pair
    for tensor in other.tensors:
        if tensor not in paired and tensor not in reference.used:
            yield Pair(tensor, not is_b, None)


def _with_values(
    tensor: TensorInfo, is_b: bool, partner: TensorInfo | None, reference: Reference
) -> Pair:
    if partner and partner.copies and partner.view == tensor.view:
        if not tensor.copies and (values := own_values(tensor)):
            return Pair(partner, not is_b, tensor, [values])
        alike = [c for c in partner.copies if c.columnwise == tensor.copies[0].columnwise]
        stored = (alike or partner.copies)[0]
        sides = [found if found.how else stored for found in reference.originals(tensor)]
        return Pair(tensor, is_b, partner, sides or [stored], True)
    originals = reference.originals(tensor)
    is_decoded = any(source.copies for source in reference.sources_of(tensor))
    return Pair(tensor, is_b, partner, originals, is_decoded)
