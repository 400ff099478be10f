"""Names a model's modules as the whole model would, whatever wraps it or divides it among ranks."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from fpqcli.errors import FpqError

_WRAPPER_WORDS = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
)
#: The lists in which Megatron and DeepSpeed hold one rank's experts, counted from zero.
_EXPERT_LISTS = ("local_experts", "deepspeed_experts")


class Named(NamedTuple):
    """A module and its name."""

    name: str
    module: nn.Module
    #: The number of this rank's first expert, if the module is among a layer's experts.
    first_expert: int


def stages_of(model: Any) -> list[nn.Module]:
    """The modules that a job calls: the model itself, or each of its pipeline stages."""
    if not isinstance(model, list | tuple | nn.ModuleList) or not len(model):
        stages = [model]
    else:
        stages = [getattr(stage, "submod", stage) for stage in model]  # torch's PipelineStage
    for stage in (stage for stage in stages if not isinstance(stage, nn.Module)):
        kinds = "a torch.nn.Module, or a list of pipeline stages"
        raise FpqError(f"the model must be {kinds}, not {type(stage).__name__}.")
    is_container = isinstance(model, nn.ModuleList) and _names_clash(stages)
    return [model] if is_container else stages


def named_modules(model: nn.Module | Sequence[nn.Module]) -> list[Named]:
    """Each module once. A stage's number is part of the names only if they would clash without."""
    stages, seen = stages_of(model), set[nn.Module]()
    is_numbered = len(stages) > 1 and _names_clash(stages)
    return [
        named
        for n, stage in enumerate(stages)
        for named in _walk(stage, [str(n)] * is_numbered, 0, True, seen)
    ]


def _names_clash(stages: Sequence[nn.Module]) -> bool:
    """Stages may each hold a copy of a tied embedding or of a table of frequencies."""
    names = [
        name
        for stage in stages
        for name, module, _ in _walk(stage, [], 0, True, set())
        if module._parameters and "embed" not in name
    ]
    return "" in names or len(set(names)) < len(names)


def _walk(
    module: Any, words: list[str], first_expert: int, is_outermost: bool, seen: set[nn.Module]
) -> Iterator[Named]:
    if module in seen:
        return
    seen.add(module)
    group = vars(module).get("ep_group")
    if group is not None and hasattr(module, "num_local_experts"):
        first_expert = group.rank() * module.num_local_experts
    yield Named(".".join(words), module, first_expert)
    is_parallel = isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)
    # Megatron's DDP and Float16Module, and DeepSpeed's engine, hold the model as `module`.
    wraps = is_parallel or (is_outermost and list(module._modules) == ["module"])
    for word, child in module.named_children():
        if wraps or word in _WRAPPER_WORDS:
            yield from _walk(child, words, first_expert, is_outermost, seen)
            continue
        # Each of Megatron's pipeline stages counts its own layers from zero.
        number = getattr(child, "layer_number", None)
        if word.isdecimal() and words and words[-1] in _EXPERT_LISTS:
            word = str(first_expert + int(word))
        elif word.isdecimal() and type(number) is int and number > 0:
            word = str(number - 1)
        yield from _walk(child, [*words, word], first_expert, False, seen)
