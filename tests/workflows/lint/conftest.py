import pytest

from support.exports import Export


@pytest.fixture
def export(layout, conformance, workdir, monkeypatch):
    return Export(conformance / "checkpoints", layout, monkeypatch)
