"""Indexes a checkpoint's weights and scales by module, for the rules that compare tensors."""

from collections.abc import Sequence
from functools import cached_property

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.numbering import kin
from fpqcli.checkpoints.scale_names import input_owner, weight_owner
from fpqcli.checkpoints.tensors import Checkpoint, TensorInfo, family_in
from fpqcli.engines.declarations import Declaration, declarations
from fpqcli.engines.fusion import CROSS_QUERY, Fusions
from fpqcli.engines.patterns import EXCLUSION_SYNTAX
from fpqcli.engines.roles import module_of
from fpqcli.results.rows import grouped


class Modules:
    """The tensors of one archive, by module."""

    def __init__(self, prefix: str, archive: Archive, tensors: Sequence[TensorInfo]) -> None:
        self.prefix, self.archive, self.tensors = prefix, archive, tensors
        self.family = family_in(archive)
        self.weights = {module_of(t.name): t for t in tensors if t.kind != "auxiliary"}
        self.quantized = [tensor for tensor in tensors if tensor.copies]
        self.loose = [t for t in tensors if not t.copies and "scale" in t.name[-24:]]
        self.broken = [tensor for tensor in tensors if tensor.fault]
        self.with_input_scale = {input_owner(tensor.name) for tensor in self.loose}

    @cached_property
    def declarations(self) -> list[Declaration | str]:
        """Each configuration, or the name of its method if fpq cannot read it."""
        return list(declarations(self.archive))

    @cached_property
    def served_as(self) -> Declaration | None:
        """The configuration by which serving engines load it, if it has one."""
        known = (found for found in self.declarations if isinstance(found, Declaration))
        return next((found for found in known if found.method in EXCLUSION_SYNTAX), None)

    @cached_property
    def fusions(self) -> Fusions:
        """Which of its layers engines fuse. Modules may be named with the prefix or without."""
        bare = (module.removeprefix(self.prefix) for module in self.weights)
        return Fusions([*self.weights, *bare], self.family)

    @cached_property
    def fused_groups(self) -> list[list[TensorInfo]]:
        """The weights of each fused layer. A cross-attention's query stands alone."""
        parts = (t for m, t in self.weights.items() if t.shape and self.fusions.fused_names(m))
        apart = (tensor for tensor in parts if not CROSS_QUERY.search(tensor.name))
        groups = grouped(apart, lambda t: (self.fusions.key(t), t.view.matrix[not t.input_first]))
        return [group for group in groups.values() if len(group) > 1]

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


def modules_of(checkpoint: Checkpoint) -> list[Modules]:
    """The modules of each archive of a checkpoint."""
    members = grouped(checkpoint.tensors, lambda tensor: tensor.member)
    return [Modules(*pair, members.get(n, ())) for n, pair in enumerate(checkpoint.archives)]


def roles_text(tensors: Sequence[TensorInfo]) -> str:
    """Lists layers by their last words, as in "q_proj, k_proj and v_proj"."""
    *first, last = (module_of(tensor.name).rpartition(".")[2] for tensor in tensors)
    return f"{', '.join(first)} and {last}" if first else last
