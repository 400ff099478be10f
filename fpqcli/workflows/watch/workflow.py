"""Finds the layers that `fpqcli.watch` is to watch, and works out the formats of each."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fpqcli.checkpoints.containers.dtypes import BITS
from fpqcli.checkpoints.dumps import member_name
from fpqcli.errors import FpqError
from fpqcli.findings import Finding
from fpqcli.measuring.blocks.choice import parse_blocks
from fpqcli.measuring.watch_log.files import PRODUCT_ROLES, TENSOR_ROLES
from fpqcli.models.linear_layers import find_layers
from fpqcli.models.module_names import stages_of
from fpqcli.models.watching.loggers import loggers_of
from fpqcli.models.watching.session import Watch
from fpqcli.models.watching.step_ends import stepping_optimizer
from fpqcli.models.watching.watcher import Watcher
from fpqcli.settings.globs import GlobIndex
from fpqcli.settings.recipes import Formats, formats_of
from fpqcli.settings.rules import DEFAULT_FORMATS
from fpqcli.workflows.watch.request import WatchRequest


def make_watcher(
    request: WatchRequest, model: Any, optimizer: Any, is_driven: bool = False
) -> Watcher:
    """Finds the layers. If `is_driven`, the caller will say where each step ends."""
    if not request.path:
        raise FpqError("watch needs the path of a folder for its log.")
    selection = request.selection
    layers = find_layers(model, request.include, request.exclude, request.layers)
    formats: dict[str, dict[str, Formats]] = {}
    for layer in layers.names:
        settings = selection.settings_of_any(layer, member_name(layer, "weight"))
        # A plain dtype leaves a layer in high precision.
        names = (name for name in settings.formats or DEFAULT_FORMATS if name not in BITS)
        scaled = {name: formats_of(name, request.cookbook) for name in names}
        formats |= {layer: scaled} if scaled and not settings.skip else {}
    if not formats:
        raise FpqError("the rules leave no layer with a format to watch.")
    findings = [*selection.findings, *_idle_rules(request, layers.names)]
    choice = request.blocks
    watch = Watch(
        stages=(stages := stages_of(model)),
        folder=Path(request.path),
        layers=replace(layers, taps=[t for t in layers.taps if formats.keys() & t.layers]),
        formats=formats,
        limits=request.checked_limits,
        every=request.every,
        start_step=request.start_step,
        optimizer=stepping_optimizer(optimizer, stages, is_driven),
        blocks=None
        if choice is None or choice is False
        else parse_blocks("0" if choice is True else str(choice)),
        loggers=loggers_of(request.log),
        log_each_layer=request.log_each_layer,
        findings=findings,
        is_driven=is_driven,
    )
    return Watcher(watch)


def _idle_rules(request: WatchRequest, layers: list[str]) -> list[Finding]:
    """A rule that gives formats must match a layer. One that only limits may match a role too."""
    rules = [rule for rule in request.selection.rules if rule.source]
    index, used = GlobIndex([rule.match for rule in rules]), set()
    for layer in layers if rules else ():
        for role in ("", *TENSOR_ROLES, *PRODUCT_ROLES):
            matched = index.matching(member_name(layer, role) if role else layer)
            used |= {n for n in matched if role in ("", "weight") or not rules[n].formats}
    return [
        Finding("unmatched-pattern", "warning", None, f"the rule for {r.match!r} matches no layer.")
        for n, r in enumerate(rules)
        if n not in used
    ]
