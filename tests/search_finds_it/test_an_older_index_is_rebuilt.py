"""A term is removed by giving its text again, so an index must be of today's `TERMS_VERSION`."""

import hashlib
import json

import pytest
from support import column

from agentdb.host.settings import Chunking
from agentdb.search import keywords
from agentdb.search.chunking import cut
from agentdb.search.keywords import indexed_terms

TABLES = ("document_terms", "memory_terms")
LINES = [
    "Refunds over 500 need approval. See TCK-204, max_retries and v1.2.",
    "東京都の返金は承認が必要です。ﾃﾞｰﾀ と ＡＢＣ１２３ も。",
    "환불은 승인이 필요합니다. การคืนเงินต้องได้รับอนุมัติ",
    "Возврат требует одобрения. धनवापसी के लिए मंज़ूरी चाहिए। يتطلب الاسترداد موافقة",
    "Cafe\u0301, café, Straße, \ufb01nal, x\u00b2 and \U0001f642.",
]
SAMPLE = "\n\n".join(
    [
        "---\ntitle: Refunds\n---\n# Refunds",
        *LINES,
        "## 返金\n\n### Steps",
        "\n".join(f"- {line}" for line in LINES),
        "> " + "\r\n> ".join(LINES),
        "```\n# no heading\n```",
        "Long\n----",
        " ".join(LINES * 8),
        "承認" * 700,
    ]
)
# Add a line for each new version, and change none: files that were made by it exist.
PINS = {
    1: {
        "terms": "fd1a32628e73e180",
        "fixed": "df8af68327a49f8c",
        "markdown": "aef14dc5416d918f",
        "index": "cee41da098655392",
    },
    2: {
        "terms": "89f14c85e2bf742f",
        "fixed": "df8af68327a49f8c",
        "markdown": "7ebdd468ceaed1e8",
        "index": "3c1caeddec970dc5",
    },
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def chunks(*, markdown):
    return [
        (chunk.start, chunk.end, chunk.parent_start, chunk.parent_end, chunk.heading)
        for size, overlap in [(16, 4), (256, 32)]
        for chunk in cut("a.md" if markdown else "a", SAMPLE, Chunking("auto", size, overlap))
    ]


def indexed(db, table):
    """Each term with its piece and its place in it."""
    with db._journal.store.transaction() as connection:
        connection.execute(
            f"CREATE VIRTUAL TABLE temp.seen USING fts5vocab(main, {table}, instance)"
        )
        rows = connection.execute("SELECT term, doc, offset FROM seen ORDER BY 2, 3").fetchall()
        connection.execute("DROP TABLE seen")
    pieces = sorted({item for _, item, _ in rows})
    return [(term, pieces.index(item), place) for term, item, place in rows]


def test_terms_and_chunks_change_only_with_the_version(open_db):
    db = open_db()
    db.add_documents([{"id": "sample.md", "text": SAMPLE}])
    db.remember(SAMPLE, key="sample")
    today = {
        "terms": digest(indexed_terms(SAMPLE, "")),
        "fixed": digest(chunks(markdown=False)),
        "markdown": digest(chunks(markdown=True)),
        "index": digest([indexed(db, table) for table in TABLES]),
    }
    assert today == PINS.get(keywords.TERMS_VERSION), "Raise TERMS_VERSION, and add a pin for it."


def fill(db):
    db.add_documents([{"id": "office", "text": "東京都の office"}, {"id": "other", "text": "Rest"}])
    db.remember("大阪府の depot", key="depot")


@pytest.mark.parametrize("which", ["older", "newer"])
def test_an_index_of_another_version_is_rebuilt(which, open_db, monkeypatch, heard):
    with monkeypatch.context() as then:
        then.setattr(keywords, "indexed_terms", lambda text, _: f"{text} stale")
        then.setattr(keywords, "TERMS_VERSION", keywords.TERMS_VERSION + (which == "newer"))
        with open_db() as db:
            fill(db)
            assert db.search("stale") and not db.search("京都")
            head = db.verify().head
    monkeypatch.setattr(keywords, "TERMS_VERSION", keywords.TERMS_VERSION + (which == "older"))

    open_db(readonly=True).search("京都")
    assert "a search may miss keywords" in heard
    db, fresh = open_db(), open_db(path="fresh.db")
    assert [hit.source for hit in db.search("京都")] == ["office"] and not db.search("stale")
    assert [hit.content for hit in db.recall("阪府")] == ["大阪府の depot"]
    fill(fresh)
    assert [indexed(db, table) for table in TABLES] == [indexed(fresh, table) for table in TABLES]
    assert db.verify().valid and db.verify().head == head
    versions = column(db, "SELECT value FROM cache_info WHERE key LIKE 'version of %'")
    assert versions == [str(keywords.TERMS_VERSION)] * 2


def test_an_erasure_leaves_no_term_of_another_version(open_db, monkeypatch):
    with monkeypatch.context() as then:
        then.setattr(keywords, "indexed_terms", lambda text, _: text.replace("depot", "depotstale"))
        with open_db() as db:
            fill(db)
    monkeypatch.setattr(keywords, "TERMS_VERSION", keywords.TERMS_VERSION + 1)
    db = open_db()
    db.forget(matching="depot")
    assert indexed(db, "memory_terms") == []
