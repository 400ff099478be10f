"""The values that a shell offers when Tab is pressed after an option."""

from collections.abc import Callable, Iterable

from fpq_kernels.internal import BACKENDS, SCALE_LAYOUTS
from fpqcli.results.metrics import METRICS
from fpqcli.settings.parsing import ORIENTATIONS


def _formats() -> Iterable[str]:
    from fpqcli.results.format_rows import format_catalogue

    return (row["format"] for row in format_catalogue())


def _engines() -> Iterable[str]:
    from fpqcli.engines import ENGINES

    return ENGINES


def _codes() -> Iterable[str]:
    from fpqcli.workflows.lint.codes import CODES

    return CODES


#: By the name of the option's field. Each is a function, so that no other run pays for its import.
_VALUES: dict[str, Callable[[], Iterable[str]]] = {
    "formats": _formats,
    "engines": _engines,
    "ignore": _codes,
    "orientation": lambda: ORIENTATIONS,
    "stored_scale_layout": lambda: SCALE_LAYOUTS,
    "backend": lambda: BACKENDS,
    "device": lambda: ("auto", "cpu", "cuda"),
    **dict.fromkeys(("metrics", "sort"), lambda: METRICS),
}


def completer(field: str) -> Callable[[str], list[str]] | None:
    """Returns the function that completes this option's value, or None if it takes any text."""

    def complete(incomplete: str) -> list[str]:
        done, comma, last = incomplete.rpartition(",")
        return [done + comma + value for value in _VALUES[field]() if value.startswith(last)]

    return complete if field in _VALUES else None
