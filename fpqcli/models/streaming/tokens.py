"""The tokens that a model is run on: from a text, from a file of ids, or sampled from the model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpqcli.errors import FileError, FpqError
from fpqcli.models.language_model import loading, quietly, transformers
from fpqcli.models.streaming.lockstep import running
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.text.corpus import Corpus
from fpqcli.models.text.sequences import ABSENT, TEXT_SHAPE, sequences
from fpqcli.runtime.paths import expanded
from fpqcli.runtime.progress import Progress

#: Sampling reads the whole model for each position, so it takes many short sequences.
SAMPLE_SHAPE = 32, 128
_SAMPLING_CACHE_BYTES = 1 << 30


def tokenizer_of(location: str) -> Any:
    """Loads the tokenizer in a model's folder, or beside its file."""
    path = expanded(location)
    with loading(str(path.parent) if path.is_file() else location) as load:
        tokenizer = load(transformers.AutoTokenizer)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise FileError(location, "it has no tokenizer. Add one, or pass ids with --tokens.")
    return tokenizer


def decoder_of(location: str) -> Callable[[Sequence[int]], str]:
    """Returns a function from ids to text. With no tokenizer, the text is the ids themselves."""
    try:
        decode: Callable[[Sequence[int]], str] = tokenizer_of(location).decode
    except FpqError:
        return lambda ids: "".join(f"<{n}>" for n in ids)
    return decode


def tokens_of_text(
    text: Corpus, model: StreamedModel, steps: int | None, length: int | None
) -> Tensor:
    """The sequences of a corpus, which end in ABSENT where they are shorter than the longest."""
    length = _within_limit(model, length or TEXT_SHAPE[1])
    tokens = torch.from_numpy(sequences(tokenizer_of(model.label), text, steps, length))
    _checked(tokens[tokens != ABSENT], model, "its tokenizer")
    return tokens


def tokens_of_file(
    path: Path, model: StreamedModel, steps: int | None, length: int | None
) -> Tensor:
    """The first `steps` rows of a .npy file of ids, cut to `length`."""
    try:
        ids: Any = np.lib.format.open_memmap(expanded(path), "r")
    except (OSError, ValueError, EOFError) as error:
        raise FileError(path, f"cannot read it as a .npy file ({error}).") from None
    if ids.dtype.kind not in "iu" or ids.ndim != 2 or not len(ids) or ids.shape[1] < 2:
        found = f"it is {ids.dtype} of shape {list(ids.shape)}"
        raise FileError(
            path, f"{found}, not ids of [sequences, length] with a length of 2 or more."
        )
    ids = ids[:steps, :length]
    if (limit := _within_limit(model, ids.shape[1])) < ids.shape[1]:
        raise FileError(
            path, f"its sequences are longer than the model's {limit:,} positions. Set --length."
        )
    return _checked(torch.from_numpy(ids.astype(np.int64)), model, str(path))


def sampled_tokens(
    model: StreamedModel, steps: int | None, length: int | None, seed: int, progress: Progress
) -> Tensor:
    """Sequences drawn from the model's own distribution, with no prompt but its first token."""
    count, length = steps or SAMPLE_SHAPE[0], _within_limit(model, length or SAMPLE_SHAPE[1])
    config, cache, device = model.text_config, model.context.cache, model.context.device
    settings: list[Any] = [getattr(config, f"{key}_token_id", None) for key in ("bos", "eos")]
    marks = [mark for setting in settings for mark in np.ravel(setting)]
    first = next((int(mark) for mark in marks if mark is not None and mark < config.vocab_size), 0)
    random = torch.Generator().manual_seed(seed)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Leaves one token possible, drawn by a generator that is not torch's global one."""
        if logits.isnan().any():
            raise FileError(model.label, "its logits are NaN. Run `fpq lint` on it.")
        shares = logits.double().softmax(-1).cumsum(-1)
        marks = torch.rand(len(logits), 1, generator=random, dtype=torch.float64).to(device)
        progress(count, count * (length - 1))
        chosen = torch.searchsorted(shares, marks * shares[:, -1:])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    budget, cache.budget_bytes = cache.budget_bytes, max(cache.budget_bytes, _SAMPLING_CACHE_BYTES)
    model.context.sequences = count
    model.module.generation_config = transformers.GenerationConfig(
        max_length=length, do_sample=False
    )
    start = torch.full((count, 1), first, device=device)
    with quietly(), torch.inference_mode(), running(model), model.loaded(*range(len(model.blocks))):
        found: Tensor = model.module.generate(
            start, attention_mask=torch.ones_like(start), logits_processor=[draw]
        )
    cache.budget_bytes = budget
    return found.cpu()


def _within_limit(model: StreamedModel, length: int) -> int:
    return min(length, getattr(model.text_config, "max_position_embeddings", None) or length)


def _checked(tokens: Tensor, model: StreamedModel, origin: str) -> Tensor:
    size = model.text_config.vocab_size
    if (outside := tokens[(tokens < 0) | (tokens >= size)]).numel():
        problem = f"{origin} gives the id {int(outside[0]):,}, but it has {size:,} tokens"
        raise FileError(model.label, f"{problem}. Use this model's own tokenizer.")
    return tokens
