"""The check that the command runs before it trusts a GPU passes on kernels that are right."""

import pytest

pytest.importorskip("triton", reason="triton is not installed")

from fpq_kernels.backend import select_backend
from fpq_kernels.formats import parse_format
from fpq_kernels.gpu.backend import TritonBackend
from fpq_kernels.gpu.launch import Job
from fpq_kernels.selfcheck import SHAPES, SelfCheck


@pytest.mark.parametrize(
    ("fmt", "shapes"),
    [
        ("mxfp8", [(128, 256)]),
        *(pytest.param(f, SHAPES, marks=pytest.mark.exhaustive) for f in ("mxfp8", "nvfp4:search")),
    ],
)
def test_the_compiled_kernels_pass(executor, fmt, shapes):
    executor(90)
    backend = TritonBackend("cpu")
    assert backend.has_kernels(parse_format(fmt))
    for job in SelfCheck(backend, "cpu", select_backend("cpu"), shapes).jobs:
        assert list(job(parse_format(fmt), False, "bfloat16")) == []


def test_a_kernel_that_does_not_compile_is_reported_by_its_first_cause(executor, monkeypatch):
    def failing(*_, **__):
        raise RuntimeError("at 35:19, in the caller") from SystemError("the real cause")

    executor(90)
    monkeypatch.setattr(Job, "on", failing)
    check = SelfCheck(TritonBackend("cpu"), "cpu", select_backend("cpu"))
    (problem,) = check.measuring(parse_format("mxfp6"), False, "float16")
    assert problem.endswith("SystemError: the real cause")
