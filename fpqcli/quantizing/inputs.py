"""Where a quantization learns about its layers' inputs, and how much text that takes."""

from dataclasses import dataclass

from fpqcli.checkpoints.dumps import Dump
from fpqcli.errors import FpqError
from fpqcli.models.text.corpus import Corpus
from fpqcli.models.text.sequences import ABSENT, Ids, runs_in

#: Text counts as new wherever its last few tokens have not come together before.
_RUN_TOKENS = 4


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A dump, a text to run the model on, or nothing."""

    dump: Dump | None = None
    #: What `--calibrate` names, and its text. That is None if the model is to write its own.
    origin: str | None = None
    text: Corpus | None = None
    #: The most sequences to run, and their length. None is the default.
    steps: int | None = None
    length: int | None = None
    #: Whether the run also calibrates an FP8 KV cache.
    kv_cache: bool = False

    @property
    def are_known(self) -> bool:
        """Whether there is a dump or a text."""
        return self.dump is not None or self.origin is not None


def tokens_for_ranges(hidden_size: int) -> int:
    """The fewest tokens from which to take the range or the mean squares of a model's inputs.

    The next token exceeds the largest of n with a chance of 1 in n + 1, and a wider model has more
    rare outliers to meet. On SmolLM2-135M, the KL stopped falling between 128 and 256 tokens.
    """
    return min(256, max(32, hidden_size // 2))


def require_enough_text(inputs: Inputs, ids: Ids, needed: int, purpose: str) -> None:
    """Raises if the tokens are too few, or too repetitive, for the `purpose`."""
    flags = "--steps and --length"
    is_cut = inputs.text is None or (inputs.steps, inputs.length) != (None, None)
    advice = (
        f"Raise {flags}"
        if inputs.text is None
        else "Pass a longer text" + f", or raise {flags}" * is_cut
    )
    need = f"{purpose} takes at least {needed:,}"
    if (count := int((ids != ABSENT).sum())) < needed:
        problem = f"--calibrate {inputs.origin} gives only {count:,} tokens, and {need}"
        raise FpqError(f"{problem}. {advice}: a few thousand tokens are best.")
    if inputs.text is not None and 2 * (new := len(runs_in(ids, _RUN_TOKENS))) < needed:
        problem = f"--calibrate {inputs.origin} repeats about {new:,} tokens, and {need}"
        raise FpqError(f"{problem}. Pass a longer and more varied text.")
