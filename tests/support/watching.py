"""Reads a watch's log, and works out its figures with plain torch and the numpy oracle."""

import json
from pathlib import Path

import pytest
import torch

from support import oracle
from support.models import decoded, loss_of


def logged(folder="log", rank=0):
    header, *rows = map(json.loads, Path(folder, f"rank_{rank}.jsonl").read_text().splitlines())
    assert header["fpq_watch"] == 1
    return rows


def keyed(rows):
    found = {(r["name"], r["role"], r["format"], r["orientation"]): r for r in rows}
    assert len(found) == len(rows)
    return found


def assert_same_figures(found, expected, rel=1e-5, skip=()):
    found, expected = keyed(found), keyed(expected)
    assert found.keys() == expected.keys()
    ignored = {"shape", "shared", "shard", "ranks", "hot_channels", "step", *skip}
    ignored |= {"loudest_token"}
    for place, row in expected.items():
        for key in row.keys() - ignored:
            value, floor = row[key], {"mean": row["std"], "skewness": 1}.get(key) or 0
            close = (
                pytest.approx(value, rel=rel, abs=rel * floor) if type(value) is float else value
            )
            assert found[place][key] == close, (place, key)


def assert_layer_is(rows, name, x, weight, gradient, fmt="mxfp8"):
    """Checks all nine rows of a layer in one format."""
    rows, weight = keyed(rows), weight.detach()

    def quantized(operand, columnwise):
        return decoded(operand.T.contiguous(), fmt).T if columnwise else decoded(operand, fmt)

    for role, operand in (("input", x), ("weight", weight), ("output_grad", gradient)):
        for columnwise, way in enumerate(("rowwise", "columnwise")):
            row, expected = rows[name, role, fmt, way], quantized(operand, columnwise)
            assert row["numel"] == operand.numel()
            assert row["amax"] == pytest.approx(float(operand.abs().max()), rel=1e-5)
            assert row["sqnr_db"] == pytest.approx(oracle.sqnr_db(operand, expected), abs=0.01)
    for role, way, exact, inexact in (
        ("fprop", "rowwise", (x, weight.T), (quantized(x, 0), quantized(weight, 0).T)),
        ("dgrad", "rowwise", (gradient, weight), (quantized(gradient, 0), quantized(weight, 1))),
        ("wgrad", "columnwise", (gradient.T, x), (quantized(gradient, 1).T, quantized(x, 1))),
    ):
        y, q = (a.double() @ b.double() for a, b in (exact, inexact))
        row = rows[name, role, fmt, way]
        assert row["sqnr_db"] == pytest.approx(
            oracle.sqnr_db(y, q), abs=1 if row["sampled"] else 0.02
        )
        assert row["gain"] == pytest.approx(
            float((y * q).sum() / y.square().sum()), abs=0.01 if row["sampled"] else 1e-4
        )


def trained(model, inputs, optimizer=None, accumulate=1):
    """Trains, and returns every parameter with a draw from torch's random state."""
    torch.manual_seed(1)
    for n, x in enumerate(inputs, 1):
        loss_of(model, x).backward()
        if optimizer and n % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return [*model.state_dict().values(), torch.rand(3)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05)
