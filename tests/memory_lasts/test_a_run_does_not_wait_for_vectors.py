"""A run's episode and decision are embedded after it has returned, and are found all the same."""

import os
import subprocess
import sys
import threading
import time

import pytest
from support import bytes_on_disk, column

import agentdb
from agentdb.search.local_models import OnnxEmbedder

TASK, ANSWER, OTHER_WORDS = "Which automobile broke down?", "The red sedan.", "faulty car"


def is_embedding():
    return any(thread.name == "agentdb vectors" for thread in threading.enumerate())


def wait_for_the_thread():
    deadline = time.monotonic() + 30
    while is_embedding():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def ran(open_db, server):
    db = open_db(server.entry(), models=True)
    server.script(ANSWER, "Done.")
    db.run(TASK, memory=True)
    return db


def test_a_run_embeds_nothing_on_its_own_thread(open_db, server, monkeypatch):
    threads, embed = set(), OnnxEmbedder.embed_documents

    def noting(self, texts):
        threads.add(threading.current_thread().name)
        return embed(self, texts)

    monkeypatch.setattr(OnnxEmbedder, "embed_documents", noting)
    server.script(ANSWER)
    open_db(server.entry(), models=True).run(TASK, memory=False)
    wait_for_the_thread()
    assert threads == {"agentdb vectors"}


def test_the_file_stays_as_it_is_once_the_run_has_returned(ran):
    before = bytes_on_disk(ran.path)
    wait_for_the_thread()
    assert bytes_on_disk(ran.path) == before


def test_every_handle_finds_them_by_meaning_as_if_they_were_stored(ran, open_db, heard):
    assert column(ran, "SELECT count(*) FROM unembedded") != [0]
    with agentdb.open(ran.path, readonly=True) as reader:
        early = [db.recall(OTHER_WORDS) for db in (ran, reader)]
    ran.close()
    db = open_db(models=True)
    assert column(db, "SELECT count(*) FROM unembedded") == [0]
    (stored,) = db.recall(OTHER_WORDS)
    for (hit,) in early:
        assert (hit.id, hit.score) == (stored.id, pytest.approx(stored.score, abs=1e-5))
    assert not any("no vectors" in notice for notice in heard.messages)


def test_a_later_run_stores_them(ran):
    waiting = set(column(ran, "SELECT entry FROM unembedded"))
    wait_for_the_thread()
    ran.run("And now?", memory=False)
    assert waiting and waiting.isdisjoint(column(ran, "SELECT entry FROM unembedded"))


@pytest.mark.on_disk
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_thread(ran):
    if (child := os.fork()) == 0:
        code = 1
        try:
            is_found = len(ran.recall(OTHER_WORDS)) == 1
            ran.close()
            code = int(not is_found)
        finally:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0


def test_a_program_that_never_closes_its_file_stores_them_as_it_ends(open_db):
    program = (
        "import agentdb.engine.runner; "
        "db = agentdb.open(config={'providers': [{'name': 'local'}]}); db.run('Hello?')"
    )
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0 and "vectors" not in ended.stderr
    assert column(open_db(), "SELECT count(*) FROM unembedded") == [0]
