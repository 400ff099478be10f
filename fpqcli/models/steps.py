"""One step's tensors: spooled to disk as they come, then written as one file."""

import math
import os
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fpq_kernels.internal import FLOAT32_MAX, dtype_name
from fpqcli.checkpoints.dumps import file_metadata, member_name, step_file
from fpqcli.checkpoints.writing.header import HeaderEntry, lay_out
from fpqcli.errors import writing
from fpqcli.models.local_tensors import dense
from fpqcli.models.taps import Seen
from fpqcli.runtime.drafts import drafted

_BAND_ITEMS = 1 << 24


class Sampling(NamedTuple):
    """Which steps are recorded, and how many tokens of each layer are kept."""

    every: int
    max_tokens: int | None
    #: What the arrays are stored as. None: as they come.
    dtype: torch.dtype | None = None


class _Piece(NamedTuple):
    offset: int
    dtype: torch.dtype
    shape: torch.Size


@dataclass
class LayerCall:
    """One use of a layer."""

    tokens: int
    inputs: _Piece
    #: For each input column, the sum of the squares of all the tokens, in fp64 on the CPU.
    squares: Tensor
    #: One for each backward pass through it. They add up, as a parameter's do.
    gradients: list[_Piece] = field(default_factory=list)


@dataclass
class _Layer:
    out_features: int
    input_first: bool
    amax: float = 0.0
    calls: list[LayerCall] = field(default_factory=list)


class DumpStep:
    """The tensors of one step. Hooks run on autograd's threads too, so each method takes a lock."""

    def __init__(self, folder: Path, rank: int, number: int, sampling: Sampling) -> None:
        self.path, self.sampling = step_file(folder, number), sampling
        self.rank, self.number = rank, number
        self.layers: dict[str, _Layer] = {}
        self.lock = threading.Lock()
        with writing(self.path):
            # It has no name, so not even a kill leaves it behind.
            self.spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`discard` closes it)

    def add(self, seen: Seen, again: bool) -> Callable[[Tensor], None]:
        """Stores some of a layer's inputs. A repeated call counts only if it gets a gradient."""
        x, cap, name = dense(seen.inputs), self.sampling.max_tokens, seen.layer
        tokens = len(x)
        keep = tokens if cap is None else math.ceil(cap * seen.share)
        index = _picked(tokens, keep, (self.rank, self.number, tokens)).to(x.device)
        about = _Layer(seen.weight.shape[0], seen.input_first, _amax(x))
        unstored, squares = [x[index]], _column_squares(x)
        calls: list[LayerCall] = []

        def store(gradient: Tensor | None) -> None:
            if gradient is not None and len(gradient) != tokens:
                raise ValueError("a layer's gradient is of other tokens than its input")
            with self.lock:
                if self.spool.closed:
                    return
                if unstored:
                    calls.append(LayerCall(tokens, self._store(unstored.pop()), squares))
                    layer = self.layers.setdefault(name, about)
                    layer.amax = max(layer.amax, about.amax)
                    layer.calls += calls
                if gradient is not None:
                    calls[0].gradients.append(self._store(gradient[index]))

        if not again:
            store(None)
        return store

    def write(self) -> None:
        """Writes the step's file, whole or not at all, and closes the step."""
        with self.lock, writing(self.path), self.spool:
            if self.layers:
                with drafted(self.path) as draft:
                    self._write(draft)

    def discard(self) -> None:
        """Closes the step without writing it."""
        self.spool.close()

    def _write(self, path: Path) -> None:
        # For each array: the pieces to add up and the rows to keep, for each call.
        arrays: dict[HeaderEntry, list[tuple[list[_Piece], Tensor]]] = {}
        described: dict[str, dict[str, object]] = {}
        busiest: list[tuple[int, str, Tensor]] = []
        for name, layer in self.layers.items():
            # A call that the loss does not depend on has no gradient to pair its inputs with.
            calls = [call for call in layer.calls if call.gradients] or layer.calls
            kept = self._kept_rows(calls)
            roles = {
                "input": [[c.inputs] for c in calls],
                "output_grad": [c.gradients for c in calls],
            }
            for role, pieces in roles.items():
                if pieces[0]:
                    dtype = reduce(torch.promote_types, (p.dtype for ps in pieces for p in ps))
                    shape = sum(map(len, kept)), pieces[0][0].shape[1]
                    entry = HeaderEntry(member_name(name, role), dtype_name(dtype), shape)
                    arrays[entry] = list(zip(pieces, kept, strict=True))
            tokens = sum(call.tokens for call in calls)
            busiest.append((-tokens, name, reduce(torch.add, (c.squares for c in calls)) / tokens))
            described[name] = {
                "tokens": tokens,
                "amax": layer.amax,
                "out_features": layer.out_features,
                "input_first": layer.input_first,
            }
        means = {name: m.clamp(max=FLOAT32_MAX).float().numpy() for _, name, m in sorted(busiest)}
        header, offsets = lay_out(arrays, file_metadata(described, means))
        with path.open("wb") as file:
            file.write(header)
            for entry in sorted(arrays, key=lambda entry: offsets[entry.name]):
                for summed, rows in arrays[entry]:
                    total = reduce(torch.add, map(self._load, summed))
                    total = total if len(rows) == len(total) else total[rows]
                    file.write(_bytes_of(total.to(getattr(torch, entry.dtype))))
            file.flush()
            os.fsync(file.fileno())

    def _kept_rows(self, calls: list[LayerCall]) -> list[Tensor]:
        """Calls share the cap in proportion to their tokens."""
        tokens = sum(call.tokens for call in calls)
        held = [call.inputs.shape[0] for call in calls]
        cap = min(self.sampling.max_tokens or tokens, sum(held))
        kept, before = [], 0
        for n, (call, rows) in enumerate(zip(calls, held, strict=True)):
            share = (before + call.tokens) * cap // tokens - before * cap // tokens
            kept.append(_picked(rows, rows if cap == sum(held) else share, (self.number, n)))
            before += call.tokens
        return kept

    def _store(self, rows: Tensor) -> _Piece:
        rows = rows.to(self.sampling.dtype or rows.dtype)
        with writing(self.path):
            piece = _Piece(self.spool.seek(0, os.SEEK_END), rows.dtype, rows.shape)
            self.spool.write(_bytes_of(rows))
            self.spool.flush()
        return piece

    def _load(self, piece: _Piece) -> Tensor:
        rows = torch.empty(piece.shape, dtype=piece.dtype, device="cpu")
        self.spool.seek(piece.offset)
        self.spool.readinto(_bytes_of(rows))
        return rows


def _bytes_of(rows: Tensor) -> memoryview:
    return rows.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _picked(tokens: int, keep: int, seed: tuple[int, ...]) -> Tensor:
    """Picks `keep` tokens at random, since a stride could fall in step with the sequences."""
    if keep >= tokens:
        return torch.arange(tokens, device="cpu")
    chosen = np.random.default_rng(seed).choice(tokens, keep, replace=False)
    return torch.from_numpy(np.sort(chosen))


def _column_squares(x: Tensor) -> Tensor:
    """NaN and Inf count as zero. Rows go in bands, so that no copy of a long input is made."""
    total = torch.zeros(x.shape[1], dtype=torch.float64, device="cpu")
    for band in torch.split(x.detach(), max(1, _BAND_ITEMS // max(1, x.shape[1]))):
        sums = band.float().square().sum(0).cpu()
        if not sums.isfinite().all():
            sums = band.cpu().double().nan_to_num(0.0, 0.0, 0.0).square().sum(0)
        total += sums
    return total


def _amax(x: Tensor) -> float:
    low, high = map(float, torch.aminmax(x))
    if math.isfinite(low) and math.isfinite(high):
        return max(abs(low), abs(high))
    return float(x.nan_to_num(0.0, 0.0, 0.0).abs().max())
