import numpy as np
import pytest


@pytest.fixture(autouse=True)
def ids(workdir):
    tokens = np.random.default_rng(0).integers(1, 60, (4, 24))
    np.save("ids.npy", tokens)
    return tokens
