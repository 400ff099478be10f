"""What each exporter's configuration says about each layer."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from fpq_kernels.internal import WHOLE, Pair
from fpqcli.checkpoints.containers.archive import Archive, Array
from fpqcli.checkpoints.layouts.pool import metadata_table, table
from fpqcli.checkpoints.layouts.scaled_weights import as_tile
from fpqcli.engines import input_formats
from fpqcli.engines.patterns import INTENDED, Patterns, Syntax
from fpqcli.results.rows import grouped

Table = Mapping[str, Any]

#: How compressed-tensors names every module of a kind.
CLASS = re.compile(r"[A-Z]\w*")
_TILES = {
    **dict.fromkeys(("tensor", "FP8"), (WHOLE, WHOLE)),
    **dict.fromkeys(("channel", "FP8_PER_CHANNEL_PER_TOKEN"), (1, WHOLE)),
}


@dataclass(frozen=True)
class DeclaredScheme:
    """The quantization that a configuration declares for some layers."""

    #: In the configuration's own words.
    name: str
    #: The families of formats that it allows, and the length of a block. Empty and 0: any.
    families: tuple[str, ...] = ()
    block: int = 0
    needs_input_scale: bool = False
    #: FP8 with free scales: the rows and columns that share one, if it says. WHOLE is all of them.
    tile: Pair | None = None
    #: Whether it says that inputs stay in high precision.
    weight_only: bool = False
    #: The format in which engines quantize the inputs. It is empty if they do not.
    inputs: str = ""


@dataclass
class Declaration:
    """What one configuration says about which layers are quantized, and how."""

    source: str
    #: Its `quant_method`, or else the name of the only runtime that reads it.
    method: str
    #: The scheme of the modules that each list names, most binding first, and of any other.
    named: list[tuple[Patterns, DeclaredScheme]] = field(default_factory=list)
    default: DeclaredScheme | None = None
    excluded: list[str] = field(default_factory=list)
    exclusion_key: str = ""
    #: A quantized layer that it does not cover is loaded as if it were not quantized.
    exhaustive: bool = True
    #: Whether its loaders look for FP4 in `weight_packed`. None: it does not matter.
    packed: bool | None = None
    #: The schemes that it gives to classes of modules other than Linear.
    by_class: dict[str, DeclaredScheme] = field(default_factory=dict)
    #: Whether it says that the file has scales for a quantized KV cache.
    has_kv_scales: bool = False
    #: The format of that cache, such as "fp8" or "nvfp4". It is empty if it is not quantized.
    kv_cache: str = ""
    #: That cache's settings, where they are compressed-tensors'.
    kv_scheme: Table = field(default_factory=dict)
    #: Whether FP8 layers that it does not cover are loaded by another configuration.
    beside_fp8: bool = False
    #: What it says that makes engines refuse the model or run it wrongly, as ends of sentences.
    faults: list[str] = field(default_factory=list)
    #: Its `quantization_status` and `transform_config`, which only compressed-tensors has.
    status: str = "compressed"
    transforms: Table = field(default_factory=dict)


def declarations(archive: Archive) -> Iterator[Declaration | str]:
    """Yields each configuration of an archive, or its method's name if fpq cannot read it."""
    file = next((name for name in ("config.json", "params.json") if name in archive.configs), "")
    config = archive.configs.get(file, {})
    separate = table(archive.configs.get("hf_quant_config.json", {}).get("quantization"))
    inner = table(config.get("text_config")).get("quantization_config")
    quantization = table(
        config.get("quantization_config") or config.get("compression_config") or inner
    )
    for source, settings in (
        (file, quantization),
        ("hf_quant_config.json", separate and {"quant_method": "modelopt"} | separate),
        ("the file's metadata", metadata_table(archive, "quantization_config")),
    ):
        method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
        if method is not None:
            read = _READERS.get(str(method))
            found = read and read(source, settings)
            if found and found.method == "modelopt":
                found.beside_fp8 = (
                    quantization.get("quant_method") == "fp8" or "weight_block_size" in quantization
                )
            yield found or str(method)
    if other := table(config.get("quantization")):
        yield _mlx(other) if file == "config.json" else "Mistral's own"
    layers = table(metadata_table(archive, "_quantization_metadata").get("layers"))
    if layers := layers | dict(_comfy_marks(archive)):
        formats = {name: str(table(layer).get("format")) for name, layer in layers.items()}
        yield Declaration(
            "the file's metadata", "comfyui", _listed(formats, _comfy), exhaustive=False
        )


def _compressed_tensors(source: str, settings: Table) -> Declaration:
    found = Declaration(source, "compressed-tensors", [], None, _list(settings, "ignore"), "ignore")
    cache = table(settings.get("kv_cache_scheme"))
    found.packed, found.has_kv_scales = True, bool(cache) and cache.get("dynamic") is not True
    found.kv_cache, found.kv_scheme = input_formats.of_compressed_tensors(cache), cache
    found.status = str(settings.get("quantization_status", found.status))
    found.transforms, by_expression = table(settings.get("transform_config")), []
    found.faults += ["an integer KV cache"] * (cache.get("type") == "int")
    for group in map(table, table(settings.get("config_groups")).values()):
        weights, inputs = table(group.get("weights")), table(group.get("input_activations"))
        if not weights:
            continue
        bits, size = weights.get("num_bits"), weights.get("group_size")
        families: tuple[str, ...] = ("fp8", "mxfp8") if size == 32 else ("fp8",)
        if bits == 4:
            families = ("nvfp4",) if weights.get("strategy") == "tensor_group" else ("mxfp4",)
        if is_float := weights.get("type") == "float":
            found.faults += _group_faults(group, group.get("format") or settings.get("format"))
        scheme = DeclaredScheme(
            f"{bits}-bit {families[-1] if is_float else weights.get('type')}",
            families if is_float else ("int",),
            size if type(size) is int and size > 0 else 0,
            bool(inputs) and inputs.get("dynamic", False) in (False, "local"),
            _TILES.get(str(weights.get("strategy")), as_tile(weights.get("block_structure"))),
            not inputs,
            input_formats.of_compressed_tensors(inputs),
        )
        targets = [str(target) for target in _items(group, "targets")]
        found.by_class = dict.fromkeys(filter(CLASS.fullmatch, targets), scheme) | found.by_class
        expressions = [target for target in targets if target.startswith("re:")]
        found.named.append((Patterns({*targets} - {*expressions}, Syntax.NAMES), scheme))
        by_expression.append((Patterns(expressions, Syntax.REGEX), scheme))
    found.named += by_expression
    found.default = found.by_class.pop("Linear", None)
    return found


def _group_faults(group: Table, storage: object) -> Iterator[str]:
    """Of a group of floating-point weights. Old exports declare an FP8 cache as outputs."""
    is_fp4 = table(group.get("weights")).get("num_bits") == 4
    if storage == "dense" or (is_fp4 and storage and not re.search("fp4|mixed", str(storage))):
        yield f"the format {storage!r} for weights that are stored in another"
    if table(group.get("input_activations")).get("type") == "int":
        yield "integer inputs beside floating-point weights"
    outputs = table(group.get("output_activations"))
    if outputs and (outputs.get("type"), outputs.get("num_bits")) != ("float", 8):
        yield "quantized outputs"


def _modelopt(source: str, settings: Table) -> Declaration | None:
    def scheme(words: str) -> DeclaredScheme:
        algorithm, _, size = words.partition(" in blocks of ")
        family = next((f for f in ("nvfp4", "mxfp4", "mxfp8", "fp8") if f in words.lower()), None)
        static = algorithm == "FP8" or algorithm.startswith(("NVFP4", "W4A8"))
        block = int(size) if family == "nvfp4" and size.isdecimal() else 0
        tile, inputs = _TILES.get(algorithm), input_formats.of_modelopt(algorithm)
        return DeclaredScheme(
            algorithm, (family,) if family else (), block, static, tile, inputs=inputs
        )

    def words(layer: Table) -> str:
        return f"{layer.get('quant_algo')} in blocks of {layer.get('group_size')}"

    key = "ignore" if "ignore" in settings else "exclude_modules"
    found = Declaration(source, "modelopt", [], None, _list(settings, key), key, packed=False)
    found.has_kv_scales = any(map(settings.get, ("kv_cache_quant_algo", "kv_cache_scheme")))
    algorithm, cache = settings.get("kv_cache_quant_algo"), table(settings.get("kv_cache_scheme"))
    found.kv_cache = (
        "nvfp4"
        if "FP4" in str(algorithm) or cache.get("num_bits") == 4
        else "fp8" * found.has_kv_scales
    )
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = table(settings.get("quantized_layers"))
        found.named = _listed({n: words(table(v)) for n, v in layers.items()}, scheme, True)
        return found if layers else None
    found.default = scheme(words(settings)) if settings.get("quant_algo") else None
    return found


def _quark(source: str, settings: Table) -> Declaration:
    def stages(config: object, key: str) -> list[Table]:
        value = table(config).get(key)
        return [table(stage) for stage in (value if isinstance(value, list) else [value]) if stage]

    def scheme(config: object) -> DeclaredScheme:
        weight = stages(config, "weight")
        dtype = str(weight[0].get("dtype")) if weight else ""
        families = ("fp8", "mxfp8") if dtype.startswith("fp8") else ()
        fp4 = ("nvfp4" if len(weight) > 1 else "mxfp4",) * (dtype == "fp4")
        static = any(stage.get("is_dynamic") is False for stage in stages(config, "input_tensors"))
        inputs = input_formats.of_quark(stages(config, "input_tensors"))
        return DeclaredScheme(fp4[0] if fp4 else dtype, fp4 or families, 0, static, inputs=inputs)

    layers = table(settings.get("layer_quant_config"))
    alike = grouped(layers, lambda name: scheme(layers[name]))
    overall = settings.get("global_quant_config")
    return Declaration(
        source,
        "quark",
        [(Patterns(names, Syntax.GLOB), layer_scheme) for layer_scheme, names in alike.items()],
        scheme(overall) if stages(overall, "weight") else None,
        _list(settings, "exclude"),
        "exclude",
        packed=False,
        has_kv_scales=bool(settings.get("kv_cache_quant_config")),
        kv_cache="fp8" * bool(settings.get("kv_cache_quant_config")),
    )


def _fp8(source: str, settings: Table) -> Declaration:
    keys = ("modules_to_not_convert", "ignored_layers")
    # FP4 experts are kept under this method too.
    families = ("fp8", "mxfp8", "mxfp4", *["nvfp4"] * ("nvfp4" in str(settings).lower()))
    static = settings.get("activation_scheme") == "static"
    tile = as_tile(settings.get("weight_block_size"))
    inputs = input_formats.of_fp8(static, tile, settings.get("scale_fmt"))
    scheme = DeclaredScheme("fp8", families, 0, static, tile, inputs=inputs)
    excluded = [text for key in keys for text in _list(settings, key)]
    return Declaration(source, "fp8", [], scheme, excluded, keys[0], packed=False)


def _mxfp4(source: str, settings: Table) -> Declaration:
    key = "modules_to_not_convert"
    experts = Patterns(["*.experts.*_proj"], Syntax.GLOB), DeclaredScheme("mxfp4", ("mxfp4",))
    return Declaration(
        source, "mxfp4", [experts], None, _list(settings, key), key, exhaustive=False
    )


def _mlx(settings: Table) -> Declaration:
    modes = {n: str(v.get("mode", "affine")) for n, v in settings.items() if isinstance(v, dict)}
    named = _listed(modes, lambda mode: DeclaredScheme(mode, (mode,)))
    excluded = [name for name, value in settings.items() if value is False]
    return Declaration(
        "config.json", "mlx", named, None, excluded, "quantization", exhaustive=False
    )


def _comfy(name: str) -> DeclaredScheme:
    family = "fp8" if name.startswith("float8") else name
    return DeclaredScheme(name, (family,) if family in ("fp8", "nvfp4", "mxfp8") else ())


def _comfy_marks(archive: Archive) -> Iterator[tuple[str, object]]:
    for name, entry in archive.entries.items():
        if name.endswith(".comfy_quant") and isinstance(entry, Array) and entry.nbytes < 1 << 16:
            try:
                yield name.removesuffix(".comfy_quant"), json.loads(entry.load().tobytes())
            except (ValueError, RecursionError):
                continue


def _listed(
    words: Mapping[str, str], scheme: Callable[[str], DeclaredScheme], nested: bool = False
) -> list[tuple[Patterns, DeclaredScheme]]:
    names = grouped(words, words.__getitem__)
    syntax = INTENDED if nested else Syntax.NAMES
    return [(Patterns(group, syntax), scheme(text)) for text, group in names.items()]


def _list(settings: Table, key: str) -> list[str]:
    return [item for item in _items(settings, key) if isinstance(item, str)]


def _items(settings: Table, key: str) -> list[object]:
    value = settings.get(key)
    return value if isinstance(value, list) else []


_READERS: dict[str, Callable[[str, Table], Declaration | None]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
}
