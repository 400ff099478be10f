"""The tokenizer beside a model is not its original's, so the model would be given other ids."""

from typing import Any

from fpqcli.checkpoints.containers.files import parse_json_object
from fpqcli.checkpoints.layouts.pool import table
from fpqcli.checkpoints.opening import find_folder
from fpqcli.checkpoints.tensors import Checkpoint, model_config
from fpqcli.findings import Finding
from fpqcli.judging.review import Review
from fpqcli.settings.rules import SETTING, Selection

_TOKENIZER, _ADAPTER = "tokenizer.json", "adapter_config.json"
_GGUF_TOKENS = "tokenizer.ggml.tokens"
#: Each release of transformers saves these in its own way, so a difference proves nothing.
_OTHER_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.model",
    "generation_config.json",
)


def changed_tokenizer(checkpoint: Checkpoint, original: Checkpoint, selection: Selection) -> Review:
    """Fails a token that has another id. Any other difference in these files is only listed."""
    review, name = Review(), f"{SETTING}tokenizer"
    if not selection.covers(name):
        return review
    if original.container == "gguf":
        return _of_gguf(checkpoint.metadata, original.metadata, name)
    if not model_config(original):
        return review
    folders = [find_folder(side.label, [])[0] for side in (checkpoint, original)]
    differing, absent = [], []
    for file in filter(folders[1].has, (_TOKENIZER, *_OTHER_FILES)):
        if checkpoint.container == "gguf" or not folders[0].has(file):
            absent.append(file)
            continue
        ours, theirs = (folder.file(file) for folder in folders)
        if (new := ours.contents()) == (old := theirs.contents()):
            continue
        if file == _TOKENIZER:
            ids, expected = (
                _ids(parse_json_object(*side, "it")) for side in ((ours, new), (theirs, old))
            )
            if moved := [token for token, number in expected.items() if ids.get(token) != number]:
                message = (
                    f"{len(moved):,} of the original's tokens, such as {moved[0]!r}, are missing "
                    f"or have other ids in its {_TOKENIZER}. Copy the original's tokenizer."
                )
                review.findings.append(Finding("changed-setting", "error", name, message))
                continue
        differing.append(file)
    if folders[0].has(_ADAPTER) and not folders[1].has(_ADAPTER):
        review.not_checked.append(f"{_ADAPTER}, which makes transformers load an adapter too")
    review.leave_out(differing, "saved otherwise than the original's")
    review.not_checked += ["its tokenizer"] * any("token" in file for file in absent)
    return review


def _of_gguf(ours: dict[str, Any], theirs: dict[str, Any], name: str) -> Review:
    """A list of tokens of another length may only be padded, which a checksum cannot show."""
    review, keys = Review(), sorted(k for k in ours.keys() | theirs if k.startswith("tokenizer."))
    new, old = (metadata.get(_GGUF_TOKENS) for metadata in (ours, theirs))
    if isinstance(new, tuple) and isinstance(old, tuple) and new[0] <= old[0] and new != old:
        message = "its tokens are not the original's. Convert it with the original's tokenizer."
        review.findings.append(Finding("changed-setting", "error", name, message))
        keys.remove(_GGUF_TOKENS)
    review.leave_out([k for k in keys if ours.get(k) != theirs.get(k)], "not as in the original")
    return review


def _ids(tokenizer: dict[str, Any]) -> dict[str, object]:
    """A BPE's vocabulary maps tokens to ids, and a unigram model's lists them with their scores."""
    vocabulary, added = table(tokenizer.get("model")).get("vocab"), tokenizer.get("added_tokens")
    if isinstance(vocabulary, list):
        vocabulary = {
            str(item[0]): n for n, item in enumerate(vocabulary) if item and isinstance(item, list)
        }
    extra = map(table, added if isinstance(added, list) else ())
    return {**table(vocabulary), **{str(token.get("content")): token.get("id") for token in extra}}
