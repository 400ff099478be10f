"""An engine that `--engine` names refuses a scheme of the checkpoint, or runs it wrongly."""

from collections.abc import Iterator, Sequence

from fpqcli.checkpoints.row_orders import STACK_NAMES
from fpqcli.engines import ENGINES
from fpqcli.engines.matching import Matcher
from fpqcli.engines.refusals import Use, refusals
from fpqcli.engines.roles import layer_kind, module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.results.rows import grouped


def engine_refusals(modules: Modules, engines: Sequence[str]) -> Iterator[Finding]:
    """Reports each reason once, at the first layer that it applies to."""
    if not (engines and modules.quantized):
        return
    if not (declared := modules.served_as):
        names = " and ".join(ENGINES[engine] for engine in engines)
        message = f"it has no configuration of a kind that fpq knows {names} to load."
        yield Finding("engine-refusal", "error", None, message)
        return
    matcher, stacks = Matcher(declared, modules.fusions), modules.family.stacks
    is_mixed = len({tensor.copies[0].format.family for tensor in modules.quantized}) > 1

    def use_of(name: str, family: str) -> Use:
        scheme = matcher.scheme(module_of(name).removeprefix(modules.prefix))
        weight_only = bool(scheme and scheme.weight_only)
        return Use(declared.method, family, weight_only, layer_kind(name), is_mixed, stacks)

    uses = grouped(modules.quantized, lambda t: use_of(t.name, t.copies[0].format.family))
    reasons: dict[str, str] = {}
    for use, tensors in uses.items():
        for reason in (reason for engine in engines for reason in refusals(engine, use)):
            reasons.setdefault(reason, tensors[0].name)
    wants_split = stacks and stacks.is_always_split and declared.method == "compressed-tensors"
    for tensor in modules.tensors if wants_split and "transformers" in engines else ():
        if tensor.name.endswith(STACK_NAMES[0]):
            reason = "transformers wants this model's experts split, and leaves stacked ones unread"
            reasons.setdefault(reason, tensor.name)
    for reason, name in reasons.items():
        advice = "Export it in another scheme, or serve it with another engine."
        yield Finding("engine-refusal", "error", name, f"{reason}. {advice}")
