"""Works out how engines would run a quantized checkpoint: its inputs, fused scales and KV cache."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpq_kernels.internal import FormatError, parse_format, select_backend
from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.folds import Fold
from fpqcli.checkpoints.input_scales import input_scales
from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.numbering import layer_number
from fpqcli.checkpoints.pairing import Reference
from fpqcli.checkpoints.scale_names import kv_scale_of
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, model_config
from fpqcli.engines import input_formats
from fpqcli.engines.declarations import Declaration, declarations
from fpqcli.engines.fusion import NEVER_FUSED, SELDOM_FUSED, Fusions
from fpqcli.engines.matching import Matcher
from fpqcli.engines.model_settings import gguf_settings
from fpqcli.engines.roles import expert_block, module_of
from fpqcli.errors import FileError
from fpqcli.findings import Finding
from fpqcli.judging.changed_setting import changed_settings
from fpqcli.measuring.cases import decoded
from fpqcli.models.sources import Source
from fpqcli.models.streaming.variants import PLAIN, KvCache, Scheme, Variant
from fpqcli.quantizing.provenance import recorded
from fpqcli.results.rows import ON_BLACKWELL, grouped
from fpqcli.settings.rules import SETTING, Selection
from fpqcli.workflows.evaluate.request import EvalRequest

_Scales = NDArray[np.float32]
#: A GGUF file has this key if its inputs must not be rounded to FP4.
_EXEMPT_INPUTS = "general.tensor_extra.prec_a4"


def stored_variants(
    name: str,
    checkpoint: Checkpoint,
    original: Checkpoint,
    request: EvalRequest,
    findings: list[Finding],
) -> Iterator[Variant]:
    """Yields one variant, or two for a GGUF file that llama.cpp's back ends run differently.

    With `--weight-only`, the inputs and any declared KV cache stay in high precision.
    """
    is_gguf, weight_only = checkpoint.container == "gguf", request.weight_only
    config = model_config(checkpoint if "model_type" in model_config(checkpoint) else original)
    # On a CPU and on most GPUs, llama.cpp ignores input scales and rounds inputs only to 8 bits.
    served = _Served(checkpoint, original, weight_only or is_gguf)
    if not (served.matchers or weight_only) and any(
        t.producer in SELDOM_FUSED for t in checkpoint.tensors
    ):
        message = "nothing says how its inputs are quantized, so only stored input scales are used."
        findings.append(Finding("inputs-unknown", "warning", None, message))
    method = recorded(checkpoint).get("method")
    variant = Variant(
        name,
        checkpoint,
        _gguf_config(checkpoint, original) if is_gguf else config,
        served.scheme_of,
        _kv_cache(checkpoint, request.cache_format, weight_only, findings),
        method if isinstance(method, str) else None,
        sum(file.size for file in checkpoint.archive.files),
    )
    yield variant
    has_fp4 = any(tensor.copies for tensor in checkpoint.tensors)
    if is_gguf and has_fp4 and not (weight_only or _EXEMPT_INPUTS in checkpoint.metadata):
        yield replace(variant, name=name + ON_BLACKWELL, scheme_of=partial(_on_blackwell, served))


def _on_blackwell(served: "_Served", source: Source) -> Scheme:
    """There llama.cpp rounds a batch of inputs to FP4, with a tensor scale for each token."""
    scheme, copies = served.scheme_of(source), source.tensor.copies
    inputs = copies and ("nvfp4:rowscaled" if copies[0].format.has_tensor_scale else "mxfp4")
    return replace(scheme, input_format=inputs) if inputs else scheme


def _gguf_config(checkpoint: Checkpoint, original: Checkpoint) -> dict[str, Any]:
    """The original's configuration, with each setting that the GGUF file gives another value."""
    config = copy.deepcopy(model_config(original))
    settings, text = (gguf_settings(checkpoint.archive)[0], config.get("text_config") or config)
    for finding in changed_settings(checkpoint, original, Selection()).findings:
        key = (finding.name or "").removeprefix(SETTING)
        if key == "rope_theta" and text.get("rope_parameters"):
            text["rope_parameters"] |= {key: settings[key]}
        elif key in ("rope_theta", "rms_norm_eps", "num_experts_per_tok"):
            text[key] = settings[key]
        elif finding.severity == "error":
            problem = f"its {key} is not its original's, and fpq cannot run it with that"
            raise FileError(checkpoint.label, f"{problem}. `fpq lint --reference` gives both.")
    return config


class _Served:
    """Gives each stored weight its scheme."""

    def __init__(self, checkpoint: Checkpoint, original: Checkpoint, weight_only: bool) -> None:
        self.label, self.weight_only = checkpoint.label, weight_only
        self.pairing = Reference(checkpoint, original, partial(decoded, select_backend(None)))
        self.inputs, fusions = input_scales(checkpoint), Fusions.of(checkpoint)
        found = declarations(checkpoint.archive)
        self.matchers = [
            Matcher(declared, fusions) for declared in found if isinstance(declared, Declaration)
        ]
        fused = [
            t
            for t in checkpoint.tensors
            if t.copies and t.producer not in (*NEVER_FUSED, *SELDOM_FUSED)
        ]
        self.gains: dict[TensorInfo, float] = {}
        for group in grouped(fused, fusions.key).values():
            self.gains |= _fused_gains(group)
        #: Fused layers have one input scale, and so have a block's experts for each projection.
        self.amaxes = {tensor: scale.amax for tensor, scale in self.inputs.items()}

        def sharing(tensor: TensorInfo) -> object:
            block, key = expert_block(tensor.name), fusions.key(tensor)
            return (block, key.rpartition(".")[2]) if block else key

        for group in grouped((t for t in fused if t in self.inputs), sharing).values():
            # Engines keep the largest stored value, which for a divisor is the narrowest range.
            is_narrowest = self.inputs[group[0]].is_divisor and not expert_block(group[0].name)
            self.amaxes |= dict.fromkeys(
                group, (min if is_narrowest else max)(map(self.amaxes.__getitem__, group))
            )

    def scheme_of(self, source: Source) -> Scheme:
        tensor = source.tensor
        rescaling, smoothing = tensor.rescaling, cache(partial(self._smoothing, source))
        if rescaling and not rescaling.is_by_channel:
            raise FileError(
                self.label,
                f"{tensor.name} needs {rescaling.what} at run time, which fpq cannot apply.",
            )
        if not tensor.copies:
            return PLAIN if layer_number(tensor.name) is None else Scheme(smoothing=smoothing)
        factors = rescaling.factors.floats().ravel() if rescaling and rescaling.factors else None
        fmt = None if self.weight_only else self._input_format(tensor)
        amax = self.amaxes.get(tensor) if fmt and parse_format(fmt).has_one_amax else None
        return Scheme(
            None,
            None,
            self.gains.get(tensor, 1.0),
            fmt,
            amax,
            factors,
            smoothing,
        )

    def _smoothing(self, source: Source) -> tuple[Any, Any]:
        rows, cols = (
            1.0 if factors is None else factors
            for factors in self.pairing.folds.of(source.tensor) or Fold()
        )
        return (cols, rows) if source.is_transposed else (rows, cols)

    def _input_format(self, tensor: TensorInfo) -> str | None:
        weight, stored, module = (
            tensor.copies[0].format,
            self.inputs.get(tensor),
            module_of(tensor.name),
        )
        covering = (m.scheme(module) for m in self.matchers if not m.exclusion(module).engines)
        declared = next(
            (s for s in covering if s and (weight.family in s.families or not s.families)), None
        )
        if declared is None:
            if any(m.declared.beside_fp8 for m in self.matchers) and weight.family == "fp8":
                return input_formats.beside(weight)
            if any(matcher.declared.exhaustive for matcher in self.matchers):
                problem = f"{tensor.name} is {weight}, which is not what its configuration says"
                raise FileError(
                    self.label, f"{problem}, so no engine would load it. Run `fpq lint` on it."
                )
            return stored.format.name if stored else None
        if declared.needs_input_scale and stored is None:
            problem = f"{tensor.name} needs an input scale, and has none that can be used"
            raise FileError(self.label, f"{problem}. Run `fpq lint` on it, or pass --weight-only.")
        try:
            return parse_format(declared.inputs).name if declared.inputs else None
        except FormatError:
            problem = f"fpq cannot simulate the {declared.inputs} inputs of {tensor.name}"
            raise FileError(self.label, f"{problem}. Pass --weight-only.") from None


def _fused_gains(group: list[TensorInfo]) -> dict[TensorInfo, float]:
    """Engines decode fused NVFP4 by its largest stored tensor scale, or an expert's first."""
    seconds = {t: t.copies[0].tensor_scale for t in group if t.copies[0].format.rule == "two_level"}
    values = {
        t: float(s.array.floats().ravel()[0])
        for t, s in seconds.items()
        if s and s.array.numel == 1
    }
    if len(set(values.values())) < 2 or not all(0 < value < np.inf for value in values.values()):
        return {}
    kept = next(iter(values.values())) if expert_block(group[0].name) else max(values.values())
    is_divisor = any(second and second.meaning == "divisor" for second in seconds.values())
    return {t: value / kept if is_divisor else kept / value for t, value in values.items()}


def _cache_settings(archive: Archive) -> Mapping[str, Any]:
    declared = table(archive.configs.get("config.json", {}).get("quantization_config"))
    settings = {
        **table(archive.configs.get("hf_quant_config.json", {}).get("quantization")),
        **declared,
    }
    return {key: value for key, value in settings.items() if key.startswith("kv_cache") and value}


def _kv_cache(
    checkpoint: Checkpoint, asked: str | None, weight_only: bool, findings: list[Finding]
) -> KvCache | None:
    """The cache that was asked for, or else that the checkpoint declares."""
    words = str(_cache_settings(checkpoint.archive) or "").lower()
    is_fp8 = words and not re.search("fp4|'int|'num_bits': [^8]|e5m2|'dynamic': true", words)
    if not (asked or (words and not weight_only)):
        return None
    if asked and not is_fp8:
        return KvCache(asked, {})
    if not is_fp8:
        problem = "fpq reads only the scales of a KV cache in E4M3, and it declares another"
        raise FileError(checkpoint.label, f"{problem}. Pass --kv-cache FORMAT, or --weight-only.")
    found: dict[int, dict[str, _Scales]] = defaultdict(dict)
    for tensor in checkpoint.tensors:
        scale = kv_scale_of(tensor.name) if tensor.arrays and not tensor.copies else None
        if scale and (block := layer_number(tensor.name)) is not None:
            found[block] |= dict.fromkeys(scale[1], tensor.arrays[0].floats())
    if not found:
        message = (
            "it declares an FP8 KV cache but has no scales for it, so they are 1, as in engines."
        )
        findings.append(Finding("missing-scale", "warning", None, message))
    one = np.ones(1, np.float32)
    scales = {
        block: (kv.get("k", one), kv.get("v", kv.get("k", one))) for block, kv in found.items()
    }
    return KvCache(asked or "fp8", scales)
