"""An engine that `--engine` names refuses a scheme of the checkpoint, or runs it wrongly."""

from collections.abc import Iterator, Sequence

from fpqcli.checkpoints.row_orders import STACK_NAMES
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines import ENGINES
from fpqcli.engines.matching import Matcher
from fpqcli.engines.refusals import Use, cache_refusals, refusals, shared_expert_refusals
from fpqcli.engines.roles import layer_kind, module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.results.rows import grouped


def engine_refusals(modules: Modules, engines: Sequence[str]) -> Iterator[Finding]:
    """Reports each reason once, at the first layer that it applies to."""
    if not (engines and modules.quantized):
        return
    if modules.archive.container == "gguf":
        engines = [engine for engine in engines if engine != "llama.cpp"]  # It is that one's own.
    if engines and not modules.served_as:
        names = " and ".join(ENGINES[engine] for engine in engines)
        message = f"it has no configuration of a kind that fpq knows {names} to load."
        yield Finding("engine-refusal", "error", None, message)
    if not (declared := modules.served_as):
        return
    matcher, stacks = Matcher(declared, modules.fusions), modules.family.stacks
    families = {tensor.name: tensor.copies[0].format.family for tensor in modules.quantized}
    is_mixed = len(set(families.values())) > 1

    def use_of(tensor: TensorInfo) -> Use:
        scheme = matcher.scheme(module_of(tensor.name).removeprefix(modules.prefix))
        how = bool(scheme and scheme.weight_only), layer_kind(tensor.name), is_mixed, modules.family
        return Use(
            declared.method,
            families[tensor.name],
            *how,
            tensor.view.parts > 1,
            tensor.view.matrix[1] % 64 == 0,
        )

    reasons: dict[str, str | None] = {}
    for use, tensors in grouped(modules.quantized, use_of).items():
        for reason in (reason for engine in engines for reason in refusals(engine, use)):
            reasons.setdefault(reason, tensors[0].name)
    layers = {tensor.name: families.get(tensor.name) for tensor in modules.tensors}
    for engine in engines:
        reasons |= dict.fromkeys(cache_refusals(engine, declared.kv_scheme))
        reasons |= dict(shared_expert_refusals(engine, declared.method, modules.family, layers))
    wants_split = stacks and stacks.is_always_split and declared.method == "compressed-tensors"
    for tensor in modules.tensors if wants_split and "transformers" in engines else ():
        if tensor.name.endswith(STACK_NAMES[0]):
            reason = "transformers wants this model's experts split, and leaves stacked ones unread"
            reasons.setdefault(reason, tensor.name)
    for reason, name in reasons.items():
        advice = "Export it in another scheme, or serve it with another engine."
        yield Finding("engine-refusal", "error", name, f"{reason}. {advice}")
