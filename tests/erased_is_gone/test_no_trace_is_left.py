import json
import random
import shutil
import subprocess
import time
from pathlib import Path

import apsw
import pytest
from support import COMMAND, bytes_on_disk, cli, cli_json, column, configure, results, write
from support.server import call

from agentdb.errors import NotFoundError, StoreError, UsageError

NAME = "Zorblattings"
STEM = b"zorblat"


def test_no_trace_of_a_word_that_went_everywhere(open_db, server):
    db = open_db(server.entry(), models=True)
    write(
        "docs/staff.md",
        f"# Staff\n\nThe treasurer is {NAME}.\nThe cook is Bo. See [more]({NAME}.md).",
    )
    write(f"docs/{NAME}.md", "A page about a treasurer.")
    db.remember(f"{NAME.upper()} signs the cheques", key=f"about {NAME}")
    db.add_documents([{"id": "d", "text": "A ledger", "metadata": {NAME: 1, "by": [NAME.lower()]}}])
    db.add_messages("c", [{"speaker": NAME, "content": "I keep the books"}, {"content": "Fine"}])
    db.graph.add_edges([(NAME, "keeps", "books"), ("Bo", "keeps", "pans")])
    server.script("Blue.", call("search", query="treasurer"), f"It is {NAME}.", "Still them.")
    other = db.run("Name a colour", memory=False)
    run = db.run("Who signs the cheques?", sources=["docs"])
    fork = db.fork(run.id, 4)
    db.export(run.id, "report")
    head = db.verify().head

    report = db.forget(matching=NAME.lower())
    assert STEM not in bytes_on_disk()
    assert report.unreplayable_runs == [run.id, fork.id]
    assert results(db) == {other.id: "identical", run.id: "unavailable", fork.id: "unavailable"}
    assert report.source_files == [f"docs/{NAME}.md", "docs/staff.md"]
    assert report.exports == [
        str(Path("report", name).absolute()) for name in ("finding.yaml", "sources.json")
    ]
    check = db.verify(head=head)
    assert check.valid and check.erased == report.erased
    assert "is erased" in cli("replay", run.id, code=2).stderr

    hit = db.search("who prepares the meals")[0]
    assert "The treasurer is [erased].\nThe cook is Bo." in hit.content and hit.vector_matches
    assert db.search("ledger")[0].metadata == {"[erased]": 1, "by": ["[erased]"]}
    assert [(m.speaker, m.content) for m in db.memory.messages("c")] == [
        ("[erased]", "I keep the books"),
        (None, "Fine"),
    ]
    assert db.decisions.get(run.id).decision == "It is [erased]."
    assert column(db, "SELECT decision FROM decisions WHERE run_id = ?", run.id) == [
        "It is [erased]."
    ]
    assert (
        "It is [erased]" in db.why(run.id).text and db.decisions.latest()[1].id == run.decision_id
    )
    assert column(db, "SELECT target FROM graph_edges") == ["pans", "docs/[erased].md"]
    assert not column(
        db, "SELECT 1 FROM vectors WHERE item >> 20 NOT IN (SELECT seq FROM payloads)"
    )
    for command in (["trace", run.id], ["runs"], ["diff", run.id, fork.id], ["why", fork.id]):
        cli(*command)


@pytest.mark.parametrize(
    "text",
    [
        "x " * 1020 + "José  O'Neill" + " y" * 600,
        "JOSÉ\nO\u2019NEILL",
        "Jose\u0301 o_neill",
        json.dumps("José O'Neill"),
    ],
    ids=["on a chunk's border", "wrapped", "decomposed", "escaped"],
)
def test_matching_finds_a_name_however_it_is_written(text, db):
    db.add_documents([f"Before {text} after"])
    db.forget(matching="José O'Neill")
    (kept,) = column(db, "SELECT text FROM documents")
    assert b"neill" not in bytes_on_disk() and kept.count("\n") == text.count("\n")
    assert kept.startswith("Before ") and kept.endswith(" after") and "[erased]" in kept


def test_a_revised_message_keeps_its_place_and_can_be_revised_again(db, server):
    first, *_ = db.add_messages(
        "c", [{"content": c} for c in ("Ada met Benedict", "Ada", "Then lunch")]
    )
    db.forget(matching="Ada")
    db.forget(matching="Benedict")
    server.script("Ok")
    db.run("Go", conversation="c")
    sent = [message["content"] for message in server.seen[0].body["messages"][1:]]
    assert sent == ["[erased] met [erased]", "Then lunch", "Go"]
    assert db.memory.messages("c")[0].id == first.id and set(results(db).values()) == {"identical"}
    db.forget(first.id)
    assert len(db.memory.messages("c")) == 3 and db.verify().valid


def test_by_id_takes_the_copies_too_and_revives_nothing(db, server):
    db.remember("The gate code is 1111", key="gate")
    fact = db.remember("The gate code is QX7391", key="gate")
    server.script("Try QX7391.", "As I said, qx7391!", "No idea.", "Blue.")
    runs = [
        db.run(task, memory=True)
        for task in ("What is the gate code?", "What should I try?", "Who built the gate?")
    ]
    other = db.run("Name a colour", memory=True)
    ids, erasure = [run.id for run in runs], db.forget(fact.id)
    assert erasure.unreplayable_runs == erasure.shown_to == ids and not erasure.complete
    assert b"code is 1111" not in bytes_on_disk()
    assert db.memory.long_term.get("gate") is None
    assert column(db, "SELECT answer FROM runs") == [*(run.answer for run in runs), "Blue."]
    assert db.forget(fact.id, derived=True).complete and b"qx7391" not in bytes_on_disk()
    assert column(db, "SELECT answer FROM runs") == [None, None, None, "Blue."]
    assert results(db)[other.id] == "identical" and db.verify().valid


def test_a_child_that_repeated_it_takes_its_parents_steps_along(db, server):
    db.index(write("a.md", f"{NAME} keeps the books"))
    db.index(write("a.md", f"{NAME} keeps the old books"))
    server.script(
        call("delegate", agent="auditor", task="Who keeps books?"),
        call("search", query="books"),
        NAME,
        NAME,
    )
    db.run("Find the keeper", memory=False)
    assert len(db.forget("a.md").shown_to) == 1
    erasure = db.forget("a.md", derived=True)
    assert erasure.complete and len(erasure.unreplayable_runs) == 2 and STEM not in bytes_on_disk()


def test_a_conversation_goes_with_its_runs(db, server):
    server.script(call("remember", text=f"{NAME} is vegan"), f"Hello {NAME}", "Blue.")
    db.run(f"I am {NAME}", conversation="c", memory=True)
    other = db.run("Name a colour", conversation="d", memory=False)
    db.forget(conversation="c")
    assert STEM not in bytes_on_disk() and results(db)[other.id] == "identical"
    with pytest.raises(NotFoundError):
        db.forget(conversation="c")


def test_the_command_shows_what_will_go_and_needs_a_yes():
    configure()
    cli("remember", f"{NAME} signs")
    assert f"{NAME} signs" in cli("forget", "--matching", NAME, "--dry-run").stdout
    refused = cli("forget", "--matching", NAME, code=2).stderr
    assert (
        "would erase the text of 1 entry" in refused
        and "--yes" in refused
        and STEM in bytes_on_disk()
    )
    done = cli("forget", "--matching", NAME, "--yes")
    assert "Erased" in done.stdout and NAME not in done.stdout and STEM not in bytes_on_disk()
    assert "Name one thing" in cli("forget", code=2).stderr


def test_what_cannot_be_erased_is_said(db, server):
    server.script("Ok")
    db.run("Go", model=f"{NAME}-7b")
    assert db.forget(matching=NAME).names == [f"{NAME}-7b"]
    with pytest.raises(UsageError, match="three characters"):
        db.forget(matching=" a ")


def test_a_reader_keeps_it_from_finishing_and_it_says_so(db):
    db.add_messages("c", [{"content": NAME}])
    reader = apsw.Connection(str(db.path))
    reader.execute("BEGIN; SELECT count(*) FROM payloads").fetchall()
    with pytest.raises(StoreError, match="holds a read transaction"):
        db.forget(conversation="c")
    assert STEM in bytes_on_disk()
    reader.close()
    assert db.forget(conversation="c").done and STEM not in bytes_on_disk()


@pytest.mark.untraced
def test_a_kill_leaves_a_valid_file_and_running_it_again_finishes(open_db):
    configure()
    db = open_db(path="base.db")
    db.add_documents(f"Note {n} on {NAME if n % 9 == 0 else 'nobody'}. " * 30 for n in range(1500))
    chance = random.Random(3)
    for attempt in range(4):
        path = shutil.copy("base.db", f"{attempt}.db")
        with subprocess.Popen(
            [COMMAND, "forget", "--matching", NAME, "-y", "--db", path], stdout=subprocess.DEVNULL
        ) as process:
            log = Path(f"{path}-wal")
            while process.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.02 * attempt))
            process.kill()
        assert cli_json("verify", "--db", path)["valid"]
        cli("forget", "--matching", NAME, "-y", "--db", path)
        assert STEM not in bytes_on_disk(path)
        assert column(open_db(path=path), "SELECT count(*) FROM documents") == [1500]


def test_a_conversation_goes_whole_after_an_earlier_erasure_and_touches_no_other(open_db):
    db = open_db()
    db.run("Who runs the office?", conversation="other")
    db.run(f"I am {NAME} and my locker code is 88421.", conversation="c")
    later = db.run("How long are backups kept?", conversation="other")
    db.snapshot("shared.db", run=later.id)
    assert b"88421" not in bytes_on_disk("shared.db")
    db.forget(matching=NAME)
    assert db.forget(conversation="c").exports == []
    assert b"88421" not in bytes_on_disk() and results(db)[later.id] == "identical"


def test_a_file_that_a_run_wrote_it_to_is_listed(db, server):
    server.script(call("write_file", path="notes.md", content=f"Ask {NAME}"), "Noted.")
    db.run("Take a note", grants=["write_file"])
    assert db.forget(matching=NAME).source_files == ["notes.md"]
