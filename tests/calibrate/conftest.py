import pytest

from support.runnable import PROSE, write_adapter, write_model


@pytest.fixture
def scratch(tmp_path_factory, monkeypatch):
    """The system's temporary folder, which a test must leave empty."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    yield folder
    assert list(folder.iterdir()) == []


@pytest.fixture
def model(tmp_path, scratch):
    return write_model(tmp_path / "base.gguf")


@pytest.fixture
def adapted(tmp_path):
    return write_adapter(tmp_path / "style")


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "prose.txt").write_text(PROSE[:510])
    return tmp_path / "prose.txt"
