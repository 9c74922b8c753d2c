import pytest
from support.recording import aim_at


@pytest.fixture(autouse=True)
def upstream(project, server, monkeypatch):
    aim_at(monkeypatch, server.origin)


@pytest.fixture
def home(tmp_path, monkeypatch):
    (folder := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    return folder
