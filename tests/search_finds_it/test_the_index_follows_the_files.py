import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from support import COMMAND, HANDBOOK, cli, cli_json, column, configure, write

from agentdb.errors import NotFoundError, UsageError

TEXT = "# Menu\n\nThe café serves crème brûlée.\nIt closes at nine.\n"


def sources(db, query="walrus", **options):
    return sorted(hit.source for hit in db.search(query, 100, **options))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("cp1252"),
    ],
)
def test_every_encoding_gives_the_same_hit(data, open_db):
    db = open_db()
    db.index(write("menu.md", data))
    (hit,) = db.search("creme brulee")
    assert (hit.content, hit.end_line) == (TEXT.strip(), 4)


def test_hidden_ignored_binary_and_huge_files_are_skipped(open_db, heard, tmp_path):
    for name in ("a.md", "b.py", ".hidden/c.md", "build/d.md", "sub/e.log", "sub/keep.log"):
        write(name, "walrus")
    write(".gitignore", "build/\n*.log")
    write("sub/.gitignore", "!keep.log")
    write("image.png", b"\x89PNG\0\0\1walrus")
    write("huge.txt", "walrus " * 100)
    Path("link.md").symlink_to(write(tmp_path / "outside.md", "walrus"))
    db = open_db(limits={"fileBytes": 100})
    stats = db.index(".")
    assert sources(db) == ["a.md", "b.py", "sub/keep.log"]
    assert (stats.documents, stats.skipped, stats.extensions) == (
        3,
        3,
        {".md": 1, ".py": 1, ".log": 1},
    )
    assert "image.png: it is binary" in heard and "limits.fileBytes" in heard


def test_globs_and_collections(open_db):
    for name in ("docs/a.md", "docs/b.txt", "docs/old/c.md"):
        write(name, "walrus")
    db = open_db()
    db.index("docs", include="*.md", exclude=["old/"], collection="notes")
    db.index("docs/b.txt")
    assert sources(db, collection="notes") == ["docs/a.md"]
    assert sources(db) == ["docs/a.md", "docs/b.txt"]


def test_an_edited_renamed_or_deleted_file_leaves_no_stale_hit(open_db):
    edited, renamed, deleted, _ = (write(f"docs/{n}.md", f"The walrus {n}.") for n in "abcd")
    db = open_db(models=True)
    db.index("docs")
    write(edited, "The otter a.")
    renamed.rename("docs/z.md")
    deleted.unlink()
    stats = db.index("docs")
    assert (stats.added, stats.updated, stats.unchanged, stats.removed, stats.embedded) == (
        1,
        1,
        1,
        2,
        2,
    )
    assert sorted(hit.content for hit in db.search("walrus")) == [
        "The otter a.",
        "The walrus b.",
        "The walrus d.",
    ]
    assert column(db, "SELECT count(*) FROM vectors") == [3]
    shutil.rmtree("docs")
    assert db.index("docs").removed == 3 and db.search("walrus") == [] and db.verify().valid
    with pytest.raises(NotFoundError, match="no file or folder"):
        db.index("docs")


def test_a_settled_file_is_not_read_again(open_db, monkeypatch):
    db = open_db()
    db.index(HANDBOOK)
    monkeypatch.setattr("agentdb.search.indexer.read_documents", None)
    assert db.index(HANDBOOK).unchanged == 6


def test_a_run_searches_only_its_sources(open_db):
    write("docs/a.md", "The walrus eats clams.")
    write("docs2/b.md", "The walrus eats pizza.")
    db = open_db()
    db.index("docs2")
    answer = db.run("What does the walrus eat?", sources=["docs"]).answer
    assert "clams" in answer and "pizza" not in answer


def test_html_keeps_its_line_numbers_and_loses_its_markup(open_db):
    page = "<title>Zoo</title>\n<style>walrus{}</style>\n<p>A <b>wal</b>rus &amp; a seal</p>"
    db = open_db()
    db.index(write("zoo.html", page))
    assert column(db, "SELECT title || '|' || text FROM documents") == [
        "Zoo|Zoo\n\nA walrus & a seal"
    ]


def pdf(text):
    stream = f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 612 792]/Contents 4 0 R/Resources<</Font<</F1 5 0 "
        "R>>>>>>",
        f"<</Length {len(stream)}>>\nstream\n{stream}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = "".join(f"{n} 0 obj\n{item}\nendobj\n" for n, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\nstartxref\n1\n%%EOF"


def test_pdfs_are_read_or_skipped_with_the_reason(open_db, heard):
    write("a.pdf", pdf("The walrus sleeps"))
    write("scan.pdf", pdf(""))
    write("torn.pdf", "%PDF-1.4 and no more")
    db = open_db()
    db.index(".")
    assert [hit.content for hit in db.search("walrus")] == ["The walrus sleeps"]
    assert "may be a scan" in heard and "no readable PDF" in heard


def test_json_lines_keep_ids_and_metadata_and_survive_bad_lines(open_db, heard):
    lines = [
        '{"_id": 7, "title": "T", "text": "walrus one", "team": "x"}',
        "not json",
        '{"id": 7, "content": "walrus\u2028two"}',
        "",
        json.dumps({"text": "walrus " * 50}),
        '"walrus three"',
    ]
    db = open_db(limits={"fileBytes": 200})
    db.index(write("a.jsonl", "\r\n".join(lines)))
    assert sources(db) == ["7", "7#3", "a.jsonl#6"] and sources(db, where={"team": "x"}) == ["7"]
    assert "Read a.jsonl, but skipped 2 of its lines. The first is line 2" in heard
    assert db.index(write("a.jsonl", lines[0])).removed == 2


def test_records_are_updated_by_id_and_a_bad_one_is_named(open_db):
    db = open_db()
    db.add_documents([{"id": "a", "text": "walrus"}, "a bare walrus"])
    stats = db.add_documents([{"id": "a", "text": "otter"}, "a bare walrus"])
    assert (stats.updated, stats.unchanged, len(sources(db))) == (1, 1, 1)
    assert db.remove_documents("a") == 1 and db.search("otter") == []
    with pytest.raises(UsageError, match='document 1: it has no "text"'):
        db.add_documents(["fine", {"id": "b"}])
    with pytest.raises(UsageError, match="overlap"):
        db.add_documents(["fine"], chunking={"size": 32, "overlap": 32})


def test_a_killed_index_goes_on_where_it_stopped(open_db):
    lines = (
        json.dumps({"id": n, "text": f"Report {n}. " + "The herd moved north. " * 12})
        for n in range(600)
    )
    write("herd.jsonl", "\n".join(lines))
    db = open_db(models=True)
    with subprocess.Popen([COMMAND, "index", "herd.jsonl"], stderr=subprocess.DEVNULL) as process:
        while column(db, "SELECT count(*) FROM vectors")[0] < 100:
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert db.verify().valid and db.search("Report 599")[0].source == "599"
    stats = cli_json("index", "herd.jsonl")
    assert stats["unchanged"] == 600 and 0 < stats["embedded"] < 600
    assert column(db, "SELECT count(*) FROM vectors") == [600]


def test_the_commands_index_and_search():
    configure()
    write("a.jsonl", '{"id": "a", "text": "walrus", "year": 2024}\n{"id": "b", "text": "walrus"}')
    assert "8 documents" in cli("index", HANDBOOK, "a.jsonl", "--chunk-size", 128).stdout
    assert (
        "backups.md:5-8  Backups > Retention"
        in cli("search", "how long are backups kept", "-k", 1).stdout
    )
    for condition in ("year=2024", '{"year": {"$gte": 2000}}'):
        assert [hit["source"] for hit in cli_json("search", "walrus", "--where", condition)] == [
            "a"
        ]
    assert "KEY=VALUE" in cli("search", "walrus", "--where", "year", code=2).stderr
    assert "Nothing found" in cli("search", "zeppelin").stderr


def test_one_stray_nul_does_not_make_text_binary(open_db):
    db = open_db()
    db.index(write("export.txt", "Backups are kept\0 for a month.\n"))
    assert db.search("backups")[0].content == "Backups are kept for a month."


def test_documents_to_remove_may_come_in_a_list(open_db):
    db = open_db()
    db.add_documents([{"id": name, "text": "Tea"} for name in "abc"])
    assert db.remove_documents(["a", "b"], "a") == 2
    assert [hit.source for hit in db.search("tea")] == ["c"]
