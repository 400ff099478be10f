from contextlib import ExitStack

import pytest
import torch


@pytest.fixture
def executor():
    """Call it with a compute capability: then `backend="triton"` runs that PTX on CPU tensors."""
    from gpu.executor.driver import executing

    with ExitStack() as stack:
        yield lambda arch: stack.enter_context(executing(arch))


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    return "cuda"


@pytest.fixture
def device(request, executor):
    """Where to put tensors for `backend="triton"`. Parametrize it with `gpu.chips.on`."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    executor(request.param)
    return "cpu"
