"""One step's tensors: spooled to disk as they come, then written as one file."""

import os
import tempfile
import threading
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fpq_kernels.internal import dtype_name
from fpqcli.checkpoints.dumps import file_metadata, member_name, step_file
from fpqcli.checkpoints.writing.header import HeaderEntry, lay_out
from fpqcli.errors import writing
from fpqcli.models.linear_layers import Seen, picked
from fpqcli.runtime.drafts import drafted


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
    #: One for each backward pass through it. They add up, as a parameter's do.
    gradients: list[_Piece] = field(default_factory=list)


@dataclass
class _Layer:
    out_features: int
    input_first: bool
    amax: float = 0.0
    calls: list[LayerCall] = field(default_factory=list)


class Step:
    """The tensors of one step. Hooks run on autograd's threads too, so each method takes a lock."""

    def __init__(self, folder: Path, number: int, sampling: Sampling) -> None:
        self.path, self.number, self.sampling = step_file(folder, number), number, sampling
        self.layers: dict[str, _Layer] = {}
        self.lock = threading.Lock()
        with writing(self.path):
            # It has no name, so not even a kill leaves it behind.
            self.spool = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`discard` closes it)

    def add_inputs(self, seen: Seen) -> LayerCall | None:
        """Stores a layer's inputs. Returns the call to pair gradients with, or None if too late."""
        with self.lock:
            if self.spool.closed:
                return None
            call = LayerCall(seen.tokens, self._store(seen.rows))
            layer = self.layers.setdefault(seen.layer, _Layer(seen.out_features, seen.input_first))
            layer.amax = max(layer.amax, seen.amax)
            layer.calls.append(call)
            return call

    def add_gradients(self, call: LayerCall, rows: Tensor) -> None:
        """Stores the output gradients of the rows that were kept for a call."""
        with self.lock:
            if not self.spool.closed:
                call.gradients.append(self._store(rows))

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
            described[name] = {
                "tokens": sum(call.tokens for call in calls),
                "amax": layer.amax,
                "out_features": layer.out_features,
                "input_first": layer.input_first,
            }
        header, offsets = lay_out(arrays, file_metadata(described))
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
            kept.append(picked(rows, rows if cap == sum(held) else share, (self.number, n)))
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
