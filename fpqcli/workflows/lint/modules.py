"""Indexes a checkpoint's weights and scales by module, for the rules that compare tensors."""

from collections.abc import Sequence
from functools import cached_property

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.tensors import TensorInfo
from fpqcli.engines.roles import module_of
from fpqcli.workflows.lint.scale_names import input_owner, kin, weight_owner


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
        """The kinds of layer, with numbers as *, of which any is quantized."""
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
