"""A name stands for the same user, whatever the rules of redaction have been."""

import pytest
from support import column

RULES = [r"\S+@intranet", r"customer-\d", r"shop-\d"]
ON = {"redaction": {"enabled": True, "rules": RULES}}
NAMES = ["c1@example.com", "c1@intranet", "eu/customer-1", "shop-1/customer-1/app", "customer-1"]


@pytest.mark.parametrize("settings", [(ON, {}, ON), ({}, ON, {})])
def test_as_rules_are_switched_on_and_off(settings, open_db):
    for turn, observability in enumerate(settings, 1):
        with open_db(observability=observability) as db:
            for name in NAMES:
                db.for_user(name).add_messages("c", [{"content": "Hello"}])
                assert len(db.for_user(name).memory.messages("c")) == turn
            assert db.for_user("eu/customer-2").memory.messages("c") == []
            assert len(column(db, "SELECT id FROM user_names")) == len(NAMES)


@pytest.mark.parametrize("settings", [(ON, {}), ({}, ON)])
def test_and_when_files_with_other_rules_merge(settings, open_db, monkeypatch):
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "shared")
    for path, observability in zip(("ours.db", "theirs.db"), settings, strict=True):
        with open_db(path=path, observability=observability) as db:
            for name in NAMES:
                db.for_user(name).remember(f"A note in {path}")
    db = open_db(path="ours.db", observability=settings[1])
    db.merge("theirs.db", knowledge=True)
    assert len(column(db, "SELECT id FROM user_names")) == len(NAMES)
    assert {len(db.for_user(name).memory.long_term.items()) for name in NAMES} == {2}


@pytest.mark.parametrize("settings", [(ON, {}), ({}, ON)])
def test_and_stays_erased_under_other_rules(settings, open_db):
    for path in ("theirs.db", "ours.db"):
        with open_db(path=path, observability=settings[0]) as db:
            for name in NAMES:
                db.for_user(name).remember(f"A note in {path}")
    open_db(path="ours.db", observability=settings[0]).forget(user=NAMES)
    db = open_db(path="ours.db", observability=settings[1])
    db.merge("theirs.db", knowledge=True)
    assert column(db, "SELECT content FROM memories") == []
