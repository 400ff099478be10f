"""Writes patterns that name the same layers in every loader, however it renames modules."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from fpqcli.checkpoints.tensors import Checkpoint, architectures, model_config
from fpqcli.engines import roles
from fpqcli.engines.roles import expert_block, module_of

#: Loaders add, drop and reorder these at the front of a module's name.
_WRAPPERS = r"(?:(?:model|transformer|language_model|backbone|gpt_neox)\.)*"
#: A whole word of a name that has been escaped.
_NUMBER = re.compile(r"(?<![^.])[0-9]+(?=\\\.|\Z)")
#: Words of a module's name that transformers may change as it loads, each with what it becomes.
_RENAMED = (
    (re.compile(r"(?<=block_sparse_moe\.)gate$"), "router"),
    (re.compile(r"(?<![^.])block_sparse_moe(?![^.])"), "mlp"),
    (re.compile(r"^(embed_out|output|head)$"), "lm_head"),
)


def may_match_loosely(modules: Collection[str]) -> bool:
    """Whether patterns may cover other spellings of these names, which then fit no other module."""
    return len({_bare(_as_loaded(module)) for module in modules}) == len(modules)


def target_patterns(names: Sequence[str], loose: bool) -> list[str]:
    """The patterns for these weights' modules, with one for all the layers of a kind."""
    numbers: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    for module, end in dict.fromkeys(
        (block, r"\.") if (block := expert_block(name)) else (module_of(name), "$")
        for name in names
    ):
        spellings = map(_bare, (module, _as_loaded(module))) if loose else [module]
        words = [
            _either([re.escape(word) for word in dict.fromkeys(pair)])
            for pair in zip(*(spelling.split(".") for spelling in spellings), strict=True)
        ]
        text = r"\.".join(words)
        found = _NUMBER.search(text)
        start, stop = found.span() if found else (0, 0)
        numbers[text[:start], text[stop:] + end][text[start:stop]] = None
    return [
        "lm_head"
        if (before, after) == ("", "lm_head$") and "lm_head.weight" in names
        else f"re:{_WRAPPERS * loose}{before}{_either(list(digits))}{after}"
        for (before, after), digits in numbers.items()
    ]


def _bare(module: str) -> str:
    return re.sub(f"^{_WRAPPERS}", "", module)


def _as_loaded(module: str) -> str:
    for word, renamed in _RENAMED:
        module = word.sub(renamed, module)
    return module


def _either(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"({'|'.join(words)})"


def knows_all_unquantized(checkpoint: Checkpoint, left: list[str]) -> bool:
    """Whether a loader will know by these names every linear layer that stays.

    Then the rest can be targeted by class, which holds however the loader renames them.
    """
    kind = architectures(checkpoint)
    if "ForCausalLM" in kind:
        # A tied head is in no file, and only in models of Llama's form is its name certain.
        knows_head = any(roles.is_head(n) or n == "model.embed_tokens.weight" for n in left)
        return knows_head and not any(map(roles.is_tower, left))
    # With no vocabulary there is no tied head.
    wordless = bool(kind) and "vocab_size" not in str(model_config(checkpoint))
    return wordless and all(map(roles.is_task_head, left))
