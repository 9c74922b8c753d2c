import os
import re
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import settings
from support import NO_MODELS
from support.history import make_history, providers
from support.server import Server

import agentdb

pytest_plugins = [
    f"support.{name}" for name in ("programs", "speed", "ollama", "cluster", "browser")
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=150
)
settings.load_profile("seeded")

# A job in the background inherits an ignored SIGINT, and would pass that on to the tests' programs.
signal.signal(signal.SIGINT, signal.default_int_handler)

_DATA = os.environ.get("AGENTDB_TEST_DATA") and Path(os.environ["AGENTDB_TEST_DATA"]).resolve()


class Heard(agentdb.Listener):
    def __init__(self):
        self.messages, self.pieces, self.questions, self.answers = [], [], [], []

    def notice(self, message):
        self.messages.append(message)

    info = preview = notice

    def text(self, delta):
        self.pieces.append(delta)

    def ask(self, question, choices):
        self.questions.append(question)
        return self.answers.pop(0) if self.answers else None

    def __contains__(self, text):
        return any(text in message for message in self.messages)

    def __repr__(self):
        return repr(self.messages)


class Clock:
    def __init__(self):
        self.now = datetime.now(UTC)

    def __call__(self):
        return self.now

    def advance(self, **span):
        self.now += timedelta(**span)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """An empty project, on a host with no key and no provider's address."""
    for name in list(os.environ):
        if re.fullmatch(r"AGENTDB_.*|.*_API_(KEY|TOKEN)|(OLLAMA|LMSTUDIO)_HOST", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path / "tiktoken"))
    root = tmp_path / "project"
    (root / ".agentdb").mkdir(parents=True)
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def open_db(heard):
    """Opens the project's file with these providers and settings; `models=True` for real ONNX."""
    opened = []

    def open_db(*providers, path=None, models=False, readonly=False, clock=None, **settings):
        config = {**({} if models else NO_MODELS), "providers": providers, **settings}
        config["failover"] = {"backoffMs": 0, **config.get("failover", {})}
        opened.append(db := agentdb.open(path, config=config, listener=heard, readonly=readonly))
        if clock:
            db._journal.clock = clock
        return db

    yield open_db
    for db in opened:
        db.close()


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def servers():
    started = []
    yield lambda: started.append(Server()) or started[-1]
    for server in started:
        server.stop()
    assert not [why for server in started for why in server.refused], "a vendor would refuse that"


@pytest.fixture
def server(servers):
    return servers()


@pytest.fixture
def db(open_db, server):
    return open_db(server.entry())


@pytest.fixture
def history(open_db, server):
    """A file with some of everything, and its runs by name."""
    db = open_db(*providers(server))
    return db, make_history(db, server)


@pytest.fixture
def data():
    if not _DATA:
        pytest.skip("AGENTDB_TEST_DATA does not name the folder of public test data")
    return _DATA
