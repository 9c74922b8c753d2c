"""Today's code reads histories and users' names differently, and still knows the stored ones.

`format-2-imports.db` is the release's import of `format-2-histories/`, under the key "fixture". It
also has one user twice: first under the redaction rule `customer-\\d`, and then without it.
"""

import json
import shutil

import pytest
from support import bytes_on_disk, column, write
from support.released import FIXTURES

HISTORIES = FIXTURES / "format-2-histories"
USER = "shop/customer-1"
LATER = {
    "claude-code": {
        "type": "user",
        "sessionId": "claude-code",
        "timestamp": "2026-03-01T11:00:00Z",
        "message": {"content": "<system-reminder>Plan first</system-reminder>\nUse tabs"},
    },
    "dates": {"content": "Yes", "date": "2026-03-05", "time": "10:00"},
}


@pytest.fixture
def db(open_db, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "fixture")
    return open_db(path=shutil.copy(FIXTURES / "format-2-imports.db", "copy.db"))


@pytest.mark.parametrize("name", ["claude-code", "codex", "chatgpt", "dates"])
def test_importing_a_history_again_adds_nothing(name, db):
    before = db.memory.messages(name)
    assert before and db.import_messages(HISTORIES / f"{name}.jsonl") == {name: 0}
    assert db.memory.messages(name) == before


@pytest.mark.parametrize(
    ("name", "new"),
    [
        ("claude-code", [("system", "2026-03-01T11"), ("user", "2026-03-01T11")]),
        ("dates", [("user", "2026-03-05T10")]),
    ],
)
def test_what_it_has_gained_is_added_once_as_it_is_read_today(name, new, db):
    text = (HISTORIES / f"{name}.jsonl").read_text() + json.dumps(LATER[name])
    grown, known = write(f"{name}.jsonl", text), len(db.memory.messages(name))
    assert [db.import_messages(grown)[name] for _ in range(2)] == [len(new), 0]
    assert [(each.role, each.at[:13]) for each in db.memory.messages(name)[known:]] == new


@pytest.mark.parametrize(("name", "text"), [("claude-code", "Use tabs"), ("dates", "Bye")])
@pytest.mark.parametrize("whole", [True, False])
def test_what_was_erased_does_not_come_back_in_another_form(name, text, whole, db):
    (message,) = (each for each in db.memory.messages(name) if text in each.content)
    db.forget(message.id) if whole else db.forget(matching=text)
    assert db.import_messages(HISTORIES / f"{name}.jsonl") == {name: 0}


@pytest.mark.parametrize(
    ("named", "gone"),
    [
        ({"conversation": "support"}, {"message"}),
        ({"id": "note"}, {"note"}),
        ({"id": "letter"}, {"letter"}),
        ({"matching": "letter"}, {"letter"}),
        ({}, {"message", "note", "letter"}),
    ],
)
def test_erasing_reaches_both_ids_of_a_user(named, gone, db):
    assert len(column(db, "SELECT id FROM user_names")) == 2
    db.forget(user=USER, **named)
    left = bytes_on_disk(db.path)
    for thing in ("message", "note", "letter"):
        for which in ("first", "second"):
            assert (f"the {which} {thing}".encode() in left) == (thing not in gone), (which, thing)
    assert db.verify().valid


def test_and_so_does_erasing_by_a_messages_id(db):
    for id in column(db, "SELECT id FROM messages WHERE user IS NOT NULL"):
        assert db.forget(id, user=USER).complete
    assert column(db, "SELECT id FROM messages WHERE user IS NOT NULL") == []


def test_a_snapshot_of_that_user_has_what_both_ids_hold(db, open_db):
    db.for_user(USER).snapshot("theirs.db")
    said = column(open_db(path="theirs.db"), "SELECT content FROM messages ORDER BY entry")
    assert said == ["The first message", "The second message"]
