"""Images, PDFs and texts: in each wire format, and in the file."""

import base64
import dataclasses
import sys
from pathlib import Path

import pytest
from support import (
    CHECKOUT,
    assert_sound,
    bytes_on_disk,
    cli,
    cli_json,
    column,
    configure,
    sdk_types,
    write,
)
from support.media import pdf, png
from support.server import Say, call, fail

import agentdb
from agentdb.errors import UsageError

IMAGE, OTHER, PAPER = png(1), png(2), pdf("An invoice for Zorblat", "Page two")
FORMATS = ["chat", "responses", "anthropic", "ollama"]
SETTINGS = {"temperature": 0, "top_p": 0.9, "seed": 1, "stop": ["END"], "max_output_tokens": 99}


def encoded(data):
    return base64.b64encode(data).decode()


def image(data=IMAGE, name="a.png"):
    return agentdb.Attachment(data, "image/png", name=name)


def stored(db):
    return set(column(db, "SELECT data FROM attachment_bytes"))


@agentdb.tool(readonly=True)
def screenshot():
    return ["The screen:", image(OTHER, "screen.png")]


@dataclasses.dataclass
class Line:
    text: str


@dataclasses.dataclass
class Total:
    lines: list[Line]
    note: str | None = None


@pytest.mark.parametrize("choice", ["required", "screenshot", "auto"])
@pytest.mark.parametrize("format", FORMATS)
def test_requests_fit_the_official_sdks_types(format, choice, open_db, server, heard):
    vendor = {"anthropic": "anthropic", "ollama": "ollama"}.get(format, "openai")
    db = open_db(server.entry(vendor, format=format, apiKey="test-key"))
    settings = SETTINGS | {"tool_choice": choice, "reasoning_effort": "low"}
    agent = agentdb.Agent("a", "Add up.", tools=[screenshot], output=Total, settings=settings)
    papers = [] if format == "ollama" else [write("invoice.pdf", PAPER)]
    server.script(Say(calls=[("screenshot", {})] * 2), "Seven.", *['{"lines": []}'] * 2)
    run = db.run("Go", agent=agent, attachments=[image(), *papers], conversation="c")
    assert run.output == db.run("And now?", agent=agent, conversation="c").output == Total([])
    for request in server.seen:
        sdk_types.validate(request)
        assert encoded(IMAGE) in request.text and (encoded(PAPER) in request.text) is bool(papers)
        assert (encoded(OTHER) in request.text) is (request is not server.seen[0])
    field = {"chat": "response_format", "responses": "text", "anthropic": "output_config"}
    native = ["lines" in str(r.body.get(field.get(format, "format"))) for r in server.seen]
    assert native == ([False, False, True, False] if format == "ollama" else [True] * 4)
    assert ("is not sent seed" in heard) is (format in ("responses", "anthropic"))
    assert_sound(db)


@pytest.mark.parametrize("format", FORMATS)
def test_the_sdks_types_can_refuse(format, open_db, server):
    server.script("Hi.")
    open_db(server.entry(format=format)).run("Go", memory=False)
    request = server.seen[0]
    sdk_types.validate(request)
    request.body.get("input", request.body.get("messages"))[-1]["unknown"] = 1
    with pytest.raises((ValueError, AssertionError)):
        sdk_types.validate(request)


def test_bytes_are_stored_once_and_go_with_their_last_payload(db, server, open_db):
    server.respond = lambda _: "Seen."
    first = db.run("One", attachments=[image()], conversation="c", memory=False)
    second = db.run("Two", attachments=[write("b.png", IMAGE), image(OTHER)], memory=False)
    third = db.run("Three", attachments=[image()], memory=False)
    assert column(db, "SELECT count(*) FROM attachment_bytes") == [2]
    assert encoded(IMAGE).lower().encode() not in bytes_on_disk()
    db.snapshot("copy.db", run=first.id)
    assert stored(copy := open_db(path="copy.db")) == {IMAGE} and copy.replay().identical
    db.forget(second.id)
    db.forget(conversation="c")
    assert stored(db) == {IMAGE} and db.replay(third.id).identical
    db.forget(third.id)
    assert IMAGE[33:].lower() not in bytes_on_disk() and db.verify().valid


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("UPDATE attachment_bytes SET data = x'00'", "was changed"),
        ("DELETE FROM attachment_bytes", "is missing"),
        ("DELETE FROM attachment_uses; DELETE FROM attachment_bytes", "disagrees"),
        ("INSERT INTO attachment_bytes VALUES ('0', x'00')", "no entry names"),
    ],
)
def test_tampering_with_them_shows(statement, reason, db, server):
    server.script("Seen.")
    db.run("Go", attachments=[image()])
    with db._journal.store.locked() as connection:
        connection.execute(f"PRAGMA foreign_keys = OFF; {statement}")
    assert reason in db.verify().reason


def test_forget_reads_a_pdf_and_keeps_a_messages_other_attachments(db, server):
    server.script("Seen.", "Still here.")
    paper = agentdb.Attachment(PAPER, "application/pdf")
    run = db.run("Read these", attachments=[paper, image()], conversation="c")
    erasure = db.forget(matching="Zorblat")
    assert (erasure.unreplayable_runs, erasure.unread_attachments) == ([run.id], 1)
    assert stored(db) == {IMAGE} and db.verify().valid
    db.run("And?", conversation="c")
    assert encoded(IMAGE) in server.seen[1].text and encoded(PAPER) not in server.seen[1].text


def test_they_count_toward_the_budget(db, server):
    run = db.run(
        "Go", agent=agentdb.Agent("a"), attachments=[write("a.pdf", PAPER)], budget_tokens=5000
    )
    assert (run.pause_reason, server.seen) == ("budget", [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("absent.png", "Cannot read the attachment absent.png"),
        (".", "Cannot read"),
        (image(b""), "is empty"),
        (image(b"just text"), "labelled image/png"),
        (agentdb.Attachment(b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\1\0", "audio/wav"), "is not text"),
        (image(IMAGE + b" " * 500), "limits.attachmentBytes"),
        (7, "not int"),
    ],
)
def test_a_bad_one_is_refused(given, message, open_db, server):
    db = open_db(server.entry(), limits={"attachmentBytes": 400})
    with pytest.raises(UsageError, match=message):
        db.run("Go", attachments=[given])
    assert db.runs() == []


def test_a_model_that_cannot_take_one_is_passed_over_or_named(open_db, servers):
    blind, seeing = servers(), servers()
    blind.respond = lambda _: fail(400, "This model does not support image input")
    seeing.respond = lambda _: "Seen."
    db = open_db(blind.entry("ollama"), seeing.entry())
    for given in (image(), write("a.pdf", PAPER)):
        assert db.run("Go", attachments=[given]).answer == "Seen."
    assert column(db, "SELECT status FROM model_attempts") == ["no_attachments", "ok"] * 2
    assert (
        "takes no PDF, such as a.pdf" in db.run("Go", attachments="a.pdf", provider="ollama").error
    )
    assert "cannot read an image" in db.run("Go", attachments=image(), provider="local").error


def test_the_command_attaches_files_and_standard_input(server):
    configure(server.entry())
    server.script("Seen.")
    key = "sk-" + "q7Rw2LmZ9xKd4TvB8nHs3YcF"
    cli("run", "Explain", "--attach", "-", "--attach", write("a.png", IMAGE), stdin=f"x = '{key}'")
    text, picture = server.seen[0].body["messages"][-1]["content"]
    assert text["text"].startswith('Explain\n\n<attachment name="stdin">\nx = \'[REDACTED:')
    assert picture["image_url"]["url"] == f"data:image/png;base64,{encoded(IMAGE)}"
    assert key.lower().encode() not in bytes_on_disk()
    assert "read once" in cli("run", "-", "--attach", "-", code=2).stderr
    assert cli_json("replay", "last")["identical"]


def test_a_message_takes_attachments_but_a_string_names_no_file(db, server, heard):
    write("secret.txt", "Do not read")
    db.add_messages(
        "c", [{"content": "", "attachments": [Path(write("a.png", IMAGE)), "secret.txt"]}]
    )
    server.script("Seen.")
    db.run("What is it?", conversation="c")
    assert encoded(IMAGE) in server.seen[0].text and "Do not read" not in server.seen[0].text
    assert "is left out" in heard


def test_an_mcp_tools_image_reaches_the_model(open_db, server):
    shop = {"command": sys.executable, "args": [str(CHECKOUT / "tests/support/shop.py")]}
    db = open_db(server.entry(), mcpServers={"shop": shop | {"protected": False}})
    write("shelf.png", IMAGE)
    server.script(call("shop__photo", path="shelf.png"), "Seen.")
    db.run("Go", agent=agentdb.Agent("a", tools=["shop__photo"]))
    assert encoded(IMAGE) in server.seen[1].text and stored(db) == {IMAGE}
