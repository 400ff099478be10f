"""Names why a tensor is far from its original, by finding the reading that restores it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from fpq_kernels.internal import (
    Backend,
    ErrorSums,
    Format,
    Recipe,
    Sums,
    ValueSums,
    Window,
    parse_format,
    patches,
)
from fpqcli.checkpoints.folds import Fold
from fpqcli.checkpoints.pairing import Original, changed
from fpqcli.checkpoints.stored import Stored
from fpqcli.findings import Finding
from fpqcli.judging.bad_reference import bad_reference
from fpqcli.measuring.cases import Case
from fpqcli.runtime.progress import Advance
from fpqcli.workflows.lint.misreadings import Misreading, misreadings
from fpqcli.workflows.lint.rules.calibrated_weight import (
    MOST_SHORT_DB,
    calibrated_weight,
    is_calibrated,
)
from fpqcli.workflows.lint.rules.clipped_blocks import clipped_blocks
from fpqcli.workflows.lint.rules.damaged_rows import RowErrors

#: Another way of rounding can cost about the first. Only a calibration that trades weight error
#: for output error costs the second, and that is told by how its errors lie.
_SUSPECT_DB, _BROKEN_DB = 3.0, 6.0
#: On a Gaussian, by element type. An original that lies on the format's grid does better than
#: another exporter need do.
_USUAL_DB = {"nvfp4": 20.5, "e2m1": 18.5, "e4m3": 31.5, "e5m2": 25.5}
_SAMPLE_ITEMS = 1 << 18
_ADVICE = {
    "nibble-order": "Export it again, packed as its layout is.",
    "scale-layout": "Export it again, or pass --stored-scale-layout if your engine reads it so.",
    "inverted-global-scale": "A divisor and a multiplier were mixed up: export it again.",
    "scale-gain": "Check the exponent bias and the tensor scale, and export it again.",
}


@dataclass(frozen=True)
class _Quality:
    sqnr_db: float
    block_db: float

    @classmethod
    def of(cls, errors: ErrorSums) -> "_Quality":
        by_block = _decibels(errors.held_blocks, errors.block_ratio)
        return cls(_decibels(errors.xx, errors.error), by_block)


@dataclass(frozen=True)
class _Reading:
    case: Case
    changes: tuple[Misreading, ...]
    sqnr_db: float
    #: What the decoded values are too large by, if it takes that to fit.
    gain: float | None = None


def diagnosed(
    case: Case, others: Sequence[Original], backend: Backend[Any], advance: Advance
) -> tuple[tuple[ValueSums, Sums], list[Finding]]:
    """Each expert is judged by itself, since one among hundreds hardly moves their total.

    `others` are further ways in which the original might be arranged.
    """
    if case.column_factors is not None:
        # Undoing a smoothing enlarges some columns' errors. So it is judged as it was rounded.
        assert isinstance(case.basis, Original)
        basis, *smoothed = (
            changed(o, Fold(None, 1 / case.column_factors)) for o in (case.basis, *others)
        )
        _, findings = diagnosed(
            replace(case, basis=basis, column_factors=None), smoothed, backend, advance
        )
        scans = [case.scan(part, backend) for part in range(case.tensor.view.parts)]
        undone = [scan.measure([case.recipe(part)])[0] for part, scan in enumerate(scans)]
        return (ValueSums.total([scan.describe() for scan in scans]), Sums.total(undone)), findings
    values, sums = [], []
    suspects: list[tuple[float, int, _Quality, _Quality]] = []
    calibrated = None
    unusable = lesser = None
    for part in range(case.tensor.view.parts):
        scan = case.scan(part, backend)
        values.append(scan.describe())
        rows = RowErrors(case, scan, backend)
        (stored,) = scan.measure([case.recipe(part)], advance, rows.measure)
        sums.append(stored)
        found, aim = _Quality.of(stored.errors), _usual(case.format)
        # Each simulation can only lower the aim, so a tensor that meets it needs no more.
        for fmt in _peers(case.format):
            if _shortfall(found, aim) > _SUSPECT_DB:
                peer = _Quality.of(scan.measure([Recipe(fmt, case.columnwise)])[0].errors)
                aim = _Quality(min(aim.sqnr_db, peer.sqnr_db), min(aim.block_db, peer.block_db))
        if _shortfall(found, aim) > _SUSPECT_DB and stored.errors.xx:
            is_near = _shortfall(found, aim) <= MOST_SHORT_DB
            if is_near and is_calibrated(case, part, stored.errors, backend):
                calibrated = calibrated_weight(
                    case, f"{found.sqnr_db:.1f} dB as stored", aim.sqnr_db
                )
            else:
                suspects.append((_shortfall(found, aim), part, found, aim))
        if values[-1].nonfinite or (stored.errors.qq and not stored.errors.xx):
            problem = "holds NaN or Inf" if values[-1].nonfinite else "is all zeros"
            unusable = bad_reference(case.tensor, problem)
        peers = [Recipe(fmt, case.columnwise) for fmt in _peers(case.format)]
        lesser = lesser or clipped_blocks(case, scan, stored) or rows.damage(peers, part)
    total = ValueSums.total(values), Sums.total(sums)
    if unusable or not suspects:
        return total, list(filter(None, [unusable or lesser or calibrated]))
    _, part, found, aim = max(suspects, key=lambda suspect: suspect[0])
    subject = "columnwise, " * (case.columnwise and len(case.tensor.copies) > 1)
    if case.tensor.view.parts > 1:
        subject += f"expert {part}, the worst of {len(suspects):,} that fall short, is at "
    reading = _best_reading(case, others, part, backend)
    findings = list(_findings(case, subject, found, aim, reading))
    # A named cause says more than an unexplained error does, and an error more than a warning.
    is_named = any(finding.code != "unexplained-error" for finding in findings)
    is_mild = all(finding.severity != "error" for finding in findings)
    if lesser and not is_named and (is_mild or lesser.code == "clipped-blocks"):
        return total, [lesser]
    return total, findings


def _findings(
    case: Case, subject: str, found: _Quality, aim: _Quality, reading: _Reading
) -> Iterator[Finding]:
    name, stored = case.tensor.name, f"{subject}{found.sqnr_db:.1f} dB as stored"
    gained, short = reading.sqnr_db - found.sqnr_db, aim.sqnr_db - reading.sqnr_db
    if (gained > _SUSPECT_DB - 1 and short < _SUSPECT_DB) or short < _BROKEN_DB < gained:
        steps = [(change.code, change.description) for change in reading.changes]
        if reading.gain is not None:
            steps.append(("scale-gain", f"its values divided by {_factor(reading.gain)}"))
        how = " and ".join(words for _, words in steps)
        for code in dict.fromkeys(code for code, _ in steps):
            message = f"{stored}, {reading.sqnr_db:.1f} dB with {how}. {_ADVICE[code]}"
            yield Finding(code, "error", name, message)
    elif (below := aim.sqnr_db - found.sqnr_db) > _SUSPECT_DB:
        message = (
            f"{stored}, where {case.format} should reach {aim.sqnr_db:.1f} dB, and no other "
            "reading restores it. Check that the reference is its original, before any rotation "
            "or smoothing; `fpq stats --block worst:5` shows where they differ."
        )
        yield Finding(
            "unexplained-error", "error" if below > _BROKEN_DB else "warning", name, message
        )


def _best_reading(
    case: Case, others: Sequence[Original], part: int, backend: Backend[Any]
) -> _Reading:
    """Chosen on a sample, and then measured on the whole part."""
    assert isinstance(case.stored, Stored)
    assert isinstance(case.basis, Original)
    window = _sample(case, part, backend)
    readings = []
    for chosen in product(*([None, *kind] for kind in misreadings(case.tensor, case.stored))):
        taken, copy = tuple(filter(None, chosen)), case.stored
        for change in taken:
            copy = change.apply(copy)
        for basis in others or [case.basis]:
            other = replace(case, stored=copy, basis=basis)
            x = other.scan(part, backend).window(window)
            errors = backend.measure(x, other.recipe(part).for_window(*window)).errors
            readings += [_reading(other, taken, errors, fitted) for fitted in (False, True)]
    # The simplest of those that do about as well as any. A named cause goes before a bare factor.
    bar = max(reading.sqnr_db for reading in readings) - 1
    best = min(
        (reading for reading in readings if reading.sqnr_db >= bar),
        key=lambda r: (len(r.changes) + 1.5 * (r.gain is not None), -r.sqnr_db),
    )
    (whole,) = best.case.scan(part, backend).measure([best.case.recipe(part)])
    return _reading(best.case, best.changes, whole.errors, best.gain is not None)


def _reading(
    case: Case, taken: tuple[Misreading, ...], errors: ErrorSums, fitted: bool
) -> _Reading:
    if not (fitted and errors.xq and errors.qq):
        return _Reading(case, taken, _decibels(errors.xx, errors.error))
    # What is left of x once its projection on q is taken away.
    rest = max(0.0, errors.xx - errors.xq / errors.qq * errors.xq)
    return _Reading(case, taken, _decibels(errors.xx, rest), errors.xq / errors.xx)


def _sample(case: Case, part: int, backend: Backend[Any]) -> Window:
    """The first window that is not all zeros."""
    scan = case.scan(part, backend)
    windows = patches(scan.shape, min(_SAMPLE_ITEMS, backend.max_items))
    return next((w for w in windows if backend.describe(scan.window(w)).amax), windows[0])


def _usual(fmt: Format) -> _Quality:
    decibels = _USUAL_DB["nvfp4" if fmt.rule == "two_level" else fmt.element.name]
    return _Quality(decibels, decibels)


def _peers(fmt: Format) -> list[Format]:
    """Sound ways to have made it. A file does not record its scale rule."""
    if fmt.scale_dtype == "float8_e8m0fnu":
        return [fmt, replace(fmt, rule="floor")]
    if fmt.scale_bytes > 1 and fmt.block_cols:
        return [parse_format(f"fp8:{fmt.element.name}:128x128")]
    return [fmt]


def _shortfall(found: _Quality, aim: _Quality) -> float:
    """One outlier can carry `sqnr_db` while all else is wrong, so blocks count too."""
    return max(aim.sqnr_db - found.sqnr_db, aim.block_db - found.block_db - _BROKEN_DB)


def _factor(gain: float) -> str:
    power = round(math.log2(abs(gain)))
    exact = gain > 0 and power and abs(gain / 2.0**power - 1) < 0.05
    return f"2^{power}" if exact else f"{gain:.3g}"


def _decibels(signal: float, noise: float) -> float:
    if not (signal and noise):
        return -math.inf if noise else math.inf
    return 10 * (math.log10(signal) - math.log10(noise))
