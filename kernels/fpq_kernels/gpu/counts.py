# mypy: allow-untyped-decorators, disable-error-code="import-untyped"
"""A histogram that a program keeps in shared memory, and adds to the global one when it ends.

Nearly all blocks share a few scales, so global atomics would queue up on a few addresses. In shared
memory the chip adds a warp's equal increments in one step. Triton has no name for that memory, and
its `tl.histogram` takes about 50 instructions an item, so these are written in PTX.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def _declaration(bins: int) -> str:
    return f"{{ .shared .align 4 .b32 fpq_counts[{bins}]; mov.u32 $0, fpq_counts; }}"


@triton.jit
def _on(TEXT: tl.constexpr, addresses: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(TEXT, "=r,r", [addresses], tl.int32, False, 1)


@triton.jit
def begin(BINS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The address of `BINS` counters, all zero. There is a spare one after them."""
    ROOM: tl.constexpr = (BINS + S.threads) // S.threads * S.threads
    counts = tl.inline_asm_elementwise(_declaration(ROOM), "=r", [], tl.int32, False, 1)
    for n in tl.static_range(ROOM // S.threads):
        _on("st.shared.u32 [$1], 0;", counts + 4 * (n * S.threads + tl.arange(0, S.threads)))
    tl.debug_barrier()
    return counts


@triton.jit
def add(counts: tl.tensor, bins: tl.tensor) -> None:
    """Adds one for each run. No two threads may hold the same run."""
    _on("red.shared.add.u32 [$1], 1;", counts + 4 * bins)


@triton.jit
def end(counts: tl.tensor, totals: tl.tensor, BINS: tl.constexpr, S: tl.constexpr) -> None:
    """Adds the counters that are not zero to `totals`. Integers add up alike in any order."""
    tl.debug_barrier()
    for n in tl.static_range((BINS + S.threads - 1) // S.threads):
        bins = n * S.threads + tl.arange(0, S.threads)
        count = _on("ld.shared.u32 $0, [$1];", counts + 4 * bins).to(tl.int64)
        tl.atomic_add(totals + bins, count, (count > 0) & (bins < BINS), sem="relaxed")
