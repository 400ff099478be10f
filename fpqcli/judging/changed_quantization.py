"""Two exports declare different schemes, so engines run the same bytes in different ways."""

from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.engines.declarations import Declaration
from fpqcli.engines.matching import Matcher
from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules, modules_of
from fpqcli.judging.review import Review
from fpqcli.settings.rules import SETTING, Selection

_NAME = f"{SETTING}quantization_config"


def changed_quantization(new: Checkpoint, old: Checkpoint, selection: Selection) -> Review:
    """Compares what the two configurations mean for each layer, however they spell it."""
    review, by_prefix = Review(), {modules.prefix: modules for modules in modules_of(old)}
    for ours in modules_of(new):
        theirs = by_prefix.get(ours.prefix)
        if not (theirs and selection.covers(_NAME) and (ours.declarations or theirs.declarations)):
            continue
        a, b = ours.served_as, theirs.served_as
        if a and b and a.method == b.method:
            problem = _first_difference(ours, a, b)
        elif all(
            side.archive.configs.get("config.json") and side.quantized for side in (ours, theirs)
        ) and not (ours.declarations and theirs.declarations):
            problem = "only one of the two has it, so engines take the other's codes for weights"
        else:
            problem = None
            if ours.declarations != theirs.declarations:
                review.not_checked.append("how engines quantize the inputs of each")
        if problem:
            review.findings.append(Finding("changed-setting", "error", _NAME, f"{problem}."))
    return review


def _first_difference(modules: Modules, ours: Declaration, theirs: Declaration) -> str | None:
    if ours.kv_cache != theirs.kv_cache:
        kinds = (side.kv_cache or "unquantized" for side in (theirs, ours))
        return "the KV cache is {} in A, and {} in B".format(*kinds)
    if (ours.status, ours.transforms) != (theirs.status, theirs.transforms):
        return "they differ in quantization_status or transform_config"
    for fault in sorted({*ours.faults} ^ {*theirs.faults}):
        return f"only {'AB'[fault in ours.faults]} declares {fault}"
    matchers = [Matcher(side, modules.fusions) for side in (theirs, ours)]
    for tensor in modules.quantized:
        module = module_of(tensor.name).removeprefix(modules.prefix)
        a, b = (None if m.exclusion(module).engines else m.scheme(module) for m in matchers)
        if a != b:
            words = (
                f"{s.name} with {s.inputs or 'unquantized'} inputs" if s else "unquantized"
                for s in (a, b)
            )
            return "A declares {} as {}, and B as {}".format(module, *words)
    return None
