"""Cut the power after every write of some runs that go on at once."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import NO_MODELS, column, write
from support.billing import making
from support.power import after_each_cut, noting_writes

import agentdb
from agentdb.store.log import Log

pytestmark = pytest.mark.untraced
FILE = Path(".agentdb/agent.db")


def work(events):
    """Each event is a query that must find a row from then on."""
    together = threading.Barrier(2)

    def pay(context: agentdb.ToolContext) -> str:
        events.append(("kind = 'intent' AND run_id = ?", context.run_id))
        together.wait(10)
        return "Paid"

    def handle(message, context):
        earlier = "step = ? AND run_id IN (SELECT id FROM runs WHERE agent = 'clerk')"
        context.step("first", lambda: events.append((earlier, 0)))
        context.step("second", lambda: events.append((earlier, 1)))
        return "Done"

    payer = agentdb.Agent("payer", "Pay.", tools=[pay], model=making(("pay", {})))
    with agentdb.open(config=NO_MODELS) as db, ThreadPoolExecutor(2) as pool:

        def run(agent):
            id = db.run("Go", agent=agent, memory=False).id
            events.append(("kind = 'outcome' AND run_id = ?", id))

        list(pool.map(run, [payer, payer]))
        run(agentdb.Agent("clerk", handler=handle))
        events.append(("id = ?", db.remember("A fact").id))


def cuts(seed):
    agentdb.open(config=NO_MODELS).close()
    at_first = {FILE.name: FILE.read_bytes()}
    with noting_writes() as events:
        work(events)
    return after_each_cut(events, at_first, random.Random(seed))


def losses(cuts, folder):
    for past, files in cuts:
        for name, data in files.items():
            write(folder / name, bytes(data))
        with agentdb.open(folder / FILE.name, config=NO_MODELS, readonly=True) as db:
            assert db.verify().valid, len(past)
            for where, value in (event for event in past if type(event) is tuple):
                if not column(db, f"SELECT 1 FROM entries WHERE {where}", value):
                    yield len(past), where
        for file in folder.iterdir():
            file.unlink()


def test_nothing_that_anyone_depends_on_is_lost(tmp_path):
    every = list(cuts(1))
    assert len(every) > 300 and list(losses(every, tmp_path / "after")) == []


def test_without_its_syncs_something_would_be(tmp_path, monkeypatch):
    monkeypatch.setattr(Log, "sync", lambda _: True)
    assert next(losses(cuts(1), tmp_path / "after"))[1].startswith("kind = 'intent'")
