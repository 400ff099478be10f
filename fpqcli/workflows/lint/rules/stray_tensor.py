"""The file holds a tensor that no loader has a place for, such as a quantizer's own buffer."""

import re
from collections.abc import Iterator

from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules

_OF_QUANTIZER = re.compile(
    r"\.(weight|input|output|[qkv]_bmm|softmax)_(quantizer|observer|fake_quant)\."
    r"|\.activation_post_process\."
)
#: What a quantized linear layer may hold besides its scales.
_KNOWN = re.compile(r"bias|svdquant_lora_[ab]|.*scales?(_2|_inv)?")


def stray_tensors(modules: Modules) -> Iterator[Finding]:
    """Reports each such tensor of a checkpoint that is meant for serving engines."""
    if not modules.served_as:
        return
    layers = {module_of(t.name) for t in modules.quantized if t.name.endswith(".weight")}
    for tensor in modules.tensors:
        owner, _, member = tensor.name.rpartition(".")
        is_unknown = tensor.kind == "plain" and owner in layers and not _KNOWN.fullmatch(member)
        if is_unknown or (not tensor.copies and _OF_QUANTIZER.search(tensor.name)):
            message = (
                "engines have no parameter of this name, and stop when they meet it. Remove it, "
                "or export again with the quantizer's state left out."
            )
            yield Finding("stray-tensor", "error", tensor.name, message)
