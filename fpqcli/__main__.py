"""Starts the command, setting up the process before anything heavy is imported."""

import gc
import os
import sys

from fpqcli.runtime import process


def run() -> None:
    """Runs the `fpq` command as the whole of this process."""
    process.take_over()
    # Start-up, and a large model, are many long-lived objects that the collector would revisit.
    gc.set_threshold(200_000, 20, 100)
    # fpq has no use for numpy's BLAS threads, which spin on every core for a while after import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from fpqcli.commands.application import make_app
        from fpqcli.runtime import forking
        from fpqcli.runtime.lost_pages import survive_lost_pages

        # Once glibc has freed a block this large, it reuses smaller ones rather than unmap them.
        bytes(1 << 24)
        forking.allow()
        survive_lost_pages()
        make_app("".join(sys.argv[1:2]))(prog_name="fpq")
    except KeyboardInterrupt as stop:
        raise SystemExit(process.stopped(stop)) from None
    finally:
        # This spares the collection at exit. Triton would report what that left as leaks.
        (gc.unfreeze if "torch" in sys.modules else gc.freeze)()


if __name__ == "__main__":
    run()
