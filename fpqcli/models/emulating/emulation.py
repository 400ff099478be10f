"""The context manager that `fpqcli.emulate` returns."""

import itertools
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import torch

from fpq_kernels.checked import require_checked
from fpq_kernels.internal import parse_format
from fpqcli.errors import FpqError
from fpqcli.models.emulating.seams import Gemm, Seam, seam_of
from fpqcli.models.emulating.seeds import new_state
from fpqcli.models.job import rank_and_size
from fpqcli.models.taps import Tap
from fpqcli.settings.recipes import EXACT, Formats

_unseeded = itertools.count()
#: The modules that are being emulated, by their identities.
_taken: set[int] = set()


class Emulation:
    """Within its `with` block, the chosen layers multiply quantized operands."""

    def __init__(
        self, taps: Sequence[Tap], formats: Mapping[str, Formats], seed: int | None
    ) -> None:
        self._seams, self._seed, self._undo = list(map(seam_of, taps)), seed, ExitStack()
        self.gemms = [gemm for seam in self._seams for gemm in seam.gemms]
        self.use(formats)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that are quantized."""
        return [layer for gemm in self.gemms if gemm.formats != EXACT for layer in gemm.layers]

    def use(self, formats: Mapping[str, Formats]) -> None:
        """Gives each layer its recipe. One that has none is exact."""
        for gemm in self.gemms:
            gemm.formats, *others = dict.fromkeys(formats.get(name, EXACT) for name in gemm.layers)
            if others:
                problem = (
                    f"one grouped product runs all of {gemm.name}, but they have different recipes"
                )
                raise FpqError(f"{problem}. Give them the same rule.")

    def take_idle(self) -> list[str]:
        """The layers that have not been called, though others have. They are reported only once.

        Such a layer may be one whose weight its parent multiplies by, which would stay exact.
        """
        idle = [gemm.name for gemm in self.gemms if not gemm.was_called]
        for gemm in self.gemms:
            gemm.was_called = True
        return idle if len(idle) < len(self.gemms) and not Gemm.were_compiled else []

    def __enter__(self) -> Self:
        if any(id(seam.module) in _taken for seam in self._seams):
            raise FpqError("these layers are already being emulated. End that block first.")
        # With no seed, a block that is entered for each step must not repeat its noise.
        seed = (torch.initial_seed(), next(_unseeded)) if self._seed is None else self._seed
        with ExitStack() as undo:
            # torch's transformer layers otherwise read their weights in a fused kernel.
            undo.callback(
                torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
            )
            torch.backends.mha.set_fastpath_enabled(False)
            for seam in self._seams:
                weight = next(seam.module.parameters(), torch.empty(0))
                for gemm in seam.gemms:
                    gemm.state = new_state((seed, gemm.name, rank_and_size()[0]), weight.device)
                    _check_kernels(gemm, weight)
                    gemm.is_active = True
                    undo.callback(setattr, gemm, "is_active", False)
                undo.callback(_restore, seam, vars(seam.module).get(seam.method))
                vars(seam.module)[seam.method] = seam.replacement
                _taken.add(id(seam.module))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._undo.close()
        if error is None and (idle := self.take_idle()):
            message = f"emulate saw no call of {len(idle):,} of the layers, such as {idle[0]!r}."
            advice = "If the model uses their weights in another way, those products were exact."
            warnings.warn(f"{message} {advice}", RuntimeWarning, stacklevel=2)


def _restore(seam: Seam, before: Any) -> None:
    _taken.discard(id(seam.module))
    del vars(seam.module)[seam.method]
    vars(seam.module).update({seam.method: before} if before else {})


def _check_kernels(gemm: Gemm, weight: torch.Tensor) -> None:
    """On a GPU, holds each kernel to the CPU's before training depends on it."""
    if weight.is_cuda:
        like = torch.empty(128, 128, dtype=weight.dtype, device=weight.device)
        ways = (False, False), (False, True), (True, True)
        for fmt, way in zip(itertools.chain(*gemm.formats), itertools.chain(*ways), strict=True):
            if fmt:
                require_checked("fake_quantizing", parse_format(fmt), like, way)
