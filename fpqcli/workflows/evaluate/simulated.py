"""Says which variants of the original to simulate, and builds them."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.errors import FpqError
from fpqcli.models.streaming.model import StreamedModel
from fpqcli.quantizing.assignment import Assignment, assign
from fpqcli.quantizing.methods.method import Method
from fpqcli.quantizing.simulation import simulated_model
from fpqcli.runtime.progress import Stages
from fpqcli.settings.rules import DEFAULT_FORMATS, Selection
from fpqcli.workflows.evaluate.request import EvalRequest


class Wanted(NamedTuple):
    """One simulation: the rules that give its layers their formats, and how they are rounded."""

    selection: Selection
    method: Method


def wanted_simulations(request: EvalRequest, is_stored: bool) -> dict[str, Wanted]:
    """By the variant's name, which has its method after a plus sign if there are several."""
    selections = _selections(request.selection, is_stored)
    for name in (name for name in selections if name in BITS and not request.cache_format):
        raise FpqError(
            f"{name} is a plain dtype, so there is nothing to simulate. See --dtype and --kv-cache."
        )
    methods = request.asked_methods or [request.usual_method]
    if len(methods) > 1 and not selections:
        raise FpqError("--method compares simulations. Name their format with --format.")
    return {
        name + f"+{method.name}" * (len(methods) > 1 and name not in BITS): Wanted(
            selection, method
        )
        for name, selection in selections.items()
        for method in methods
    }


def simulations(
    request: EvalRequest,
    wanted: dict[str, Wanted],
    original: StreamedModel,
    stage: Stages,
    scratch: ExitStack,
) -> Iterator[tuple[StreamedModel, Assignment]]:
    """Refuses what it can before any calibration. What those choose lasts as long as `scratch`."""
    checkpoint, weight_only = original.variant.checkpoint, request.is_weight_only
    assignments = {
        name: assign(checkpoint, *each, request.inputs, weight_only=weight_only, simulated=True)
        for name, each in wanted.items()
    }
    for name, assignment in assignments.items():
        folder = Path(scratch.enter_context(TemporaryDirectory(prefix="fpq-")))
        request.run_calibration(assignment, folder, stage)
        yield simulated_model(name, assignment, original, request.cache_format), assignment


def _selections(selection: Selection, is_stored: bool) -> dict[str, Selection]:
    """A stored checkpoint gets simulations beside it only from `--format` and `--rule`."""
    at = next(n for n, rule in enumerate(selection.rules) if not rule.source)
    given, flags, configured = selection.rules[:at], selection.rules[at], selection.rules[at + 1 :]
    has_rules, has_plan = (any(r.quantizes for r in rules) for rules in (given, configured))
    has_plan &= not is_stored
    formats = flags.formats or (() if has_rules or has_plan or is_stored else DEFAULT_FORMATS)

    def having(names: tuple[str, ...] | None) -> Selection:
        return replace(selection, rules=[*given, replace(flags, formats=names), *configured])

    if any(rule.formats for rule in given) and len(formats) == 1:
        return {"plan": having(formats)}
    found = {name: having((name,)) for name in formats}
    return found | ({"plan": having(None)} if has_plan or (has_rules and not formats) else {})
