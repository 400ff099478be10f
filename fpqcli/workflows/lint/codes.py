"""The codes of the findings that `fpq lint` reports."""

#: What --ignore takes.
CODES = (
    *("nonfinite-scale", "nonfinite-value", "bad-global-scale", "missing-scale", "orphan-scale"),
    *("scale-shape", "fused-scale-mismatch", "inverted-global-scale", "config-mismatch"),
    *("fused-format-mismatch", "scale-name", "must-stay-unquantized", "stray-tensor"),
    *("engine-refusal", "missing-layer", "zeroed-values", "input-range", "missing-tensor"),
    *(
        "changed-tensor",
        "changed-setting",
        "kv-range",
        "bad-reference",
        "damaged-rows",
        "clipped-blocks",
    ),
    *("index-mismatch", "tp-split", "nibble-order", "scale-layout", "scale-gain"),
    *("unexplained-error", "unchecked", "no-scale", "unread-file", "scale-layout-guess"),
    *("unpaired-reference", "paired-by-guess", "rearranged", "quantized-reference"),
    *("unmatched-pattern", "backend-fallback", "joined-ranks", "partial-tensor", "hub-cache"),
    *("config-passed-over", "calibrated-weight"),
)
