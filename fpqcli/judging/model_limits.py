"""Holds the figures of a whole model, under one variant or recipe, to `--min` and `--max`."""

from collections.abc import Iterator, Mapping, Sequence

from fpqcli.errors import FpqError
from fpqcli.results.rows import Row, tensor_name
from fpqcli.results.verdict import Failure, is_within, past_limit_text
from fpqcli.settings.rules import LimitKey, Rule


def require_limits_apply(limits: Mapping[LimitKey, float], names: Sequence[str]) -> None:
    """Raises for a limit that is on none of the rows of these names."""
    for key in limits:
        if not any(key.covers(name) for name in names):
            problem = f"the limit {key} applies to none of the variants"
            raise FpqError(f"{problem}, which are {', '.join(names)}.")


def broken_limits(row: Row, limits: Mapping[LimitKey, float], main: str) -> Iterator[Failure]:
    """A row without its `main` figure gave NaN, and has already failed for that."""
    name = tensor_name(row)
    for (side, metric, _), bound in Rule(limits=limits).limits_for(name).items():
        if (value := row[metric]) is None and row[main] is not None:
            raise FpqError(
                f"{name} has no {metric}, so its limit cannot be checked. Run more sequences."
            )
        if value is not None and not is_within(side, value, bound):
            message = f"{metric} {past_limit_text(side, value, bound)}."
            yield Failure(
                code="limit", name=name, metric=metric, limit=bound, value=value, message=message
            )
