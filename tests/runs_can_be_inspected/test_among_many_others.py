"""Look-ups take short cuts in a large file, and give what plain SQL over the views gives."""

from itertools import combinations

import pytest
from support import column

import agentdb
from agentdb.database import core_of
from agentdb.observe import listings
from agentdb.observe.words import Words
from agentdb.testing import ScriptedModel

TEXTS = ['Say "Straße" to C:\\Temp', "The wombat\nsleeps", "ÉCOLE of zebras, by Quentin"]
COLUMNS = {
    "runs": "task || ' ' || answer FROM runs",
    "decisions": "task || ' ' || decision || ' ' || rationale || tags FROM decisions",
    "memories": "content FROM memory_history",
    "messages": "content FROM messages",
    "documents": "source || ' ' || text FROM documents",
}


@pytest.mark.parametrize("most_candidates", [2, 5000])
def test_words_are_found_however_they_are_stored(most_candidates, db, monkeypatch):
    monkeypatch.setattr(listings, "_MOST_CANDIDATES", most_candidates)
    for task, answer in zip(TEXTS, reversed(TEXTS), strict=True):
        db.run(task, model=ScriptedModel([answer]), memory=False)
        db.remember(task)
        db.add_messages("talk", [{"content": task}])
        db.add_documents([task])
    db.forget(matching="Quentin")

    def find(listed, words):
        core = core_of(db)
        filters = listings.Filters(Words(words, core.host.redactor))
        return listings.page_of(core.journal, listed, filters, 50).rows

    for listed, sql in COLUMNS.items():
        rows = db.sql(f"SELECT id, entry, {sql.replace(' FROM', ' AS text FROM')}")
        for words in ('"strasse"', "c:\\temp SAY", "sleeps wombat", "école", '"', "quentin"):
            found = find(listed, words)
            assert {row["entry"] for row in found} == {
                row["entry"]
                for row in rows
                if all(word in (row["text"] or "").casefold() for word in words.casefold().split())
            }
            assert found or words == "quentin"
        for row in rows:
            found = find(listed, row["id"][:12])
            assert row["entry"] in [each["entry"] for each in found]


def test_a_letter_that_folds_to_ascii_is_found_in_any_part_of_a_word(db):
    core = core_of(db)
    for letter in map(chr, range(128, 0x10000)):
        if any(map(str.isascii, letter.casefold())):
            entry, folded = db.remember(word := f"as{letter}ta", key=letter).entry, word.casefold()
            for start, end in combinations(range(len(folded) + 1), 2):
                words = Words(folded[start:end], core.host.redactor)
                assert entry in listings.holders_of(core.journal, words), (letter, start, end)


def test_runs_are_found_by_each_status(db):
    def start(*replies):
        refund = agentdb.tool(lambda: "Paid", name="refund", protected=True)
        agent = agentdb.Agent("clerk", "Pay", tools=[refund], model=ScriptedModel(replies))
        return db.run("Go", agent=agent, on_denied="pause").id

    ids = {"completed": start("Done"), "failed": start(), "paused": start(("refund", {}))}
    ids["cancelled"] = db.cancel(start(("refund", {}))).id
    for status, id in ids.items():
        assert [row["id"] for row in db.runs(status=status)] == [id]
        only = listings.Filters(equal={"status": status})
        assert [r["id"] for r in listings.page_of(core_of(db).journal, "runs", only, 9).rows] == [
            id
        ]
    assert column(db, "SELECT id FROM runs JOIN open_runs USING (entry)") == [ids["paused"]]
    assert db.verify().valid
