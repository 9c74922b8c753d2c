import pytest
from support.recording import aim_at


@pytest.fixture(autouse=True)
def upstream(project, server, monkeypatch):
    aim_at(monkeypatch, server.origin)
