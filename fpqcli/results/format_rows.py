"""The rows of `fpq formats`: each format, and each of its options by itself."""

from fpq_kernels.internal import FAMILIES, parse_format
from fpqcli.results.rows import Row


def format_catalogue() -> list[Row]:
    """A row for each format and option, with its block, scale and bits per element."""
    rows = []
    for name, family in FAMILIES.items():
        rows.append(_row(name, family.meaning))
        for option in family.options:
            if option.changes:
                spelling = ":".join(filter(None, (name, option.needs, option.name)))
                rows.append(_row(spelling, option.meaning))
    return rows


def _row(spelling: str, meaning: str) -> Row:
    """Bits are those of a large matrix, beside which a scale for each row or tensor is nothing."""
    fmt = parse_format(spelling)
    # A tile's one-byte scale is stored once for each of its rows.
    shared_by = fmt.block_cols * (fmt.block_rows if fmt.scale_bytes > 1 else 1)
    return {
        "format": fmt.name,
        "element": fmt.element.name,
        "block": [fmt.block_rows or None, fmt.block_cols or None],
        "scale_dtype": fmt.scale_dtype,
        "bits_per_element": fmt.element.bits
        + (8 * fmt.scale_bytes / shared_by if shared_by else 0.0),
        "meaning": meaning,
    }
