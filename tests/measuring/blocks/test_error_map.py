from itertools import pairwise

import numpy as np
import pytest
import torch

from fpq_kernels.cpu.backend import CpuBackend
from fpqcli.checkpoints.opening import open_checkpoint
from fpqcli.measuring.blocks.error_map import MAX_SIDE, map_blocks
from fpqcli.measuring.blocks.reader import BlockReader
from fpqcli.measuring.case_finder import Subject
from fpqcli.measuring.report import Wanted
from fpqcli.runtime.devices import Compute
from fpqcli.settings.rules import Rule, Selection
from fpqcli.workflows.measured import stats_report
from support import oracle
from support.cli import saved
from support.tensors import gaussian

pytestmark = pytest.mark.usefixtures("workdir")


def mapped(x, fmt, columnwise, cells, worst=3):
    selection = Selection([Rule(formats=(fmt,), orientations=(columnwise,))], (), ())
    request = Subject(open_checkpoint(str(saved("x.safetensors", {"experts": x}))), selection)
    report = stats_report(request, Compute("cpu"), Wanted())
    return map_blocks(BlockReader(report.results[0], report.host), cells, worst)


def block_errors(x, fmt, columnwise):
    """Each block's squared error, repeated over its elements. Experts run on down the rows."""
    planes = []
    for plane in x.numpy().reshape(-1, *x.shape[-2:]):
        oriented = plane.T if columnwise else plane
        blocks = oracle.quantized_blocks(oriented, fmt)
        errors = np.concatenate([np.full(len(a), ((a - q) ** 2).sum()) for a, q, _, _ in blocks])
        errors = errors.reshape(oriented.shape)
        planes.append(errors.T if columnwise else errors)
    return np.concatenate(planes)


@pytest.mark.parametrize("shape", [(150, 140), (3, 37, 50)])
@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize("fmt", ["mxfp8", "nvfp4"])
def test_a_cell_is_the_worst_block_in_it_across_bands(fmt, columnwise, shape, monkeypatch):
    monkeypatch.setattr(CpuBackend, "max_items", 1)
    x = gaussian(*shape)
    expected, found = block_errors(x, fmt, columnwise), mapped(x, fmt, columnwise, cells=16)
    cells = [
        [expected[top:bottom, left:right].max() for left, right in pairwise(found.col_edges)]
        for top, bottom in pairwise(found.row_edges)
    ]
    assert (found.row_edges[-1], found.col_edges[-1]) == expected.shape
    assert 4 <= found.errors.size <= 16
    assert found.errors == pytest.approx(np.array(cells), rel=1e-5)
    largest = np.unique(expected)[::-1][:3]
    assert [error for _, error in found.worst] == pytest.approx(largest, rel=1e-5)


def test_one_bad_block_among_a_quarter_of_a_million_stays_visible():
    x = torch.full((2048, 2048), 6.0)
    x[1234, 777] = 4.75
    found = mapped(x, "nvfp4", False, cells=10**6)
    ((row, col),) = np.argwhere(found.errors > 1e-6)
    assert max(found.errors.shape) <= MAX_SIDE
    assert found.row_edges[row] <= 1234 < found.row_edges[row + 1]
    assert found.col_edges[col] <= 777 < found.col_edges[col + 1]
    assert found.worst[0] == (1234 * 128 + 777 // 16, pytest.approx(0.75**2, rel=1e-5))
