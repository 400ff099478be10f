"""A setting that changes what the model computes differs from the original's."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from fpqcli.checkpoints.containers.archive import Archive
from fpqcli.checkpoints.tensors import Checkpoint
from fpqcli.engines import model_settings, roles
from fpqcli.engines.model_settings import ROPE_FACTORS, Settings, config_settings, gguf_settings
from fpqcli.families import plain_gguf_family
from fpqcli.findings import Finding, Severity
from fpqcli.judging.review import Review
from fpqcli.settings.rules import SETTING, Selection

#: These bound what the model takes, or say where it stops, but change no logit. They only warn.
_MILD = re.compile(
    r"(bos|eos)_token_id$|max_position_embeddings$|^(context_length|model_max_length|max_seq_len)$"
    r"|nextn|(^|_)mtp_"
)
#: The text of any other key may be a remark.
_MEANINGFUL_TEXT = re.compile(
    r"(^|_|\.)(act|activation|type|func|function|fn|method|mode|architecture)$"
)
#: An fp32 number in a GGUF file stands for the decimal one in config.json.
_ROUNDING = 1e-6
_SHOWN_CHARACTERS = 60


def changed_settings(checkpoint: Checkpoint, original: Checkpoint, selection: Selection) -> Review:
    """Compares the settings of each model that both checkpoints hold."""
    review, theirs = Review(), dict(original.archives)
    has_head = any(roles.is_head(t.name) and len(t.shape or ()) == 2 for t in checkpoint.tensors)
    left_out = []
    for prefix, archive in checkpoint.archives:
        if (other := theirs.get(prefix)) is None:
            review.not_checked += [f"the settings of {prefix or checkpoint.label}"] * has_settings(
                archive
            )
            continue
        ours, expected = comparable_settings(archive, other, review)
        if has_head and ours.get("tie_word_embeddings") is False:
            del ours["tie_word_embeddings"]  # The head is compared with the original's embedding.
        for key, severity, message in _changes(ours, expected, review):
            if selection.covers(name := f"{SETTING}{prefix}{key}"):
                review.findings.append(Finding("changed-setting", severity, name, message))
            else:
                left_out.append(name)
    review.leave_out(left_out, "left out as asked")
    return review


def has_settings(archive: Archive) -> bool:
    """Whether an archive comes with any settings of a model."""
    return bool(gguf_settings(archive)[0] if archive.container == "gguf" else _config(archive))


def comparable_settings(
    ours: Archive, theirs: Archive, review: Review
) -> tuple[Settings, Settings]:
    """The settings that both have, in one spelling. The others join what was not checked."""
    sides = ours, theirs
    if not all(map(has_settings, sides)):
        if any(map(has_settings, sides)):
            review.not_checked.append("the model's settings, since only one side has any")
        return {}, {}
    in_gguf = [archive.container == "gguf" for archive in sides]
    if all(in_gguf):
        a, b = (named | others for named, others in map(gguf_settings, sides))
        return dict.fromkeys(b) | a, dict.fromkeys(a) | b
    if any(in_gguf):
        return _with_gguf(*sides, review) if in_gguf[0] else _with_gguf(theirs, ours, review)[::-1]
    configs = [_config(archive) for archive in sides]
    a, b = map(config_settings, configs)
    if ("text_config" in configs[0]) != ("text_config" in configs[1]):
        # One is the language model of the other, whose towers `missing-tensor` reports.
        a, b = (
            {k: side[k] for k in a.keys() & b.keys() - {"model_type", "architectures"}}
            for side in (a, b)
        )
    if a.keys() != b.keys() and a.get("model_type") == b.get("model_type"):
        # A newer transformers saves defaults that an older one left out.
        full_a, full_b = map(model_settings.with_defaults, configs)
        if full_a and full_b:
            shared = a.keys() & b.keys()
            a, b = (
                full | {k: side[k] for k in shared} for side, full in ((a, full_a), (b, full_b))
            )
        elif ("rope_theta" in a) != ("rope_theta" in b) and not any(
            k.startswith("rope.") for k in a | b
        ):
            a, b = ({"rope_theta": 10000.0} | side for side in (a, b))  # Most models' default.
    lone = sorted(key for key in a.keys() ^ b.keys() if (a | b)[key] is not None)
    review.leave_out([f"{SETTING}{key}" for key in lone], "set on one side only")
    return a, b


def _with_gguf(gguf: Archive, other: Archive, review: Review) -> tuple[Settings, Settings]:
    (found, about), config = gguf_settings(gguf), _config(other)
    expected = config_settings(config)
    if "rope_type" in found and "rope_theta" not in expected:
        expected = model_settings.with_defaults(config) or expected
    if not plain_gguf_family(about["architecture"]):
        review.not_checked.append(
            f"the settings that llama.cpp derives for {about['architecture']}"
        )
    if ROPE_FACTORS in about and expected.get("rope_type") == found.get("rope_type") == "llama3":
        try:
            wanted = model_settings.llama3_factors(expected)
        except (KeyError, TypeError):
            review.not_checked.append(ROPE_FACTORS)
        else:
            stored = np.array(about[ROPE_FACTORS])
            if stored.shape != wanted.shape or not np.allclose(stored, wanted, rtol=1e-3):
                found[ROPE_FACTORS], expected[ROPE_FACTORS] = stored.tolist(), wanted.tolist()
    return found, expected


def _changes(
    ours: Settings, theirs: Settings, review: Review
) -> Iterator[tuple[str, Severity, str]]:
    remarks = []
    # Some kinds of rotary scaling are worked out from the context's length.
    scales_by_length = theirs.get("rope_type") in ("dynamic", "longrope") or (
        theirs.get("rope_type") == "yarn" and "rope.original_max_position_embeddings" not in theirs
    )
    for key in (key for key in ours if key in theirs and not _is_same(ours[key], theirs[key])):
        new, old = ours[key], theirs[key]
        if isinstance(new, str) and not _MEANINGFUL_TEXT.search(key):
            remarks.append(f"{SETTING}{key}")
            continue
        is_padding = key == "vocab_size" and type(new) is type(old) is int and new > old
        is_mild = _MILD.search(key) and not key.startswith("rope.")
        is_mild = is_mild and not (key == "max_position_embeddings" and scales_by_length)
        change = f"it is {_shown(new)}, but the original's is {_shown(old)}."
        if is_mild or is_padding:
            yield key, "warning", change
        else:
            advice = f"If that is meant, pass --exclude {SETTING}{key}."
            yield key, "error", f"{change} That changes what the model computes. {advice}"
    review.leave_out(remarks, "whose text differs, and whose effect fpq does not know")


def _config(archive: Archive) -> dict[str, Any]:
    return archive.configs.get("config.json") or archive.configs.get("params.json", {})


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_same, a, b))
    if isinstance(a, float) and isinstance(b, int | float) and abs(b) < 1e300:
        return math.isclose(a, b, rel_tol=_ROUNDING)
    return a == b or (isinstance(b, float) and type(a) is int and _is_same(b, a))


def _shown(value: object) -> str:
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
