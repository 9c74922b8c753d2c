"""Erasure and sharing, where they are easy to get wrong."""

import base64
import calendar
import html
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from hashlib import sha256
from types import SimpleNamespace
from urllib.parse import quote, quote_plus

import apsw
import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, results, write
from support.server import Say, call

import agentdb
from agentdb.errors import RunLockedError

NAME = "Zorblattings"
STEM = b"zorblat"
FULL_NAME = f"{NAME} Quixwarbler"
NUMBER = 4929731865502214


def write_handler(body):
    write("agents/clerk/SKILL.md", "Handle it.")
    write("agents/clerk/agent.py", f"def handle_message(message, context):\n    {body}\n")


def text_with(word, *, at):
    """One sentence, in which `word` starts at that offset."""
    return ("ledger " * at)[: at - 1] + f" {word} and so on."


# Beside other runs


@contextmanager
def run_under_way(db, server, task, answer):
    """A run that stays in its tool until `go_on()`, or the end of the block."""
    arrived, released = threading.Event(), threading.Event()

    @agentdb.tool(readonly=True)
    def linger() -> str:
        """Take a while."""
        arrived.set()
        assert released.wait(120)
        return "Ready"

    server.script(call("linger"), answer)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(db.run, task, tools=[linger], memory=False)
        try:
            assert arrived.wait(120)
            yield SimpleNamespace(id=db.runs()[0]["id"], go_on=released.set)
        finally:
            released.set()
        assert run.result().status == "completed"


def test_forget_waits_for_a_run_that_holds_the_words(db, open_db, server):
    eraser = open_db()
    with (
        ThreadPoolExecutor() as pool,
        run_under_way(db, server, f"Who is {NAME}?", f"{NAME} signs.") as run,
    ):
        forgetting = pool.submit(eraser.forget, matching=NAME, derived=True)
        wait([forgetting], timeout=1)  # gives a forget that does not wait the time to finish
        run.go_on()
        erasure = forgetting.result()
    assert STEM not in bytes_on_disk()
    assert erasure.complete and db.verify().valid


def test_forget_names_a_run_that_stays_in_the_way_and_erases_nothing(
    db, open_db, server, monkeypatch
):
    monkeypatch.setattr("agentdb.custody.erasure.WAIT_SECONDS", 0.2)
    db.remember(f"{NAME} signs", key="signer")
    with run_under_way(db, server, f"Who is {NAME}?", "Nobody.") as run:
        with pytest.raises(RunLockedError, match=run.id[:8]):
            open_db().forget(matching=NAME)
        assert db.memory.long_term.get("signer") == f"{NAME} signs"
    assert db.verify().erased == 0
    assert_sound(db)


def test_others_start_and_end_their_runs_while_forget_waits_for_a_slow_one(db, open_db, server):
    with (
        ThreadPoolExecutor() as pool,
        run_under_way(db.for_user("ann"), server, f"I am {NAME}", "Hello.") as slow,
    ):
        forgetting = pool.submit(open_db().forget, user="ann")
        assert wait([forgetting], timeout=0.5).not_done
        assert open_db().for_user("bob").run("Go", provider="local").status == "completed"
        assert not forgetting.done()
        slow.go_on()
        assert forgetting.result().complete
    assert STEM not in bytes_on_disk()


def test_a_tool_that_forgets_what_its_own_run_holds_is_refused_at_once(db, server):
    def erase_me() -> str:
        """Erase the user."""
        return str(db.forget(user="ann").complete)

    server.script(call("erase_me"), "I could not.")
    db.for_user("ann").run("Erase me", tools=[erase_me])
    assert "is being executed right now. Nothing was erased" in server.seen[-1].results[0]


def test_forget_does_not_wait_for_an_unrelated_run(db, open_db, server):
    db.remember(f"{NAME} signs")
    with run_under_way(db, server, "Name a colour", "Blue."):
        open_db().forget(matching=NAME)
        assert STEM not in bytes_on_disk()
    assert_sound(db)


def test_runs_and_forgets_side_by_side_both_succeed(open_db):
    db = open_db()
    db.add_documents(["The books are kept in the safe."])

    def ask_often(own):
        return [own.run("Who keeps the books?", conversation="office") for _ in range(12)]

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask_often, open_db()) for _ in range(3)]
        while not all(asker.done() for asker in askers):
            db.remember(f"{NAME} keeps the books")
            db.add_messages("office", [{"content": NAME}])
            db.forget(matching=NAME)
    runs = [run for asker in askers for run in asker.result()]
    assert [run.error for run in runs if run.status != "completed"] == []
    assert STEM not in bytes_on_disk() and db.verify().valid


# Shapes, cuts and encodings


@pytest.mark.parametrize(
    ("result", "text"),
    [({NAME: True}, NAME), ({"cards": [NUMBER]}, str(NUMBER)), (NUMBER, str(NUMBER))],
    ids=["key", "number in a list", "bare number"],
)
def test_a_key_or_a_number_in_a_steps_result_goes(result, text, db):
    write_handler(f'context.step("fetch", lambda: {result!r}); return "Fetched."')
    run = db.run("Fetch it", agent="clerk")
    erasure = db.forget(matching=text)
    assert text.lower().encode() not in bytes_on_disk()
    assert erasure.unreplayable_runs == [run.id] and db.verify().valid


@pytest.mark.parametrize(
    ("task", "answer"),
    [
        ("Who signs?", f"I know.\n\nThey are signed by {NAME}\nQuixwarbler, the treasurer."),
        (text_with(FULL_NAME, at=100), "Noted."),
        (text_with(FULL_NAME, at=383), "Noted."),
        ("Who signs?", text_with(FULL_NAME, at=583)),
    ],
    ids=["two claims", "a title", "an episode's task", "an episode's outcome"],
)
def test_no_cut_copy_outlives_its_run(task, answer, db, server):
    server.script(answer)
    db.run(task)
    db.forget(matching=FULL_NAME)
    assert STEM not in bytes_on_disk() and b"quixwar" not in bytes_on_disk()
    assert db.verify().valid


def test_a_passage_that_ends_amid_the_name_goes_with_its_document(db, server):
    text = f"The old walrus ledger is always signed by {NAME}\nQuixwarbler, " + "and so on " * 20
    db.add_documents([{"id": "ledger", "text": text}], chunking={"size": 16, "overlap": 0})
    server.script(call("search", query="walrus"), "Found.")
    db.run("Find the walrus", memory=False)
    (shown,) = server.seen[-1].results
    assert NAME in shown and "Quixwarbler" not in shown
    db.forget(matching=FULL_NAME)
    assert STEM not in bytes_on_disk() and db.verify().valid


ADDRESS = "zoë.o'neill&co@example.com"
ENCODED = {
    "url": quote(ADDRESS),
    "url in lower case": quote_plus(ADDRESS).lower(),
    "html": html.escape(ADDRESS),
    "html by number": "".join(c if c.isalnum() else f"&#{ord(c)};" for c in ADDRESS),
    "json": json.dumps(ADDRESS)[1:-1],
    "json for a web page": ADDRESS.replace("'", "\\u0027").replace("&", "\\u0026"),
    "hex": ADDRESS.encode().hex(),
    "base64": base64.b64encode(ADDRESS.encode()).decode(),
    "base64 of capitals": base64.b64encode(ADDRESS.upper().encode()).decode(),
    # Base64 takes three bytes at a time, so what comes before the text changes how it reads.
    "base64 after 1 byte": base64.b64encode(f"<{ADDRESS}>".encode()).decode(),
    "base64 after 2 bytes": base64.b64encode(f'["{ADDRESS}"]'.encode()).decode(),
}


@pytest.mark.parametrize("encoding", ENCODED)
@pytest.mark.untraced
def test_usual_encodings_are_found(encoding, db):
    encoded = ENCODED[encoding]
    db.add_documents([{"id": "log", "text": f"Before {encoded} after"}])
    db.remember(f"The link has {encoded} in it")
    db.forget(matching=ADDRESS)
    assert encoded[5:-5].lower().encode() not in bytes_on_disk()
    (kept,) = column(db, "SELECT text FROM documents")
    assert kept.startswith("Before ") and kept.endswith(" after") and "[erased]" in kept


# Digests


def test_a_revised_document_loses_the_name_that_was_its_digest(db, server):
    text = "The locker opens with 48213."
    db.add_documents([text])
    (old_name,) = column(db, "SELECT source FROM documents")
    server.script(call("search", query="locker"), f"It has a code. [{old_name}:1]")
    db.run("Does the locker open?")
    db.remember(f"Lockers are described in {old_name}")
    db.forget(matching="48213")
    assert old_name.removeprefix("text-").encode() not in bytes_on_disk()
    assert sha256(text.encode()).hexdigest()[:16].encode() not in bytes_on_disk()
    assert [hit.content for hit in db.search("locker")] == ["The locker opens with [erased]."]
    assert db.verify().valid


def test_a_later_prompts_digest_differs_between_two_runs_that_were_told_the_same(db, server):
    """Else whoever guessed an erased result could check that guess against the steps that stay."""
    for _ in range(2):
        server.script(Say(calls=[("list_files", {"glob": "*.none"}, "call_1")]), "Done.")
        db.run("Go", memory=False)
    sql = "SELECT body ->> '$.input.digest' FROM payloads JOIN model_calls ON entry = seq"
    assert len(set(column(db, sql))) == 4
    assert_sound(db)


# Reads

READS = {
    "search": lambda db: db.search("gate")[0].content,
    "recall": lambda db: db.recall("gate", tiers=["long_term"])[0].content,
    "get": lambda db: db.memory.long_term.get("gate"),
}


@pytest.fixture(
    params=["grep", *(f"{read} in a {place}" for read in READS for place in ("tool", "step"))]
)
def reader(request, db, server, monkeypatch):
    """A run that read the gate code in this way, and the id of what it read."""
    read, _, place = request.param.partition(" in a ")
    if read in ("grep", "search"):
        db.index(write(source := "gate.md", "The gate code is QX7391"))
    else:
        source = db.remember("The gate code is QX7391", key="gate").id

    @agentdb.tool(readonly=True)
    def look_up() -> str:
        """Look the code up."""
        return READS[read](db)

    if place == "step":
        monkeypatch.setitem(sys.modules, "app", SimpleNamespace(look_up=lambda: READS[read](db)))
        write_handler('import app; return context.step("look up", app.look_up)')
        run = db.run("Let me in", agent="clerk", memory=False)
    else:
        server.script(call("look_up") if place else call("grep", pattern="gate"), "Try QX7391.")
        run = db.run("Let me in", tools=[look_up], memory=False)
    assert "QX7391" in run.answer
    return run, source


def test_forget_follows_every_read(reader, db):
    run, source = reader
    erasure = db.forget(source)
    assert erasure.unreplayable_runs == erasure.shown_to == [run.id] and not erasure.complete
    assert db.forget(source, derived=True).complete
    assert b"qx7391" not in bytes_on_disk() and db.verify().valid


def test_invalidate_follows_every_read(reader, db):
    run, source = reader
    assert db.invalidate(source, by="ops", reason="Changed").runs == [run.id]
    assert_sound(db)


@pytest.mark.parametrize("read", ['node("gate")', 'search("gate")[0]'])
def test_a_node_that_a_step_looked_up_counts_as_read(read, db, monkeypatch):
    db.graph.add_node("gate", label="Gate QX7391")
    (entry,) = column(db, "SELECT seq FROM entries WHERE kind = 'graph'")
    monkeypatch.setitem(sys.modules, "app", db)
    write_handler(f'import app; return context.step("look up", lambda: app.graph.{read}.label)')
    assert db.run("Let me in", agent="clerk", memory=False).answer == "Gate QX7391"
    assert column(db, "SELECT facts -> 'reads' FROM entries WHERE kind = 'value'") == [f"[{entry}]"]


# What a run takes with it

WRITES = {
    "memory": lambda db, text: db.remember(text),
    "document": lambda db, text: db.add_documents([text]),
    "node": lambda db, text: db.graph.add_node("patient", label=text),
    "decision": lambda db, text: db.decisions.record("Treat", text),
    "message": lambda db, text: db.add_messages("notes", [{"content": text}]),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("what", WRITES)
def test_a_run_takes_what_its_tool_wrote_through_the_api(what, fails, db, server):
    @agentdb.tool(readonly=True)
    def note() -> str:
        """Take a note."""
        WRITES[what](db, f"{NAME} is unwell")
        db.index(write("rota.md", "The ward opens at nine"))
        assert not fails
        return "Noted."

    server.script(call("note"), "Done.")
    run = db.run("Take a note", tools=[note])
    assert_sound(db)
    assert db.forget(run.id).complete
    assert STEM not in bytes_on_disk() and db.verify().valid
    assert column(db, "SELECT source FROM documents") == ["rota.md"]


@pytest.mark.parametrize("what", ["memory", "document"])
def test_a_retraction_and_a_snapshot_follow_what_a_tool_wrote(what, db, server, open_db):
    def note() -> str:
        """Take a note."""
        WRITES[what](db, f"{NAME} is unwell")
        return "Noted."

    def found(db):
        return len(db.search(NAME) + db.recall(NAME, tiers=["long_term"]))

    server.script(call("note"), "Done.")
    run = db.run("Take a note", tools=[note])
    db.snapshot("copy.db", run=run.id)
    assert found(db) == found(open_db(path="copy.db")) == 1
    db.invalidate(run.id, by="ops", reason="Wrong")
    assert found(db) == 0 and db.verify().valid


def test_the_preview_of_a_key_names_its_namespaces(db):
    db.remember("Paris", key="city")
    db.remember("Berlin", key="city", namespace="staff")
    previews = [item.preview for item in db.forget("city", dry_run=True).items]
    assert previews == ["Paris", "Berlin (namespace staff)"]


def test_a_run_takes_its_forks_and_a_retraction_that_quotes_it(db):
    run = db.run(f"{NAME} has gout", provider="local")
    fork = db.fork(run.id, 2, instruction="Be brief", provider="local")
    db.invalidate(run.id, by="ops", reason=f"It says that {NAME} has gout")
    assert set(db.forget(run.id).unreplayable_runs) == {run.id, fork.id}
    assert STEM not in bytes_on_disk() and db.verify().valid


@pytest.mark.parametrize(
    ("stored", "typed"),
    [
        ("\u0130brahim Y\u0131lmaz", "ibrahim yilmaz"),
        ("Ibrahim Yilmaz", "\u0130brahim Y\u0131lmaz"),
        ("Zorb\u00adlat\u200btings", NAME),
        ("Zorblat-\ntings", NAME),
    ],
)
def test_a_word_is_found_however_it_was_typeset(stored, typed, db):
    db.add_documents([{"id": "scan", "text": f"Before {stored} after"}])
    db.forget(matching=typed)
    assert column(db, "SELECT text FROM documents")[0].split() == ["Before", "[erased]", "after"]


def test_a_snapshot_lists_what_was_said_about_the_run(db):
    run = db.run("Name a colour", provider="local")
    db.feedback(run.id, 0.0, comment="Too vague")
    db.invalidate(run.id, by="ops", reason="Wrong")
    previews = {item.preview for item in db.snapshot("copy.db", run=run.id).included}
    assert {"Too vague", "ops Wrong"} <= previews


# Versions


def test_the_path_of_a_deleted_file_takes_all_its_versions(db):
    write("docs/other.md", "Tea is at four.")
    for text in (f"{NAME} signs", f"{NAME} no longer signs"):
        page = write("docs/staff.md", text)
        db.index("docs")
    page.unlink()
    assert db.index("docs").removed == 1
    db.forget("docs/staff.md")
    assert STEM not in bytes_on_disk() and db.verify().valid
    assert column(db, "SELECT source FROM documents") == ["docs/other.md"]


@pytest.mark.parametrize("deleted", [False, True], ids=["current", "deleted"])
def test_a_key_takes_all_its_versions(deleted, db):
    db.remember(f"{NAME} signs", key="signer")
    db.remember("Quixwarbler signs", key="signer")
    db.remember("Tea is at four", key="tea")
    if deleted:
        db.memory.long_term.delete("signer")
    db.forget("signer")
    assert STEM not in bytes_on_disk() and b"quixwar" not in bytes_on_disk()
    assert db.memory.long_term.get("tea") == "Tea is at four" and db.verify().valid


# Our own wording, and parts of words


@pytest.mark.parametrize(
    "wording",
    [
        "Eve",
        "Look before you answer",  # the system prompt
        "from evidence",  # a built-in agent
        "regular expression",  # a built-in tool
        "Recalled from memory",
        "earlier run",
        "not a language model",
        "Task",
    ],
)
def test_our_own_wording_never_matches(wording, open_db):
    db = open_db()
    db.add_documents(["Backups are kept for thirty days."])
    db.remember("Backups are kept in the vault")
    for agent in ("researcher", "researcher", "reviewer", "auditor", "architect"):
        db.run("How long are backups kept?", agent=agent)
    assert column(db, "SELECT 1 FROM payloads WHERE body LIKE ?", f"%{wording}%")
    erasure = db.forget(matching=wording)
    assert erasure.erased == 0
    assert erasure.complete
    assert_sound(db)


def test_a_users_words_match_even_where_they_repeat_ours(db, server):
    server.script("Blue.", "Noted.")
    other = db.run("Name a colour", memory=False)
    run = db.run("My motto: look before you answer", memory=False)
    db.forget(matching="Look before you answer")
    assert results(db) == {other.id: "identical", run.id: "unavailable"}


FACTS = {"a": "Eve signs", "b": "Tea is at seven", "c": "We have seven cups", "d": "Keep it level"}


def test_the_weekday_that_a_run_is_told_is_our_own_wording(open_db, clock):
    db = open_db(clock=clock)
    for _ in range(7):
        clock.advance(days=1)
        db.run("Go")
    for day in calendar.day_name:
        db.remember(f"Today is {day}, so the shop is open")
        assert db.forget(matching=day).erased == 1
    assert_sound(db)


def test_only_whole_words_match_unless_more_is_asked_for(db):
    for key, text in FACTS.items():
        db.remember(text, key=key)
    plan = db.forget(matching="Eve", whole_words=False, dry_run=True)
    assert plan.inside_words == {"seven": 2, "level": 1}
    erasure = db.forget(matching="Eve")
    assert erasure.complete and erasure.erased == 1
    assert {i.key: i.content for i in db.memory.long_term.items()} == FACTS | {
        "a": "[erased] signs"
    }
    db.forget(matching="Eve", whole_words=False)
    assert db.memory.long_term.get("d") == "Keep it l[erased]l"


def test_the_command_takes_whole_words_and_shows_parts_of_words(db):
    configure()
    db.add_documents(["Eve pours tea at seven, from Eve's pot."])
    assert "seven" in cli("forget", "--matching", "Eve", "--inside-words", "--dry-run").stdout
    cli("forget", "--matching", "Eve", "--yes")
    assert column(db, "SELECT text FROM documents") == [
        "[erased] pours tea at seven, from [erased]'s pot."
    ]


# What is out of reach


def execute(db, statement):
    with closing(apsw.Connection(str(db.path))) as connection:
        connection.execute(statement)


def test_a_users_own_table_is_named_until_it_is_dropped(db, server):
    configure()
    server.script("Noted.")
    db.run(f"Who is {NAME}?")
    execute(db, "CREATE TABLE report AS SELECT * FROM runs")
    execute(db, "CREATE TABLE totals AS SELECT count(*) AS runs FROM runs")
    done = cli("forget", "--matching", NAME, "--derived", "--yes", code=1)
    assert "report" in done.stdout + done.stderr
    erasure = db.forget(matching=NAME)
    assert erasure.tables == ["report"] and not erasure.complete
    assert column(db, "SELECT task FROM report") == [f"Who is {NAME}?"]
    execute(db, "DROP TABLE report")
    assert db.forget(matching=NAME).complete and STEM not in bytes_on_disk()


def test_a_name_in_the_chain_keeps_it_from_being_complete(db, server):
    configure()
    server.script("Ok")
    db.run("Go", model=f"{NAME}-7b")
    done = cli("forget", "--matching", NAME, "--yes", code=1)
    assert f"{NAME}-7b" in done.stdout + done.stderr
    assert not db.forget(matching=NAME).complete


# Sharing


def test_a_snapshot_of_one_run_leaves_a_users_own_table_out(db, server):
    server.script("Noted.", "Blue.")
    db.run(f"Who is {NAME}?")
    shared = db.run("Name a colour", memory=False)
    execute(db, "CREATE TABLE report AS SELECT * FROM runs")
    assert db.snapshot("one.db", run=shared.id).valid
    assert STEM not in bytes_on_disk("one.db")
    db.snapshot("all.db")
    assert len(cli_json("sql", "SELECT * FROM report", "--db", "all.db")) == 2


def test_a_snapshot_of_one_run_lists_what_it_shows_from_elsewhere(db, server):
    configure()
    server.script("Thirty days.", "Blue.", "Still thirty days.")
    earlier = db.run(f"How long are backups kept for {NAME}?", memory=True)
    alone = db.run("Name a colour", memory=False)
    fact = db.remember("Backups are kept in the vault")
    shared = db.run("How long are backups kept?", memory=True)
    assert NAME in server.seen[-1].text and "vault" in server.seen[-1].text

    said = cli("snapshot", "printed.db", "--run", shared.id)
    assert NAME in said.stdout + said.stderr
    included = db.snapshot("one.db", run=shared.id).included
    assert any(item.run_id == earlier.id and NAME in item.preview for item in included)
    (listed,) = [item for item in included if item.id == fact.id]
    assert (listed.kind, listed.run_id) == ("memory", None) and "vault" in listed.preview
    assert not {item.run_id for item in included} & {shared.id, alone.id}
    assert db.snapshot("alone.db", run=alone.id).included == []
