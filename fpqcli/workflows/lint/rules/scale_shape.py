"""A weight's scales do not fit its blocks, or are padded where engines expect none."""

from collections.abc import Iterator

from fpqcli.engines.loading import NEED_COMPACT_SCALES
from fpqcli.engines.roles import module_of
from fpqcli.findings import Finding
from fpqcli.judging.modules import Modules


def broken_tensors(modules: Modules, layout_given: bool) -> Iterator[Finding]:
    """Reports weights that could not be read for their scales, and needless padding."""
    for tensor in modules.broken:
        if tensor.fault == "scale-shape":
            message = f"{tensor.reason}. Check the block size, and export it again."
            yield Finding("scale-shape", "error", tensor.name, message)
        elif module_of(tensor.name) not in modules.out_of_reach:
            advice = "Lint the whole folder, or else export it again."
            yield Finding("missing-scale", "error", tensor.name, f"{tensor.reason}. {advice}")
    if layout_given or "config.json" not in modules.archive.configs:
        return
    for tensor in modules.quantized:
        copy = tensor.copies[0]
        if copy.size.padding_bytes and tensor.producer in NEED_COMPACT_SCALES and copy.scales.array:
            message = (
                f"its scales are padded to {list(copy.scales.array.shape)}, but engines expect "
                "one for each block. Export it again without padding or swizzling."
            )
            yield Finding("scale-shape", "error", tensor.name, message)
