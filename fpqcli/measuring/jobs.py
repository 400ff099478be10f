"""The work on each tensor as a job that `runtime/parallel.py` can hand to a core or a rank."""

from collections.abc import Sequence

from fpqcli.checkpoints.pairing import Original
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.measuring.cases import Case
from fpqcli.runtime.read_ahead import FileRange

#: Below this many elements, the Python around a kernel call keeps other threads waiting.
_SMALL = 1 << 22


class TensorJob:
    """One tensor with the cases to measure. A tensor with none is only searched for NaN and Inf."""

    __slots__ = ("cases", "elements", "extents", "is_large", "nbytes", "tensor")

    def __init__(self, tensor: TensorInfo, cases: Sequence[Case]) -> None:
        self.tensor, self.cases, arrays, numel = tensor, cases, tensor.arrays, tensor.numel
        for case in cases[:1]:
            if isinstance(case.basis, Original) and tensor.values is not case.basis.array:
                arrays = (*arrays, *filter(None, [case.basis.array]))
        self.extents: Sequence[FileRange] = [array.extent for array in arrays if array.extent]
        self.nbytes = tensor.nbytes + sum(copy.size.total_bytes for copy in tensor.copies)
        self.elements = numel * max(1, len(cases))
        self.is_large = bool(cases) and numel // max(1, tensor.view.parts) >= _SMALL

    def fingerprint(self) -> object:
        """Describes the work in plain values, so that ranks can compare theirs."""
        cases = [(case.label, case.origin, case.amax, case.seed) for case in self.cases]
        return self.tensor.name, self.tensor.shape, cases
