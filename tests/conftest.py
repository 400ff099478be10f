import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fpq_kernels import arguments
from fpq_kernels.cpu import _native

pytest.register_assert_rewrite("support")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest first, so that no process is left to finish alone."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True, scope="session")
def _outside_github_actions():
    """The gates that tests fail on purpose must not annotate the run that tests them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(params=_native.instruction_sets())
def isa(request, monkeypatch):
    """Runs a test once for each instruction set that this processor has."""
    yield from _using_isa(request.param, monkeypatch, request.param)


@pytest.fixture(params=["reference", *_native.instruction_sets()])
def backend(request, monkeypatch):
    """The `backend=` argument, for the reference and for each instruction set."""
    if request.param == "reference":
        yield "reference"
    else:
        yield from _using_isa(request.param, monkeypatch, "cpu")


def _using_isa(name, monkeypatch, result):
    monkeypatch.setenv("FPQ_ISA", name)
    arguments.prepare.cache_clear()
    yield result
    arguments.prepare.cache_clear()


@pytest.fixture(scope="session")
def conformance():
    """The folder that holds golden/ and checkpoints/."""
    if not os.environ.get("FPQ_CONFORMANCE_DIR"):
        pytest.skip("FPQ_CONFORMANCE_DIR is not set, so there are no conformance files")
    return Path(os.environ["FPQ_CONFORMANCE_DIR"]).resolve()


@pytest.fixture
def workdir(tmp_path, monkeypatch):
    """An empty working directory at 80 columns, out of reach of the repository's fpq.toml."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    return tmp_path
