"""Starts the command, setting up the process before anything heavy is imported."""

import gc
import io
import os
import sys


def run() -> None:
    # Start-up, and a large model, are many long-lived objects that the collector would revisit.
    gc.set_threshold(200_000, 20, 100)
    # fpq has no use for numpy's BLAS threads, which spin on every core for a while after import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A tensor's name may not exist in the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")

    from fpqcli.main import app

    app(prog_name="fpq")


if __name__ == "__main__":
    run()
