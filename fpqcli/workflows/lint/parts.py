"""Scales that are missing, left over or of the wrong shape, and an index that is wrong."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import PurePosixPath

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.containers.shards import NUMBERED
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.results.rows import grouped
from fpqcli.workflows.lint.scale_names import input_owner, kin, possible_weight_owner, weight_owner

_EXPERT = re.compile(r"(?<=experts\.)[0-9]+")
_BYTES = ("uint8", "float8_e8m0fnu", "float8_e4m3fn")
#: Their engines take one scale for each block, and pad and swizzle as they load.
_COMPACT_ONLY = ("modelopt", "compressed-tensors", "quark")
_EXPORT_AGAIN = "Export it again."
_ONE_EXPORT = "Use an index and shards from one export."


class Modules:
    """The tensors of one archive, by module."""

    def __init__(self, prefix: str, archive: Archive, tensors: Sequence[TensorInfo]) -> None:
        self.prefix, self.archive = prefix, archive
        self.weights = {module_of(t.name): t for t in tensors if t.kind != "auxiliary"}
        self.quantized = [tensor for tensor in tensors if tensor.copies]
        self.loose = [t for t in tensors if not t.copies and "scale" in t.name[-24:]]
        self.broken = [tensor for tensor in tensors if tensor.fault]
        self.with_input_scale = {input_owner(tensor.name) for tensor in self.loose}

    @cached_property
    def quantized_kin(self) -> set[str]:
        return {kin(tensor.name) for tensor in self.quantized}

    @cached_property
    def out_of_reach(self) -> set[str]:
        """Modules with an array in an absent shard, which explains whatever else they lack."""
        faults = (fault for fault in self.archive.index_faults if fault.kind == "absent-shard")
        names = (self.prefix + name for fault in faults for name in fault.arrays)
        return {
            weight_owner(name) or input_owner(name) or module
            for name in names
            for module in (name.rpartition(".")[0], name.removesuffix("_blocks"))
        }


def broken_tensors(layers: Modules, layout_given: bool) -> Iterator[Finding]:
    for tensor in layers.broken:
        if tensor.fault == "scale-shape":
            message = f"{tensor.reason}. Check the block size, and export it again."
            yield Finding("scale-shape", "error", tensor.name, message)
        elif module_of(tensor.name) not in layers.out_of_reach:
            advice = "Lint the whole folder, or else export it again."
            yield Finding("missing-scale", "error", tensor.name, f"{tensor.reason}. {advice}")
    if layout_given or "config.json" not in layers.archive.configs:
        return
    for tensor in layers.quantized:
        copy = tensor.copies[0]
        if copy.size.padding_bytes and tensor.producer in _COMPACT_ONLY and copy.scales.array:
            message = (
                f"its scales are padded to {list(copy.scales.array.shape)}, but engines expect "
                "one for each block. Export it again without padding or swizzling."
            )
            yield Finding("scale-shape", "error", tensor.name, message)


def scales_that_others_have(layers: Modules, unscaled: set[str]) -> Iterator[Finding]:
    """`unscaled` names the tensors that were read with a scale of 1, for want of one."""

    def lacks_scale(tensor: TensorInfo) -> bool:
        copy = tensor.copies[0]
        one_level = copy.format.rule == "two_level" and copy.tensor_scale is None
        return one_level or tensor.name.removeprefix(layers.prefix) in unscaled

    def likeness(tensor: TensorInfo) -> tuple[str, str, bool]:
        return kin(tensor.name), tensor.dtype, tensor.copies[0].format.rule == "two_level"

    if lacking := dict.fromkeys(filter(lacks_scale, layers.quantized)):
        sound = {likeness(t) for t in layers.quantized if t not in lacking}
        for tensor in lacking:
            module = module_of(tensor.name)
            if likeness(tensor) in sound and module not in layers.out_of_reach:
                what = "tensor scale" if tensor.copies[0].format.rule == "two_level" else "scale"
                message = f"it has no {what}, though the same weight of other layers has one."
                yield Finding("missing-scale", "error", tensor.name, f"{message} {_EXPORT_AGAIN}")

    without = [t for t in layers.quantized if module_of(t.name) not in layers.with_input_scale]
    if 0 < len(without) < len(layers.quantized):
        siblings = grouped(layers.quantized, _siblings)
        for tensor in without:
            module, group = module_of(tensor.name), siblings[_siblings(tensor)]
            have = sum(module_of(other.name) in layers.with_input_scale for other in group)
            if have and module not in layers.out_of_reach:
                yield missing_input_scale(tensor, f"{have:,} of its sibling experts have one")


def missing_input_scale(tensor: TensorInfo, why: str) -> Finding:
    advice = "Calibrate again with data that reaches every layer and expert."
    return Finding("missing-scale", "error", tensor.name, f"it has no input scale: {why}. {advice}")


def orphans(layers: Modules) -> Iterator[Finding]:
    for tensor in layers.loose:
        module = input_owner(tensor.name) if tensor.kind == "auxiliary" else None
        of_input = module is not None
        module = module or weight_owner(tensor.name) or _owner_by_likeness(layers, tensor)
        if module is None or module in layers.out_of_reach:
            continue
        owner = layers.weights.get(module)
        if owner is None:
            message = "there is no weight for this scale. Restore the weight, or remove the scale."
            yield Finding("orphan-scale", "error", tensor.name, message)
        elif owner.kind == "plain":
            message = (
                f"its weight is plain {owner.dtype}, so engines will drop this scale or refuse "
                "it. Quantize the weight, or remove the scale."
            )
            yield Finding("orphan-scale", "warning" if of_input else "error", tensor.name, message)
        elif owner.copies and not of_input:
            message = f"its {owner.copies[0].format} weight does not use this scale. Remove it."
            yield Finding("orphan-scale", "error", tensor.name, message)


def index_faults(layers: Modules) -> Iterator[Finding]:
    archive, prefix = layers.archive, layers.prefix
    for fault in archive.index_faults:
        if fault.kind == "absent-shard":
            message = (
                f"the index puts {len(fault.arrays):,} of its arrays in {prefix}{fault.shard}, "
                "which is missing, so they were not checked. Download or copy that shard too."
            )
            yield Finding("index-mismatch", "error", None, message)
            continue
        problem = f"the index puts it in {fault.shard}, which does not hold it"
        if fault.kind == "unlisted-tensor":
            problem = f"it is in {fault.shard}, but not in the index"
        for name in fault.arrays:
            yield Finding("index-mismatch", "error", prefix + name, f"{problem}. {_ONE_EXPORT}")
    sets = {_shard_set(PurePosixPath(file.label).name) for file in archive.files} - {None}
    for name in archive.unread if archive.has_index else ():
        if _shard_set(name) in sets:
            message = f"the index leaves out the whole of {prefix}{name}. {_ONE_EXPORT}"
            yield Finding("index-mismatch", "error", None, message)


def weights_by_module(all_layers: Sequence[Modules]) -> Mapping[str, TensorInfo]:
    return {module: t for layers in all_layers for module, t in layers.weights.items()}


def _siblings(tensor: TensorInfo) -> tuple[str, str]:
    return _EXPERT.sub("*", tensor.name), tensor.copies[0].format.name


def _owner_by_likeness(layers: Modules, tensor: TensorInfo) -> str | None:
    module = possible_weight_owner(tensor.name)
    if module and (tensor.dtype in _BYTES or kin(module) in layers.quantized_kin):
        return module
    return None


def _shard_set(name: str) -> tuple[str, ...] | None:
    found = NUMBERED.fullmatch(name)
    return found.group(1, 3, 4) if found else None
