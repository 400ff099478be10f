"""A watched step on the Triton kernels: one wait, and the CPU's figures."""

import pytest
import torch

from fpqcli.models.local_tensors import Weight
from fpqcli.models.taps import Seen
from fpqcli.models.watching.step import Settings, WatchedStep
from fpqcli.settings.recipes import formats_of
from gpu.chips import on
from gpu.watching import counting_waits
from support.tensors import gaussian
from support.watching import assert_same_figures


@on("fmt", [(90, "mxfp8")], [(100, "nvfp4:train")])
def test_a_step_waits_once_and_gives_the_figures_of_the_cpu(device, fmt):
    def rows(device, backend):
        x, w, g = (gaussian(64, 128, seed=n).to(device, torch.bfloat16) for n in range(3))
        step = WatchedStep(
            0,
            Settings(
                lambda _: {fmt: formats_of(fmt, {})},
                lambda _: None,
                bool,
                None,
                pytest.fail,
                backend,
            ),
        )
        with counting_waits() as waits:
            for name in "ab":
                step.add(Seen(name, x, Weight(torch.cat([w, w]))), False)(g)
            return step.rows(1), len(waits)

    rows(device, "triton")  # The first use of each kernel waits for its self-check.
    found, waits = rows(device, "triton")
    # An amax that is given on the CPU is read in order to check it.
    assert waits == 1 or (device, fmt) == ("cpu", "nvfp4:train")
    assert_same_figures(found, rows("cpu", None)[0], 1e-4)
