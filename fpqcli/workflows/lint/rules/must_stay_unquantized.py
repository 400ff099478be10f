"""A router, or another layer that engines build in high precision, is quantized."""

from collections.abc import Iterator, Sequence

from fpqcli.engines.never_quantized import never_quantized
from fpqcli.engines.roles import expert_block, is_router, module_of
from fpqcli.findings import Finding, Severity
from fpqcli.judging.modules import Modules


def wrongly_quantized(modules: Modules, engines: Sequence[str]) -> Iterator[Finding]:
    """Reports each such layer of a checkpoint that is meant for serving engines."""
    if not modules.served_as:
        return
    routed = {block.rpartition(".")[0] for m in modules.weights if (block := expert_block(m))}
    for tensor in modules.quantized:
        module = module_of(tensor.name)
        what = never_quantized(module, modules.family, tensor.copies[0].format.element.bits == 8)
        severity: Severity = "error"
        parent = module.rpartition(".")[0]
        # A dense MLP may have a layer named `gate` too.
        is_routing = parent in routed or (bool(routed) and ".router" in module)
        is_routing |= parent.rpartition(".")[0] in routed and not expert_block(module)
        if not what and is_router(module) and is_routing:
            what = "a router"
            if modules.family.may_quantize_routers:
                severity = "warning" if set(engines) == {"vllm"} else "error"
        if what:
            message = (
                f"it is {what}, which engines build in high precision, so they fail on its "
                "scales or misread its codes. Export again with it excluded."
            )
            yield Finding("must-stay-unquantized", severity, tensor.name, message)
