"""What the tests of the released formats' fixtures share."""

import shutil
import sys
from pathlib import Path

from support import CHECKOUT, bytes_on_disk, cli, column, results
from support.server import call

FIXTURES = CHECKOUT / "fixtures"
KEY = "fixture"
# Formats 2 and 3 both have these paused runs: the task, what resumes it, and what is then done.
PAUSED = [
    ("3 [REDACTED:email:492e7ec24806]", {"grants": ["mail"]}, ["mail buyer@example.com"]),
    ("Refund orders 4 and 5", {"grants": ["refund"]}, ["refund 5"]),  # 4 was denied
    ("Ship order 6", {}, []),
    ("Ship order 7", {"on_unknown": "skip"}, []),
    ("Ship order 7", {"on_unknown": "retry"}, ["ship 7"]),
]
KINDS_OF_FORMAT_1 = {
    *("run", "intent", "pause", "resume", "finding", "worklog", "outcome", "provenance", "score"),
    *("alert", "publication", "setup", "recall", "remember", "history", "model", "tool", "plan"),
    *("approval", "children", "value", "document", "memory", "message", "decision", "link"),
    *("graph", "file", "redaction_key", "end", "tombstone", "removal", "signature", "baseline"),
    *("base", "shard"),
}
KINDS_OF_FORMAT_2 = KINDS_OF_FORMAT_1 | {
    *(
        "user",
        "verdict",
        "validation",
        "failure",
        "authorship",
        "distilled",
        "checkpoint",
        "writes",
    ),
}


def first_run(db, task):
    return column(db, "SELECT id FROM runs WHERE task = ? ORDER BY entry", task)[0]


def effects():
    """What the agents' tools and steps have done in this test."""
    log = Path("effects.log")
    return log.read_text().splitlines() if log.exists() else []


def copies_of(format, *endings):
    """Of a format's files, in `copies/`. Its agents become the project's."""
    shutil.copytree(FIXTURES / f"format-{format}-agents", "agents")
    Path("copies").mkdir()
    return [shutil.copy(FIXTURES / f"format-{format}{end}.db", "copies") for end in endings]


def open_to_go_on(path, open_db, server, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", KEY)
    # Like a real model, it starts again if it is not shown what has been done.
    server.respond = lambda request: "Done." if request.results else call("ship", order="again")
    return open_db(server.entry(), path=path, observability={"redaction": {"enabled": True}})


def kinds_in(files, open_db):
    each = (column(open_db(path=file), "SELECT kind FROM entries") for file in files)
    return set().union(*each)


def assert_sound_but_for(db, head, *tasks, strict=True):
    """The runs with these tasks had lost text before the file was signed."""
    lost = {id: result for id, result in results(db).items() if result != "identical"}
    assert lost == {first_run(db, task): "unavailable" for task in tasks}
    assert db.verify(head=head, strict=strict).valid


def assert_resumes(db, task, authority, new_effects):
    assert db.resume(first_run(db, task), **authority).status == "completed"
    assert [effect.partition(":")[0] for effect in effects()] == new_effects


def with_its_program(db, verb, order):
    run = first_run(db, f"python agents/program.py {order}")
    return cli(verb, run, "--db", db.path, "--", sys.executable, "agents/program.py", order)


def assert_the_graph_goes_on(db):
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    from agentdb.langgraph import Saver, Store

    def confirm(state):
        return {"messages": [("ai", interrupt("Go on?"))]}

    user = db.for_user("customer-2")
    builder = StateGraph(MessagesState).add_node(confirm).add_edge(START, "confirm")
    thread = {"configurable": {"thread_id": "support"}}
    state = builder.compile(Saver(user)).invoke(Command(resume="Yes"), thread)
    assert [message.content for message in state["messages"]] == ["Cancel order 8", "Yes"]
    assert Store(user).get(("profile",), "sizes").value == {"shoe": 42}


def assert_users_stay_apart(db):
    for user, city in (("customer-1", "Leeds"), ("customer-2", "York")):
        facts = db.for_user(user).recall("Where do I live?", tiers=["long_term"])
        assert city in facts[0].content
        assert not any("live" in fact.content for fact in facts[1:])


def assert_a_user_can_be_erased(db, head):
    assert db.forget(user="customer-1").complete
    assert db.verify(head=head).valid
    left = bytes_on_disk(db.path)
    assert b"leeds" not in left and b"customer-1" not in left and b"york" in left
