"""Input past a limit is refused by name, in a process that may use only 400 MB."""

import itertools
import json
import os
import resource
import subprocess
from functools import partial

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from support import COMMAND, cli, cli_json, column, configure, write
from support.server import Raw, call

import agentdb
from agentdb.errors import UsageError
from agentdb.langgraph import Saver, Store
from agentdb.testing import ScriptedModel

DEEP = "[" * 100_000 + "]" * 100_000
CAPPED = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)}


@pytest.fixture(autouse=True)
def plain(server, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves memory
    configure(server.entry(), failover={"retries": 0}, shell={"timeoutSeconds": 1})


def test_a_huge_file_and_a_huge_line():
    for name in ("big.txt", "big.jsonl"):
        os.truncate(write(name, "text " * 400_000), 1 << 30)
    said = cli("index", ".", **CAPPED).stderr
    assert said.count("limits.fileBytes") == 2
    assert "limits.fileBytes" in cli("memory", "import", "big.jsonl", code=2, **CAPPED).stderr


@pytest.mark.parametrize("command", ["run", "remember", "chat"])
def test_endless_input(command):
    with subprocess.Popen(["sh", "-c", "yes | tr -d '\\n'"], stdout=subprocess.PIPE) as source:
        arguments = [COMMAND, command, *["-"] * (command != "chat")]
        done = subprocess.run(arguments, stdin=source.stdout, capture_output=True, **CAPPED)
    assert done.returncode == 2 and b"limits.textBytes" in done.stderr


def test_an_endless_reply(server):
    server.script(
        Raw(
            itertools.repeat("data: " + "x" * 100_000),
            headers={"content-type": "text/event-stream"},
        )
    )
    assert "limits.replyBytes" in cli("run", "Go", code=1, **CAPPED).stderr


def test_an_endless_tool_result(server):
    server.script(call("shell", command="yes"), "Ok")
    cli("run", "Go", "--grant", "shell", **CAPPED)
    assert cli_json("sql", "SELECT length(result) AS n FROM tool_calls") == [{"n": 1_000_000}]
    assert "[Cut here" in server.seen[1].results[0] and len(server.seen[1].text) < 100_000


def test_deep_nesting(server):
    assert "nested" in cli("memory", "import", write("a.json", DEEP), code=2, **CAPPED).stderr
    assert "skipped 1" in cli("index", write("a.jsonl", DEEP), **CAPPED).stderr
    write("agents/a/SKILL.md", f"---\nkeywords: {DEEP[95_000:105_000]}\n---\n")
    assert "nested" in cli("agents", **CAPPED).stderr
    assert (
        "100 levels" in cli("run", "Go", "--config", write("c.json", DEEP), code=2, **CAPPED).stderr
    )


def _waiting(db):
    refund = agentdb.tool(lambda: "Paid", name="refund", protected=True)
    agent = agentdb.Agent("clerk", "Pay", tools=[refund], model=ScriptedModel([("refund", {})]))
    result = db.run("Go", agent=agent, on_denied="pause")
    return partial(db.resume, result.id, agent=agent), result.pending[0].id


def _checkpoint(db, big):
    config = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    Saver(db).put(config, empty_checkpoint(), {"note": big}, {})


BESIDE_A_TEXT = {
    "a memory's metadata": lambda db, big: db.remember("A", metadata={"a": [big]}),
    "a memory's source": lambda db, big: db.remember("A", source=big),
    "a namespace": lambda db, big: db.remember("A", namespace=big),
    "a message's metadata": lambda db, big: db.add_messages(
        "c", [{"content": "A", "metadata": {big: 1}}]
    ),
    "a speaker": lambda db, big: db.add_messages("c", [{"content": "A", "speaker": big}]),
    "a document's field": lambda db, big: db.add_documents([{"text": "A", "more": big}]),
    "a title": lambda db, big: db.add_documents([{"text": "A", "title": big}]),
    "a document's id": lambda db, big: db.add_documents([{"text": "A", "id": big}]),
    "a collection": lambda db, big: db.add_documents(["A"], collection=big),
    "properties": lambda db, big: db.graph.add_node("a", properties={"a": big}),
    "a rationale": lambda db, big: db.decisions.record("A", "B", rationale=big),
    "alternatives": lambda db, big: db.decisions.record("A", "B", alternatives=[big]),
    "tags": lambda db, big: db.decisions.record("A", "B", tags=[big]),
    "an outcome": lambda db, big: db.decisions.record("A", "B", outcome=big),
    "a denial": lambda db, big: (run := _waiting(db))[0](deny={run[1]: big}),
    "an approver": lambda db, big: (run := _waiting(db))[0](approve=[run[1]], by=big),
    "a checkpoint's metadata": _checkpoint,
    "an item": lambda db, big: Store(db).put(("a",), "b", {"c": big}),
}


@pytest.mark.parametrize("what", BESIDE_A_TEXT)
def test_huge_metadata_and_the_like(what, db):
    with pytest.raises(UsageError, match=r"limits\.textBytes") as caught:
        BESIDE_A_TEXT[what](db, "word " * 420_000)
    assert len(str(caught.value)) < 200
    assert column(db, "SELECT count(*) FROM payloads WHERE length(body) > 100000") == [0]


def test_a_files_document_with_huge_metadata_is_skipped():
    lines = [{"text": "Large", "more": "word " * 420_000}, {"text": "Small"}]
    said = cli("index", write("a.jsonl", "\n".join(map(json.dumps, lines)))).stderr
    assert "document 1" in said and "limits.textBytes" in said
    assert cli_json("sql", "SELECT text FROM documents") == [{"text": "Small"}]
