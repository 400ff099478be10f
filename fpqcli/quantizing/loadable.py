"""Says which engines load the checkpoint that is about to be written, and why the others do not."""

from collections.abc import Iterator, Sequence

from fpqcli.engines import ENGINES, roles
from fpqcli.engines.loading import expert_problem, loading_notes
from fpqcli.engines.never_quantized import is_plain_tower
from fpqcli.engines.refusals import Use, refusals
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.quantizing.manifest import Manifest
from fpqcli.results.rows import Row


def engine_verdicts(
    manifest: Manifest, required: Sequence[str], findings: list[Finding]
) -> list[Row]:
    """A row for each engine. Raises if one of the `required` would not load the result."""
    reasons = {engine: list(dict.fromkeys(_reasons(manifest, engine))) for engine in ENGINES}
    if problems := [reason for engine in required for reason in reasons[engine]]:
        advice = "Choose another format, or leave out that --engine."
        if any("weight-only" in problem for problem in problems):
            advice = "Pass --dump to quantize the inputs too, or leave out that --engine."
        raise FpqError(f"{'; '.join(problems)}. {advice}")
    if manifest.groups and (not required or "transformers" in required):
        if about_experts := [reason for reason in reasons["transformers"] if "experts" in reason]:
            message = f"{about_experts[0]}. Load it in an engine."
            findings.append(Finding("experts-need-engine", "warning", None, message))
        findings += loading_notes(manifest.checkpoint, next(iter(manifest.groups)).dtype)
    return [{"engine": name, "loads": not why, "reasons": why} for name, why in reasons.items()]


def _reasons(manifest: Manifest, engine: str) -> Iterator[str]:
    if not (groups := manifest.assignment.groups):
        return
    model, method = manifest.checkpoint.family, groups[0].target.method
    schemes = {(group.named.family, not group.scheme.activations) for group in groups}
    layers = dict.fromkeys(
        (roles.layer_kind(g.tensors[0].name), g.named.family, g.scheme.activations) for g in groups
    )
    for kind, family, activations in layers:
        use = Use(method, family, not activations, kind, len(schemes) > 1, model.stacks)
        yield from refusals(engine, use)
    if engine == "transformers" and method == "compressed-tensors":
        formats = {tensor: group.named for tensor, group in manifest.groups.items()}
        yield from filter(None, [expert_problem(manifest.checkpoint, formats)])
    takes_routers = engine == "vllm" and model.may_quantize_routers
    has_experts = any(
        roles.expert_block(t.name) for t in manifest.assignment.layers.checkpoint.tensors
    )
    for name in (group.tensors[0].name for group in groups):
        if (
            has_experts
            and roles.is_router(name)
            and not (takes_routers or roles.expert_block(name))
        ):
            yield f"{ENGINES[engine]} builds routers in high precision"
        if engine in ("vllm", "sglang") and is_plain_tower(name, model, method):
            yield f"{ENGINES[engine]} builds this model's towers in high precision"
