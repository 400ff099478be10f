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
#: What a wrapper or a wrong renaming leaves in a name, which no architecture has.
_MISNAMED = re.compile(
    r"^(module|base_model)\.|(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|base_layer)\."
    r"|^(vision_model|vision_tower|visual|audio_tower)\.(?=(model\.)?(language_model|lm_head|embed_tokens)\.)"
    r"|(?<=language_model\.)language_model\."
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
        elif found := _MISNAMED.search(tensor.name.removeprefix(modules.prefix)):
            message = (
                f"the architecture has no `{found[0].strip('.')}` there, so engines stop at this "
                "name or leave its layer unloaded. Rename it, and any pattern for it in the "
                "configuration."
            )
            yield Finding("stray-tensor", "error", tensor.name, message)
