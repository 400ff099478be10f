"""Says which engines load the checkpoint that is about to be written, and why the others do not."""

from collections.abc import Iterator, Sequence

from fpqcli.checkpoints.tensors import architectures, model_config
from fpqcli.engines import ENGINES, roles
from fpqcli.engines.loading import expert_problem, loading_notes
from fpqcli.engines.never_quantized import is_plain_tower
from fpqcli.engines.refusals import Use, refusals, shared_expert_refusals
from fpqcli.errors import FpqError
from fpqcli.families import family_of
from fpqcli.findings import Finding
from fpqcli.quantizing.manifest import Manifest
from fpqcli.results.rows import Row


def engine_verdicts(
    manifest: Manifest, required: Sequence[str], findings: list[Finding]
) -> list[Row]:
    """A row for each engine. Raises if one of the `required` would not load the result.

    `loads` is true only with evidence for the architecture and the scheme. None is "not known".
    """
    reasons = {engine: list(dict.fromkeys(_reasons(manifest, engine))) for engine in ENGINES}
    if problems := [reason for engine in required for reason in reasons[engine]]:
        advice = "Choose another format, or leave out that --engine."
        if any("weight-only" in problem for problem in problems):
            advice = "Pass --calibrate to quantize the inputs too, or leave out that --engine."
        raise FpqError(f"{'; '.join(problems)}. {advice}")
    if manifest.groups and (not required or "transformers" in required):
        if about_experts := [reason for reason in reasons["transformers"] if "experts" in reason]:
            message = f"{about_experts[0]}. Load it in an engine."
            findings.append(Finding("experts-need-engine", "warning", None, message))
        findings += loading_notes(manifest.checkpoint, next(iter(manifest.groups)).dtype)
    rows = [
        {
            "engine": name,
            "loads": False if why else _is_known(manifest, name) or None,
            "reasons": why,
        }
        for name, why in reasons.items()
    ]
    for row in (row for row in rows if row["engine"] in required and row["loads"] is None):
        message = (
            f"it is not known whether {ENGINES[str(row['engine'])]} loads this architecture in "
            "this scheme. Try it."
        )
        findings.append(Finding("engine-unknown", "warning", None, message))
    return rows


def _widths(manifest: Manifest) -> set[str]:
    return {f"fp{group.named.element.bits}" for group in manifest.assignment.groups}


def _is_known(manifest: Manifest, engine: str) -> bool:
    """The evidence is for whole causal language models, with their usual layers quantized."""
    kind, names = architectures(manifest.checkpoint), [tensor.name for tensor in manifest.groups]
    known = family_of(str(model_config(manifest.checkpoint).get("model_type"))).loaded_by
    if not ("ForCausalLM" in kind or "LMHead" in kind) or any(map(roles.is_embedding, names)):
        return False
    if engine != "transformers" and any(roles.is_head(n) or roles.is_router(n) for n in names):
        return False
    # Only the engines whose loaders are tested have been given plain FP8 beside FP4.
    has_fp8 = any(group.named.family == "fp8" for group in manifest.assignment.groups)
    if has_fp8 and engine in ("sglang", "trtllm"):
        return False
    return all(engine in known or f"{engine}:{width}" in known for width in _widths(manifest))


def _reasons(manifest: Manifest, engine: str) -> Iterator[str]:
    if not (groups := manifest.assignment.groups):
        return
    config, label = model_config(manifest.checkpoint), ENGINES[engine]
    if "_class_name" in config and "model_type" not in config:
        yield f"{label} is not for a model of diffusers, which itself refuses this layout"
        return
    refused = family_of(str(config.get("model_type"))).refused_by
    for width in sorted(w for w in _widths(manifest) if {engine, f"{engine}:{w}"} & {*refused}):
        yield f"{label} cannot run this architecture in {width.upper()}"
    model, method = manifest.checkpoint.family, groups[0].target.method
    is_mixed = len({(group.named.family, group.scheme.activations) for group in groups}) > 1
    uses = dict.fromkeys(
        Use(
            method,
            g.named.family,
            not g.scheme.activations,
            roles.layer_kind(first.name),
            is_mixed,
            model,
            False,
            first.view.matrix[1] % 64 == 0,
        )
        for g in groups
        for first in g.tensors[:1]
    )
    for use in uses:
        yield from refusals(engine, use)
    formats, tensors = (
        {t: group.named for t, group in manifest.groups.items()},
        manifest.assignment.layers.checkpoint.tensors,
    )
    families = {t.name: formats[t].family if t in formats else None for t in tensors}
    yield from (reason for reason, _ in shared_expert_refusals(engine, method, model, families))
    if engine == "transformers" and method == "compressed-tensors":
        yield from filter(None, [expert_problem(manifest.checkpoint, formats)])
    is_fp8 = all(use.family == "fp8" for use in uses)
    if (
        engine == "llama.cpp"
        and is_fp8
        and len(manifest.config["quantization_config"]["config_groups"]) > 1
    ):
        yield "llama.cpp converts several FP8 schemes only beside NVFP4"
    takes_routers = engine == "vllm" and model.may_quantize_routers
    has_experts = any(roles.expert_block(t.name) for t in tensors)
    for name in (group.tensors[0].name for group in groups):
        if (
            has_experts
            and roles.is_router(name)
            and not (takes_routers or roles.expert_block(name))
        ):
            yield f"{label} builds routers in high precision"
        if engine in ("vllm", "sglang") and is_plain_tower(name, model, method):
            yield f"{label} builds this model's towers in high precision"
