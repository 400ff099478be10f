"""A scale has no quantized weight that uses it, so engines drop it or refuse it."""

from collections.abc import Iterator

from fpqcli.checkpoints.numbering import kin
from fpqcli.checkpoints.scale_names import input_owner, possible_weight_owner, weight_owner
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules

_BYTES = ("uint8", "float8_e8m0fnu", "float8_e4m3fn")


def orphans(modules: Modules) -> Iterator[Finding]:
    """Reports each scale whose weight is absent, is not quantized or does not use it."""
    for tensor in modules.loose:
        module = input_owner(tensor.name) if tensor.kind == "auxiliary" else None
        of_input = module is not None
        module = module or weight_owner(tensor.name) or _owner_by_likeness(modules, tensor)
        if module is None or module in modules.out_of_reach:
            continue
        owner = modules.weights.get(module)
        if owner is None:
            message = "there is no weight for this scale. Restore the weight, or remove the scale."
            yield Finding("orphan-scale", "error", tensor.name, message)
        elif owner.kind == "plain":
            message = (
                f"its weight is plain {owner.dtype}, so engines will drop this scale or refuse "
                "it. Quantize the weight, or remove the scale."
            )
            yield Finding("orphan-scale", "warning" if of_input else "error", tensor.name, message)
        elif owner.copies and not of_input:
            message = f"its {owner.copies[0].format} weight does not use this scale. Remove it."
            yield Finding("orphan-scale", "error", tensor.name, message)


def _owner_by_likeness(modules: Modules, tensor: TensorInfo) -> str | None:
    module = possible_weight_owner(tensor.name)
    if tensor.dtype == "float8_e4m3fn" and len(tensor.shape or ()) == 1:
        return None  # a norm's weight that was cast to FP8, as in FLUX
    if module and (tensor.dtype in _BYTES or kin(module) in modules.quantized_kin):
        return module
    return None
