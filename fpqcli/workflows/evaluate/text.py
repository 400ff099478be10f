"""Chooses the tokens that `fpq eval` runs."""

from typing import Any

from fpqcli.findings import Finding
from fpqcli.models.streaming import tokens as token_sources
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.models.text.sequences import Ids, digest_of
from fpqcli.results.rows import Row
from fpqcli.runtime.progress import Stages
from fpqcli.workflows.evaluate.request import EvalRequest

_SAMPLED = "no text was given, so it was sampled from the original model. Pass yours with --text."


def chosen_tokens(
    request: EvalRequest,
    model: StreamedModel,
    steps: int | None,
    stage: Stages,
    findings: list[Finding],
) -> tuple[Ids, Row]:
    """Returns the ids, and what the report says of them under `text`."""
    sizes, ranks = (steps, request.length), request.compute.ranks
    if request.text is not None:
        tokens, source = token_sources.tokens_of_text(request.text, model, *sizes), "text"
    elif request.tokens is not None:
        tokens, source = token_sources.tokens_of_file(request.tokens, model, *sizes), "tokens"
    else:
        with stage("sampled", "tokens") as progress:
            sample = token_sources.sampled_tokens
            own: Any = None if ranks.rank else sample(model, *sizes, request.seed, progress)
        tokens, source = ranks.exchange(own)[0], "sampled"
        findings.append(Finding("sampled-text", "info", None, _SAMPLED))
    count, length = tokens.shape
    digest = digest_of(ids := tokens.numpy())
    return ids, {"source": source, "sequences": count, "length": length, "sha256": digest}
