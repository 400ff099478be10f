"""The file lacks a layer, an expert or a projection that the model's configuration calls for."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from fpqcli.checkpoints.containers.archive import is_count
from fpqcli.checkpoints.numbering import expert_number, kin, layer_in
from fpqcli.checkpoints.tensors import text_config
from fpqcli.engines.roles import expert_block, is_draft, is_tower
from fpqcli.findings import Finding
from fpqcli.judging.missing_tensor import is_whole_model
from fpqcli.judging.modules import Modules
from fpqcli.results.rows import grouped

_LAYER_COUNTS = ("num_hidden_layers", "n_layers", "n_layer")
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
_PROJECTIONS = {"q_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
#: With one of these set, some layers rightly use the keys or values of another.
_SHARING = ("num_kv_shared_layers", "attention_k_eq_v", "use_cla")
_ADVICE = "An engine has nothing to load there. Download or export the model again."


def missing_layers(modules: Modules) -> Iterator[Finding]:
    """Compares the numbers of layers and experts with the configuration, and layers with others."""
    config = text_config(modules.archive)
    # A model from an architecture search says for each layer whether it has any weights.
    if not (config and is_whole_model(modules.archive)) or "block_configs" in config:
        return
    names = [m for m in modules.weights if not (is_tower(m) or is_draft(m, {}))]
    stacks, experts = defaultdict(set), defaultdict(set)
    for module in names:
        if (layer := layer_in(module)) and layer.is_certain:
            stacks[layer.before[:-1]].add(layer.number)
        if (block := expert_block(module)) and (number := expert_number(module)) is not None:
            experts[block].add(number)

    # An encoder and a decoder may differ in depth, so one stack of the right size is enough.
    deepest = max(stacks, key=lambda stack: len(stacks[stack]), default=None)
    for keys, noun, groups in (
        (_LAYER_COUNTS, "layers", {deepest: stacks[deepest]} if deepest else {}),
        (_EXPERT_COUNTS, "experts", experts),
    ):
        count = next((config[key] for key in keys if is_count(config.get(key))), 0)
        for name, numbers in groups.items():
            if absent := _absent(numbers, count):
                message = f"the configuration counts {count:,} {noun}, but the file lacks {absent}."
                yield Finding("missing-layer", "error", name, f"{message} {_ADVICE}")
    shares = any(map(config.get, _SHARING))
    needed = _PROJECTIONS | (set() if shares else {"k_proj", "v_proj"})
    # A scale without its weight is `orphan-scale`'s to report.
    orphaned = (tensor.name.rpartition(".")[0] for tensor in modules.loose)
    yield from _missing_projections(names, needed, set(orphaned))


def _absent(numbers: Collection[int], count: int) -> str:
    lacking = count - sum(number < count for number in numbers)
    first = next((n for n in range(count) if n not in numbers), None)
    return "" if not lacking else f"number {first}{f' and {lacking - 1:,} more' * (lacking > 1)}"


def _missing_projections(
    modules: list[str], needed: set[str], spared: set[str]
) -> Iterator[Finding]:
    """Finds each attention, MLP or expert that has only some of what another of its kind has."""
    members = defaultdict(set)
    for module in modules:
        parent, _, role = module.rpartition(".")
        members[parent].add(role)
    for parents in grouped(members, kin).values():
        forms = {frozenset(members[parent]) for parent in parents}
        for parent in parents if len(forms) > 1 else ():
            fuller = min((form for form in forms if form > members[parent]), key=len, default=None)
            for role in sorted((fuller - members[parent]) & needed) if fuller else ():
                if f"{parent}.{role}" not in spared:
                    message = f"the file lacks this layer, which the others have. {_ADVICE}"
                    yield Finding("missing-layer", "error", f"{parent}.{role}.weight", message)
