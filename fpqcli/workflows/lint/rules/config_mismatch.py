"""The tensors are not what the configuration says, so engines refuse or misread them."""

import math
import re
from collections.abc import Iterator, Sequence

from fpq_kernels.internal import Pair, ceil_div
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.numbering import kin
from fpqcli.checkpoints.scale_names import kv_scale_of
from fpqcli.checkpoints.tensors import TensorInfo, conv1d_weights
from fpqcli.engines import ENGINES
from fpqcli.engines.declarations import CLASS, Declaration, DeclaredScheme
from fpqcli.engines.matching import Exclusion, Matcher
from fpqcli.engines.never_quantized import is_plain_tower, never_quantized
from fpqcli.engines.roles import is_embedding, is_head, is_linear_weight, is_router
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules
from fpqcli.workflows.lint.rules.missing_scale import missing_input_scale

#: The last words of modules that are linear layers. Another matrix may be a table of any kind.
_LINEAR = re.compile(
    r"(^|\.)(\w*(proj|linear|dense|qkv|fc)\w*|w[0-9]+|w(q|k|v|o|kv)(_\w+)?|to_\w+|query|key|value"
    r"|(mlp|proj|net|to_out)\.[0-9]+)$"
)
_ROUTER_OF_EXPERTS = re.compile(r"(mlp|feed_forward)\.gate$")
#: Their files describe themselves.
_NEED_NO_CONFIG = ("torchao", "gguf", "transformer-engine", "comfyui", "ollama")


def config_mismatches(modules: Modules, engines: Sequence[str]) -> Iterator[Finding]:
    """Compares each layer with each configuration that describes the checkpoint.

    A spelling that any engine honours is enough, unless it is one of `engines` that does not.
    """
    seen = set()
    for declaration in modules.declarations:
        if isinstance(declaration, str):
            message = f"the configuration ({declaration}) does not say, in a way that fpq reads, "
            yield Finding("unchecked", "info", None, f"{message}which layers are quantized.")
            continue
        for finding in _mismatches(modules, Matcher(declaration, modules.fusions), engines):
            # ModelOpt says everything twice.
            words = (declaration.source, declaration.exclusion_key)
            gist = finding.message.replace(words[0], "").replace(f"`{words[1]}`", "")
            if (finding.name, gist) not in seen:
                seen.add((finding.name, gist))
                yield finding
    if modules.declarations or all(t.producer in _NEED_NO_CONFIG for t in modules.quantized):
        return
    if "model_type" in modules.archive.configs.get("config.json", {}):
        message = (
            f"{modules.prefix}config.json says nothing of quantization, so engines will take the "
            "codes for weights. Restore its quantization_config."
        )
        yield Finding("config-mismatch", "error", None, message)
    else:
        message = "there is no quantization config to hold the tensors to."
        yield Finding("unchecked", "info", None, message)


def _mismatches(modules: Modules, matcher: Matcher, engines: Sequence[str]) -> Iterator[Finding]:
    declared = matcher.declared
    engines = [engine for engine in engines if engine in matcher.readers]
    classes = [text for text in declared.excluded if CLASS.fullmatch(text)]
    conv1d = conv1d_weights(modules.tensors)
    need_inputs: dict[DeclaredScheme, list[tuple[str, TensorInfo]]] = {}
    for module, tensor in modules.weights.items():
        bare = module.removeprefix(modules.prefix)
        exclusion, scheme = matcher.exclusion(bare), matcher.scheme(bare)
        if tensor.copies:
            is_fp8 = tensor.copies[0].format.element.bits == 8
            if declared.beside_fp8 and is_fp8 and (exclusion.engines or not scheme):
                continue
            packed = f"{bare}.weight_packed" in modules.archive.entries
            found = _about_exclusion(tensor, matcher, exclusion, engines)
            for engine in (None, *engines):
                seen_as = matcher.scheme(bare, engine)
                if not found and (problem := _about_quantized(tensor, declared, seen_as, packed)):
                    where = f"in {ENGINES[engine]}, " if engine else ""
                    found = Finding("config-mismatch", "error", tensor.name, where + problem)
            if found:
                yield found
            elif scheme and scheme.needs_input_scale:
                need_inputs.setdefault(scheme, []).append((module, tensor))
        elif scheme and _is_plain_matrix(tensor) and tensor not in conv1d:
            deaf = [engine for engine in engines if engine not in exclusion.engines]
            if deaf or not exclusion.engines:
                yield from _about_plain(modules, module, matcher, deaf, bool(classes))

    for scheme, group in need_inputs.items():
        have = modules.with_input_scale | modules.out_of_reach
        lacking = [tensor for module, tensor in group if module not in have]
        why = f"{declared.source} says {scheme.name} with calibrated inputs"
        if len(lacking) == len(group):
            message = f"{why}, but no such layer has an input scale. Calibrate, or declare it "
            yield Finding("config-mismatch", "error", None, f"{message}weight-only.")
        else:
            yield from (missing_input_scale(tensor, why) for tensor in lacking)
    yield from _about_patterns(modules, matcher, classes)
    for fault in declared.faults if modules.quantized else ():
        message = f"{declared.source} declares {fault}, which engines refuse or run wrongly."
        yield Finding("config-mismatch", "error", None, f"{message} Correct the configuration.")
    if declared.status != "compressed" and any("_packed" in n for n in modules.archive.entries):
        message = (
            f"{declared.source} has the quantization_status {declared.status!r}, so transformers "
            "leaves packed weights unread. Set it to 'compressed'."
        )
        is_error = not engines or "transformers" in engines
        yield Finding("config-mismatch", "error" if is_error else "warning", None, message)
    if declared.has_kv_scales and not any(map(kv_scale_of, modules.archive.entries)):
        message = (
            f"{declared.source} declares a quantized KV cache, but the file has no k_scale or "
            "v_scale, so engines take them as 1. Calibrate them, unless that is intended."
        )
        yield Finding("missing-scale", "warning", None, message)


def _about_exclusion(
    tensor: TensorInfo, matcher: Matcher, exclusion: Exclusion, engines: Sequence[str]
) -> Finding | None:
    """One engine's odd reading of a pattern only warns, unless that engine was asked for."""
    if not exclusion.engines:
        return None
    fmt, declared = tensor.copies[0].format, matcher.declared
    is_usual = 2 * len(exclusion.engines) >= len(matcher.readers)
    where = "" if is_usual else f", as {ENGINES[exclusion.engines[0]]} reads it"
    message = (
        f"it is {fmt}, but {declared.source} excludes it{where}. Take it out of "
        f"`{declared.exclusion_key}`."
    )
    is_error = is_usual or not set(engines).isdisjoint(exclusion.engines)
    return Finding("config-mismatch", "error" if is_error else "warning", tensor.name, message)


def _about_quantized(
    tensor: TensorInfo, declared: Declaration, scheme: DeclaredScheme | None, packed: bool
) -> str | None:
    fmt, source = tensor.copies[0].format, declared.source
    if declared.by_class.keys() - {"Embedding"} and scheme is declared.default:
        return None  # it may be of one of those classes
    if scheme is None:
        return f"it is {fmt}, but {source} gives it no scheme. Add it." * declared.exhaustive
    if scheme.families and fmt.family not in scheme.families:
        return f"it is {fmt}, but {source} says {scheme.name}. Correct the configuration."
    if scheme.block and fmt.block_cols != scheme.block:
        blocks = f"its scales fit blocks of {fmt.block_cols or 'whole rows'}"
        return f"{blocks}, but {source} says {scheme.block}. Correct the configuration."
    if scheme.tile and not _has_tiles(tensor, scheme.tile):
        height, width = scheme.tile
        tile = f"{height}x{width}" if width else "row" if height else "tensor"
        return f"it is {fmt}, but {source} says a scale for each {tile}. Correct the configuration."
    if fmt.element.bits == 4 and declared.packed is (not packed):
        names = ("`weight`", "`weight_packed`")
        problem = f"its codes are in {names[packed]}, but {source} is for {names[not packed]}"
        return f"{problem}. Use the configuration of the exporter that wrote it."
    return None


def _has_tiles(tensor: TensorInfo, tile: Pair) -> bool:
    """By the number of scales, since a small matrix fits several descriptions."""
    copy, (parts, matrix) = tensor.copies[0], tensor.view
    if copy.format.scale_bytes == 1 or copy.columnwise or copy.scales.array is None:
        return True
    count = math.prod(ceil_div(n, side or n) for n, side in zip(matrix, tile, strict=True))
    return copy.scales.array.numel in (count, count * parts)


def _about_plain(
    modules: Modules, module: str, matcher: Matcher, deaf: Sequence[str], excludes_classes: bool
) -> Iterator[Finding]:
    """`deaf` are the engines that were asked for and do not take it as excluded."""
    tensor, declared, bare = (
        modules.weights[module],
        matcher.declared,
        module.removeprefix(modules.prefix),
    )
    scheme, model = matcher.scheme(bare), modules.family
    assert scheme is not None
    # transformers converts every nn.Linear, where the others build some without the settings.
    by_class = "transformers" in deaf and declared.method == "compressed-tensors"
    is_fp8 = any("fp8" in family for family in scheme.families)
    spared = never_quantized(bare, model, is_fp8) or is_plain_tower(bare, model, declared.method)
    is_for_vllm = "vllm" in (deaf or matcher.readers) and model.may_quantize_routers
    is_built_quantized = is_for_vllm and _ROUTER_OF_EXPERTS.search(bare) is not None
    if (spared or (is_router(bare) and not is_built_quantized)) and not by_class:
        return
    sure = True
    if scheme is declared.default:
        if is_embedding(bare) or (is_head(bare) and declared.method == "fp8"):
            return
        is_linear = (
            _LINEAR.search(bare) or f"{bare}.bias" in modules.archive.entries or is_head(bare)
        )
        is_like_others = kin(module) in modules.quantized_kin or is_built_quantized
        sure = is_like_others or bool(is_linear and is_linear_weight(f"{bare}.weight"))
        if declared.method == "fp8" and not sure:
            return  # DeepSeek's own configurations exclude nothing.
        sure = sure and not excludes_classes
    key, meant_by = declared.exclusion_key, matcher.exclusion(bare).meant_by
    remedy = f"Add it to `{key}`" if key and scheme is declared.default else "Correct that"
    if meant_by:
        who = " and ".join(ENGINES[engine] for engine in deaf)
        misread = f"{who} will not read" if who else "No engine reads"
        remedy = f"{misread} {meant_by!r} as covering it. Name it in full in `{key}`"
    doubt = "" if sure else " if it is a linear layer"
    message = (
        f"it is {tensor.dtype}, but {declared.source} says {scheme.name} for it{doubt}. "
        f"{remedy}, or quantize it."
    )
    yield Finding("config-mismatch", "error" if sure else "warning", tensor.name, message)


def _about_patterns(modules: Modules, matcher: Matcher, classes: list[str]) -> Iterator[Finding]:
    declared, invalid = matcher.declared, matcher.intended.invalid
    source = declared.source
    for text in (*invalid, *(text for names, _ in declared.named for text in names.invalid)):
        message = f"{source} has {text!r}, which is no regular expression. Correct it."
        yield Finding("config-mismatch", "error", None, message)
    for text in (*classes, *sorted(declared.by_class.keys() - {"Embedding"})):
        message = f"{source} names the class {text}, and a file does not say which layers it is."
        yield Finding("unchecked", "info", None, message)
    if modules.out_of_reach:
        return
    # A head that is tied to the embedding is in no file.
    matcher.exclusion("lm_head")
    for text in matcher.idle:
        if text not in (*classes, *invalid):
            message = f"{source} excludes {text!r}, which matches no layer. Check its spelling."
            yield Finding("config-mismatch", "warning", None, message)


def _is_plain_matrix(tensor: TensorInfo) -> bool:
    if tensor.kind != "plain" or tensor.dtype not in HIGH_PRECISION:
        return False
    if len(tensor.shape or ()) == 3:
        return tensor.name.endswith(("_proj", "_proj.weight", "put_linear.weight"))
    return len(tensor.shape or ()) == 2 and tensor.name.endswith(".weight")
