"""The exponents of an MX weight are too small, so nearly every block's largest values clip."""

from dataclasses import replace
from typing import Any

from fpq_kernels.internal import Recipe, Scan, Sums
from fpqcli.findings import Finding
from fpqcli.measuring.cases import Case

#: The OCP rule is the tightest that is sound, and on a Gaussian clips under one value in a block.
_PER_BLOCK, _OVER_OCP = 1.0, 2.5


def clipped_blocks(case: Case, scan: Scan[Any], stored: Sums) -> Finding | None:
    """Compares how many values clip with how many the OCP scale rule would clip."""
    clipped, fmt = stored.errors.overflow, case.format
    if fmt.scale_dtype != "float8_e8m0fnu" or clipped <= _PER_BLOCK * stored.scales.block_count:
        return None
    (ocp,) = scan.measure([Recipe(replace(fmt, rule="floor"), case.columnwise)])
    if clipped <= _OVER_OCP * ocp.errors.overflow:
        return None
    shares = (100 * count / stored.errors.count for count in (clipped, ocp.errors.overflow))
    message = (
        "its scales clip {:.1f}% of its values, where the OCP rule would clip {:.1f}%. The "
        "exponents seem to be rounded down. Export it again with them rounded up."
    )
    return Finding("clipped-blocks", "error", case.tensor.name, message.format(*shares))
