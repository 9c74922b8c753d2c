"""Redaction must hide a secret without damaging a user's files, a run, or the file's structure."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from support import COMMAND, assert_sound, bytes_on_disk, cli, cli_json, column, configure, write
from support.history import PRICE
from support.server import Say, call

import agentdb

# Put together here, so that no scanner takes this file for a leak.
SECRET = "Zq7Xw2Vn" * 4
KEY = "sk-" + "proj-" + SECRET
SETTINGS = f'retries = 3\napi_key = "{KEY}"\n'
EMAIL = "first.last@example.org"
PLACEHOLDER = re.compile(r"\[REDACTED:[^\]]+\]")


def redaction(**settings):
    return {"observability": {"redaction": {"enabled": True, **settings}}}


def write_agent(code):
    write("agents/clerk/SKILL.md", "Handle it.")
    write("agents/clerk/agent.py", code)


def assert_key_is_not_stored():
    assert SECRET.lower().encode() not in bytes_on_disk()


# Handlers

COPIER = '''
from pathlib import Path

import agentdb

@agentdb.tool(readonly=True)
def load() -> str:
    """Read the settings."""
    return Path("settings.py").read_text()

@agentdb.tool(protected=True)
def approve() -> str:
    """Ask for a yes."""
    return "Yes"

def handle_message(message, context):
    text = {read}.replace("retries = 3", "retries = 5")
    context.call_tool("approve")
    {save}
    return "Saved."
'''
READ = {
    "step": 'context.step("read", Path("settings.py").read_text)',
    "tool": 'context.call_tool("load")',
}
SAVE = {
    "step": 'context.step("save", lambda: Path("settings.py").write_text(text))',
    "tool": 'context.call_tool("write_file", path="settings.py", content=text)',
}


@pytest.mark.parametrize("save", SAVE)
@pytest.mark.parametrize("read", READ)
def test_a_handler_that_reads_and_then_writes_keeps_a_secret_intact(read, save, db):
    file = write("settings.py", SETTINGS)
    write_agent(COPIER.format(read=READ[read], save=SAVE[save]))
    run = db.run("Raise the retries", agent="clerk", grants=["approve", "write_file"])
    assert file.read_text() == SETTINGS.replace("retries = 3", "retries = 5")
    assert run.answer == "Saved."
    assert_key_is_not_stored()
    assert_sound(db)
    assert (
        "identical" in cli("replay", run.id, process=True).stdout
    )  # in a process that never saw the key


@pytest.mark.parametrize("read", READ)
def test_a_handler_keeps_a_secret_intact_through_a_resume(read):
    configure()
    file = write("settings.py", SETTINGS)
    write_agent(COPIER.format(read=READ[read], save=SAVE["step"]))
    cli("run", "clerk", "Raise the retries", "--on-denied", "pause", code=3)
    elsewhere = os.environ | {"AGENTDB_REDACTION_KEY": "another"}
    refusal = cli("resume", "last", "--grant", "approve", env=elsewhere, code=2).stderr
    assert "AGENTDB_REDACTION_KEY" in refusal and file.read_text() == SETTINGS
    cli("resume", "last", "--grant", "approve")
    assert file.read_text() == SETTINGS.replace("retries = 3", "retries = 5")
    assert_key_is_not_stored()


# An agent's file tools


def change_settings(server, change):
    """The model reads settings.py, and then makes the call that `change(placeholder)` gives."""

    def respond(request):
        if not request.results:
            return call("read_file", path="settings.py")
        if len(request.results) == 1:
            return change(PLACEHOLDER.search(request.results[0])[0])
        return "Done."

    server.respond = respond


def run_with_file_tools(process, db):
    if process == "same process":
        db.run("Change the settings", grants=["edit_file", "write_file"])
    else:
        cli("run", "Change the settings", "--on-denied", "pause", code=3)
        cli("resume", "last", "--grant", "edit_file", "--grant", "write_file", process=True)


CHANGES = {
    "edit_file": lambda hidden: call(
        "edit_file", path="settings.py", old=f'api_key = "{hidden}"', new=f'token = "{hidden}"'
    ),
    "write_file": lambda hidden: call(
        "write_file", path="settings.py", content=f'retries = 3\ntoken = "{hidden}"\n'
    ),
}
COPIES = {
    "edit_file": lambda hidden: call("edit_file", path="notes.md", old="Nothing", new=hidden),
    "write_file": lambda hidden: call("write_file", path="notes.md", content=hidden),
}


@pytest.mark.parametrize("process", ["same process", "another process"])
@pytest.mark.parametrize("tool", CHANGES)
def test_an_agent_changes_a_file_without_seeing_or_damaging_its_secret(tool, process, db, server):
    configure(server.entry())
    file = write("settings.py", SETTINGS)
    change_settings(server, CHANGES[tool])
    run_with_file_tools(process, db)
    assert file.read_text() == SETTINGS.replace("api_key", "token")
    assert not any(SECRET in request.text for request in server.seen)
    assert_key_is_not_stored()
    assert_sound(db)


@pytest.mark.parametrize("process", ["same process", "another process"])
@pytest.mark.parametrize("tool", COPIES)
def test_a_secret_is_never_restored_into_another_file(tool, process, db, server):
    configure(server.entry())
    write("settings.py", SETTINGS)
    notes = write("notes.md", "Nothing yet")
    change_settings(server, COPIES[tool])
    run_with_file_tools(process, db)
    assert notes.read_text() == "Nothing yet"
    assert column(db, "SELECT status FROM tool_calls WHERE tool = ?", tool)[-1] != "ok"


@pytest.mark.parametrize(
    "example",
    ["postgres://postgres:" + "postgres@db", f"OPENAI_API_KEY={KEY}"],
    ids=["a URL", "a key"],
)
def test_a_models_own_example_reaches_the_tool_as_it_wrote_it(example, db, server):
    server.script(call("write_file", path="example.txt", content=example), "Written.")
    db.run("Write an example", grants=["write_file"])
    assert column(db, "SELECT status FROM tool_calls") == ["ok"]
    assert Path("example.txt").read_text() == example
    assert_key_is_not_stored()
    assert_sound(db)


# Our own structure


@pytest.mark.parametrize(
    ("variable", "word"), [("SORT_KEY", "cost_usd"), ("PARTITION_KEY", "customer_id")]
)
def test_a_plain_word_in_a_variable_is_no_secret(variable, word, open_db, server, monkeypatch):
    monkeypatch.setenv(variable, word)
    configure(server.entry(price=PRICE))
    db, asked = open_db(server.entry(price=PRICE)), []

    @agentdb.tool(readonly=True)
    def orders(customer_id: str, order_by: str) -> str:
        """List a customer's orders."""
        asked.append((customer_id, order_by))
        return "None"

    server.script(call("orders", customer_id="12", order_by=word), f"Sorted by {word}.")
    run = db.run("List the orders", tools=[orders])
    assert asked == [("12", word)] and run.answer == f"Sorted by {word}."
    assert run.cost_usd == pytest.approx(0.0012)
    assert cli_json("runs")[0]["cost_usd"] == pytest.approx(0.0012)
    assert_sound(db)


STAMPER = """
import app

def handle_message(message, context):
    fact = context.memory.set("order", "It has shipped")
    app.seen.append((context.now(), context.new_id(), fact, context.memory.recall("shipped")[0].id))
    return context.ask("Where is it?")
"""


@pytest.mark.parametrize("rule", [r"\d{6}", r"\d{2}", "[0-9a-f]{8}", "cost", "text|name|input"])
def test_a_rule_never_damages_our_own_structure(rule, open_db, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "app", app := SimpleNamespace(seen=[]))
    write_agent(STAMPER)
    db = open_db(server.entry(price=PRICE), **redaction(rules=[rule]))
    server.script("On its way.")
    run = db.run("Ask about 123456, its cost and its name, and deadbeef", agent="clerk")
    assert (run.status, run.error, run.answer) == ("completed", None, "On its way.")
    assert PLACEHOLDER.search(db.runs()[0]["task"])  # the rule is at work
    assert run.cost_usd == pytest.approx(0.0006)
    assert column(db, "SELECT cost_usd FROM model_attempts") == [pytest.approx(0.0006)]
    db.export(run.id, "report")
    totals = yaml.safe_load(Path("report/worklog.yaml").read_text())["totals"]
    assert totals.get("cost_usd") == pytest.approx(0.0006)
    ((now, new_id, fact, recalled),) = app.seen
    assert now.tzinfo and re.fullmatch("[0-9a-f]+", new_id)
    assert fact == recalled == db.memory.long_term.item("order").id
    assert_sound(db)
    assert app.seen[1:] == app.seen[:1]  # the replay got the same values


# Personal values

MAILER = '''
from pathlib import Path

import agentdb

@agentdb.tool(protected=True)
def send(to: str) -> str:
    """Send the mail."""
    Path("outbox").write_text(to)
    return f"Sent to {to}"
'''


def pause_before_mailing(server, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "the team's key")
    configure(server.entry(), **redaction())
    write_agent(MAILER)

    def respond(request):
        task = request.body["messages"][1]["content"]
        return "Done." if request.results else call("send", to=PLACEHOLDER.search(task)[0])

    server.respond = respond
    cli("run", "clerk", f"Mail {EMAIL}", "--on-denied", "pause", code=3)


def test_a_paused_call_with_an_email_is_approved_in_another_process(server, monkeypatch):
    pause_before_mailing(server, monkeypatch)
    assert b"first.last" not in bytes_on_disk()
    cli("resume", "last", "--grant", "send", process=True)
    assert cli_json("sql", "SELECT status FROM tool_calls")[-1] == {"status": "ok"}
    assert Path("outbox").read_text() == EMAIL
    assert b"first.last" not in bytes_on_disk()
    assert not any("first.last" in request.text for request in server.seen)
    assert cli_json("replay", "last")["identical"] and cli_json("verify")["valid"]


def test_another_redaction_key_cannot_recover_the_email(server, monkeypatch):
    pause_before_mailing(server, monkeypatch)
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "another key")
    command = [COMMAND, "resume", "last", "--grant", "send"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=300)
    assert not Path("outbox").exists()
    assert "first.last" not in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_collection_named_by_an_email_is_found(open_db):
    db = open_db(**redaction())
    db.add_documents([{"id": "a", "text": "The walrus eats clams."}], collection=EMAIL)
    db.add_documents([{"id": "b", "text": "The walrus sleeps."}], collection="other@example.org")
    later = open_db(**redaction())
    assert [hit.source for hit in later.search("walrus", collection=EMAIL)] == ["a"]
    assert later.remove_documents("a", collection=EMAIL) == 1
    assert b"first.last" not in bytes_on_disk()


# Reasoning


@pytest.mark.parametrize("format", ["anthropic", "responses", "chat", "ollama"])
def test_reasoning_that_matches_a_pattern_goes_back_as_it_was(format, open_db, server):
    db = open_db(server.entry(format=format))
    server.script(
        Say(calls=[("list_files", {})], thinking="a harmless thought"),
        Say(calls=[("list_files", {"glob": "*.md"})], thinking=f"opening/{KEY}/closing"),
        "Done.",
    )
    assert db.run("Look around").answer == "Done."
    sent = json.dumps(server.seen[-1].body)
    assert "a harmless thought" in sent
    assert f"opening/{KEY}/closing" in sent and "[REDACTED" not in sent
    assert_key_is_not_stored()
    assert_sound(db)
