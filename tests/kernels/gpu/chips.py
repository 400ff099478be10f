"""Runs one test body on compiled PTX for chosen targets, and on a CUDA device if there is one."""

import os
from collections.abc import Iterable

import pytest

from fpqcli.results.format_rows import format_catalogue

TARGETS = (80, 89, 90, 100, 120)
#: A target and an orientation for each line of `fpq formats`.
LISTED = [
    (TARGETS[n % len(TARGETS)], row["format"], n % 2 == 1)
    for n, row in enumerate(sorted(format_catalogue(), key=lambda row: "search" in row["format"]))
]


def on(
    names: str, cases: Iterable[tuple], exhaustive: Iterable[tuple] = ()
) -> pytest.MarkDecorator:
    """Each case is a target and then the values of `names`. The test takes `device` too.

    Compiling is what takes the time, so cases spread over the targets and do not multiply by them.
    FPQ_ALL_TARGETS=1 multiplies. The `exhaustive` cases run only in `make test-all`.
    """
    parameters = {}
    marked = [*((case, pytest.mark.exhaustive) for case in exhaustive), *((c, ()) for c in cases)]
    for (target, *values), marks in marked:
        label = "-".join(str(value).removeprefix("torch.") for value in values)
        for arch in TARGETS if os.environ.get("FPQ_ALL_TARGETS") else (target,):
            parameters[f"sm_{arch}-{label}"] = ((arch, *values), marks)
        parameters[f"cuda-{label}"] = (("cuda", *values), pytest.mark.gpu)
    return pytest.mark.parametrize(
        ("device", *names.split()),
        [
            pytest.param(*values, marks=marks, id=label.rstrip("-"))
            for label, (values, marks) in parameters.items()
        ],
        indirect=["device"],
    )
