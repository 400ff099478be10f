"""The codes of the findings that `fpq lint` reports."""

#: What --ignore takes.
CODES = (
    *("nonfinite-scale", "nonfinite-value", "bad-global-scale", "missing-scale", "orphan-scale"),
    *("scale-shape", "fused-scale-mismatch", "inverted-global-scale", "config-mismatch"),
    *("index-mismatch", "tp-split", "nibble-order", "scale-layout", "scale-gain"),
    *("unexplained-error", "unchecked", "no-scale", "unread-file", "scale-layout-guess"),
    *("unpaired-reference", "paired-by-guess", "rearranged", "quantized-reference"),
    *("unmatched-pattern", "backend-fallback"),
)
