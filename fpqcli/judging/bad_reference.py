"""The original is zeros or NaN where the checkpoint has values, so comparing proves nothing."""

from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding


def bad_reference(tensor: TensorInfo, problem: str) -> Finding:
    """The error for a tensor whose original `problem` describes, as in "is all zeros"."""
    message = f"its original {problem}, so it was not compared. Download the reference again."
    return Finding("bad-reference", "error", tensor.name, message)
