"""The tensors are not what the configuration says, so engines refuse or misread them."""

import math
import re
from collections.abc import Iterator

from fpq_kernels.internal import Pair, ceil_div
from fpqcli.checkpoints.containers.dtypes import HIGH_PRECISION
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.declarations import CLASS, Declaration, DeclaredScheme, declarations
from fpqcli.engines.roles import is_embedding, is_head, is_router
from fpqcli.findings import Finding
from fpqcli.workflows.lint.modules import Modules
from fpqcli.workflows.lint.rules.missing_scale import missing_input_scale
from fpqcli.workflows.lint.scale_names import kin

#: Names that are linear layers in every model. Another matrix may be an embedding or a Conv1D.
_PROJECTION = re.compile(
    r"\.((q|k|v|o|out|gate|up|down|qkv|gate_up|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|fc[12]"
    r"|w[123qkvo]|to_[qkv]|qkv|query|key|value|query_key_value|dense\w*)$"
)
#: Their files describe themselves.
_NEED_NO_CONFIG = ("torchao", "gguf", "transformer-engine", "comfyui")


def config_mismatches(modules: Modules) -> Iterator[Finding]:
    """Compares each layer with each configuration that describes the checkpoint."""
    found = list(declarations(modules.archive))
    seen = set()
    for declaration in found:
        if isinstance(declaration, str):
            message = f"the configuration ({declaration}) does not say, in a way that fpq reads, "
            yield Finding("unchecked", "info", None, f"{message}which layers are quantized.")
            continue
        for finding in _mismatches(modules, declaration):
            # ModelOpt says everything twice.
            words = (declaration.source, declaration.exclusion_key)
            gist = finding.message.replace(words[0], "").replace(f"`{words[1]}`", "")
            if (finding.name, gist) not in seen:
                seen.add((finding.name, gist))
                yield finding
    if found or all(tensor.producer in _NEED_NO_CONFIG for tensor in modules.quantized):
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


def _mismatches(modules: Modules, declared: Declaration) -> Iterator[Finding]:
    source, excluded = declared.source, declared.excluded
    classes = [text for text in excluded.idle if CLASS.fullmatch(text)]
    need_inputs: dict[DeclaredScheme, list[tuple[str, TensorInfo]]] = {}
    for module, tensor in modules.weights.items():
        own = module.removeprefix(modules.prefix)
        is_excluded, scheme = excluded.match(own), declared.scheme(own)
        if tensor.copies:
            packed = f"{own}.weight_packed" in modules.archive.entries
            if problem := _about_quantized(tensor, declared, scheme, is_excluded, packed):
                yield Finding("config-mismatch", "error", tensor.name, problem)
            elif scheme and scheme.needs_input_scale:
                need_inputs.setdefault(scheme, []).append((module, tensor))
        elif scheme and not is_excluded and _is_plain_matrix(tensor):
            yield from _about_plain(modules, module, declared, scheme, bool(classes))

    for scheme, group in need_inputs.items():
        have = modules.with_input_scale | modules.out_of_reach
        lacking = [tensor for module, tensor in group if module not in have]
        why = f"{source} says {scheme.name} with calibrated inputs"
        if len(lacking) == len(group):
            message = f"{why}, but no such layer has an input scale. Calibrate, or declare it "
            yield Finding("config-mismatch", "error", None, f"{message}weight-only.")
        else:
            yield from (missing_input_scale(tensor, why) for tensor in lacking)
    yield from _about_patterns(modules, declared, classes)


def _about_quantized(
    tensor: TensorInfo,
    declared: Declaration,
    scheme: DeclaredScheme | None,
    is_excluded: bool,
    packed: bool,
) -> str | None:
    fmt, source = tensor.copies[0].format, declared.source
    if is_excluded:
        return f"it is {fmt}, but {source} excludes it. Take it out of `{declared.exclusion_key}`."
    if declared.by_class.keys() - {"Embedding"} and scheme is declared.default:
        return None  # it may be of one of those classes
    if scheme is None:
        return f"it is {fmt}, but {source} gives it no scheme. Add it." * declared.exhaustive
    if scheme.families and fmt.name.partition(":")[0] not in scheme.families:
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
    modules: Modules,
    module: str,
    declared: Declaration,
    scheme: DeclaredScheme,
    excludes_classes: bool,
) -> Iterator[Finding]:
    tensor = modules.weights[module]
    sure = True
    if scheme is declared.default and not any(names.match(module) for names, _ in declared.named):
        known = _PROJECTION.search(module) is not None and tensor.view.parts == 1
        sure = known or kin(module) in modules.quantized_kin
        if is_embedding(module) or (declared.known_layers_only and not sure):
            return
        sure = (sure or is_head(module)) and not is_router(module) and not excludes_classes
    key = declared.exclusion_key
    remedy = f"Add it to `{key}`" if key and scheme is declared.default else "Correct that"
    doubt = "" if sure else " if it is a linear layer"
    message = (
        f"it is {tensor.dtype}, but {declared.source} says {scheme.name} for it{doubt}. "
        f"{remedy}, or quantize it."
    )
    yield Finding("config-mismatch", "error" if sure else "warning", tensor.name, message)


def _about_patterns(
    modules: Modules, declared: Declaration, classes: list[str]
) -> Iterator[Finding]:
    source, excluded = declared.source, declared.excluded
    for text in (t for names in (excluded, *(n for n, _ in declared.named)) for t in names.invalid):
        message = f"{source} has {text!r}, which is no regular expression. Correct it."
        yield Finding("config-mismatch", "error", None, message)
    for text in (*classes, *sorted(declared.by_class.keys() - {"Embedding"})):
        message = f"{source} names the class {text}, and a file does not say which layers it is."
        yield Finding("unchecked", "info", None, message)
    if modules.out_of_reach:
        return
    # A head that is tied to the embedding is in no file.
    excluded.match("lm_head")
    for text in excluded.idle:
        if text not in (*classes, *excluded.invalid):
            message = f"{source} excludes {text!r}, which matches no layer. Check its spelling."
            yield Finding("config-mismatch", "warning", None, message)


def _is_plain_matrix(tensor: TensorInfo) -> bool:
    if tensor.kind != "plain" or tensor.dtype not in HIGH_PRECISION:
        return False
    if len(tensor.shape or ()) == 3:
        return tensor.name.endswith(("_proj", "_proj.weight"))
    return len(tensor.shape or ()) == 2 and tensor.name.endswith(".weight")
