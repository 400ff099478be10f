"""Turns a corpus into sequences of token ids.

They are the rows of one array. A row that is shorter than the longest ends in ABSENT, and no model
is ever run on that.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fpqcli.errors import FileError, FpqError
from fpqcli.models.text.corpus import Corpus
from fpqcli.models.text.records import Record

Ids = NDArray[np.int64]
ABSENT = -1
#: The sequences that are cut from prose by default, and their length.
TEXT_SHAPE = 16, 512
#: More than any ordinary text has. Of a longer text, only this much is tokenized.
_CHARACTERS_PER_TOKEN = 32
_TOO_SHORT = "the text gives fewer than two tokens. Check it, and the model's tokenizer."


def sequences(tokenizer: Any, corpus: Corpus, count: int | None, length: int) -> Ids:
    """Up to `count` rows: the first records, or equal runs that are spread over the prose.

    With no count, records are taken until they have as many tokens as prose would give.
    """
    first = tokenizer.bos_token_id
    opening = [first] if tokenizer("a")["input_ids"][:1] == [first] else []
    if not corpus.has_records:
        return _of_prose(tokenizer, opening, corpus, count or TEXT_SHAPE[0], length)
    rows, total = list[list[int]](), 0
    for record in corpus.records():
        if len(ids := _of_record(tokenizer, opening, record, length)[:length]) > 1:
            rows.append(ids)
            total += len(ids)
        if len(rows) == count or (count is None and total >= TEXT_SHAPE[0] * length):
            break
    if not rows:
        raise FpqError(_TOO_SHORT)
    return padded(rows)


def padded(rows: list[list[int]]) -> Ids:
    """The array of some sequences."""
    longest = max(map(len, rows))
    return np.array([row + [ABSENT] * (longest - len(row)) for row in rows], np.int64)


def digest_of(ids: Ids) -> str:
    """Tells these sequences from any others."""
    return hashlib.sha256(str(list(ids.shape)).encode() + ids.astype("<i8").tobytes()).hexdigest()


def runs_in(ids: Ids, size: int) -> set[tuple[int, ...]]:
    """Every run of this many tokens that the sequences have."""
    tokens = ids[ids != ABSENT].tolist()
    return set(zip(*(tokens[n:] for n in range(size)), strict=False))


def _of_prose(tokenizer: Any, opening: list[int], corpus: Corpus, count: int, length: int) -> Ids:
    tokens = _ids(tokenizer, corpus.spread(count, length * _CHARACTERS_PER_TOKEN))
    size = min(length - len(opening), len(tokens))
    if not size or size + len(opening) < 2:
        raise FpqError(_TOO_SHORT)
    count = min(count, len(tokens) // size)
    starts = (n * (len(tokens) // count) for n in range(count))
    return padded([opening + tokens[start : start + size] for start in starts])


def _of_record(tokenizer: Any, opening: list[int], record: Record, length: int) -> list[int]:
    most = length * _CHARACTERS_PER_TOKEN
    if isinstance(record.content, str):
        ids = _ids(tokenizer, record.content[:most])
        return ids if ids[:1] == opening else opening + ids
    if not tokenizer.chat_template:
        advice = "Pass a model that has one, or name a field of plain text with --column."
        raise FileError(record.place, f"it is a chat, and the model has no chat template. {advice}")
    try:
        text = record.content and tokenizer.apply_chat_template(
            record.content, tools=record.tools or None, tokenize=False
        )
    except Exception as error:  # A template raises whatever it likes.
        why = str(error).partition("\n")[0].rstrip(".")
        raise FileError(record.place, f"the model's chat template refuses it ({why}).") from None
    return _ids(tokenizer, (text or "")[:most])  # The template has written the special tokens.


def _ids(tokenizer: Any, text: str) -> list[int]:
    text = text.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair.
    ids: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return ids
