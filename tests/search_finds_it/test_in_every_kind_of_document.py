"""Each kind of file is read whole, cut where it makes sense, and cited by its page."""

import base64
import datetime
import json
import random
import zipfile

import docx
import numpy
import openpyxl
import pptx
import pydantic
import pytest
from support import assert_sound, cli, cli_json, column, configure, write
from support.media import pdf
from support.server import call

NOTE = """---
title: Parental leave
team: people
tags: [family, time off]
since: 2026-03-01
---

Each parent gets sixteen weeks at full pay.

## Asking

Tell your manager eight weeks ahead.
"""
BLOB = base64.b64encode(random.Random(19).randbytes(30_000)).decode()


def found(db, query, **options):
    return [(hit.source, hit.heading) for hit in db.search(query, **options)]


def test_a_title_reaches_every_chunk_and_front_matter_filters(open_db):
    write("notes/n1.md", NOTE)
    write("notes/n2.md", '+++\ntitle = "Sick leave"\nteam = "health"\n+++\nStay at home.')
    db = open_db()
    db.index("notes")
    first, second = db.search("parental", where={"tags": "family", "since": {"$gte": "2026"}})
    assert {first.heading, second.heading} == {"Parental leave", "Parental leave > Asking"}
    assert any("sixteen weeks" in hit.match.text for hit in (first, second))
    assert found(db, "leave", where={"team": "health"}) == [("notes/n2.md", "Sick leave")]
    assert all(not chunk.endswith("---") for chunk in column(db, "SELECT content FROM chunks"))


@pytest.mark.parametrize("front", ["a: [", "a: &x [1]\nb: *x", "a: " + "[" * 200 + "]" * 200])
def test_front_matter_that_cannot_be_read_stays_text_and_is_named(front, open_db, heard):
    write("a.md", f"---\n{front}\n---\nWalrus.")
    db = open_db()
    assert list(db.index("a.md").doubts) == ["a.md"] and "front matter" in heard
    assert db.search("walrus")


@pytest.mark.parametrize(
    ("encoding", "text", "word"),
    [
        ("gbk", "备份保留三十天，然后删除。每月第一天的备份保留一年。", "备份"),
        ("shift_jis", "バックアップは三十日間保存されます。", "保存"),
        ("koi8_r", "Резервные копии хранятся тридцать дней.", "копии"),
        (
            "cp1250",
            "Kopie zapasowe są przechowywane przez trzydzieści dni, a później usuwane.",
            "później",
        ),
        ("cp1252", "Le café est fermé à Noël.", "café"),
    ],
)
def test_an_older_encoding_is_decoded_and_named_as_a_guess(encoding, text, word, open_db, heard):
    write("a.txt", text.encode(encoding))
    db = open_db()
    db.index("a.txt")
    assert [hit.content for hit in db.search(word)] == [text] and "is a guess" in heard


def test_a_pdf_is_cited_by_page_and_its_broken_words_are_found(open_db, server, heard):
    write(
        "terms.pdf",
        pdf("Welcome aboard.", "", "The seller owes an indem-\nnity for any well-\nknown loss."),
    )
    db = open_db()
    run = db.run("indemnity owed by the seller", sources=["terms.pdf"])
    assert "[terms.pdf:4-6, page 3]" in run.answer and "may be scans: 2" in heard
    assert [(source.place, source.verified) for source in run.sources] == [("page 3", True)]
    assert found(db, "indemnity") == found(db, "known") == [("terms.pdf", "page 3")]
    configure(server.entry())
    server.script(call("search", query="welcome"), "Hello [terms.pdf:2].")
    assert "[terms.pdf:2] is in page 1" in cli("run", "Greet").stderr


def test_a_notebook_gives_its_cells_and_no_blob_is_a_chunk(open_db, heard):
    plot = {"output_type": "display_data", "data": {"image/png": BLOB, "text/plain": ["<Figure>"]}}
    cells = [
        {"cell_type": "markdown", "source": ["# Churn\n", "By cohort."]},
        {"cell_type": "code", "source": "plot(churn)", "outputs": [plot, {"text": ["auc 0.91\n"]}]},
    ]
    write("docs/a.ipynb", json.dumps({"cells": cells}))
    write("docs/b.md", f"Before ![x](data:image/png;base64,{BLOB}) walrus\n\nAfter.")
    write("docs/c.txt", f"Mail\n\n{base64.encodebytes(BLOB.encode()).decode()}\nThe end.")
    db = open_db()
    assert db.index("docs").chunks == 6 and "encoded data" in heard
    assert max(map(len, column(db, "SELECT content FROM chunks"))) < 100
    assert found(db, "auc") == [("docs/a.ipynb", "cell 2")]
    assert len(db.search("walrus")[0].content) < 100


def test_word_excel_and_powerpoint_are_read(open_db, heard):
    word = docx.Document()
    word.add_heading("Travel", 1)
    word.add_comment(word.add_paragraph("Trains come first.").runs, "Ask about ferries")
    word.add_paragraph("Keep receipts", style="List Bullet")
    for row, cells in zip(
        word.add_table(2, 2).rows, (["City", "Limit"], ["Oslo", "190"]), strict=True
    ):
        row.cells[0].text, row.cells[1].text = cells
    word.save("a.docx")
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Q3 costs")
    sheet.append(["Item", "Due", "Total"])
    sheet.append(["Kayak", datetime.date(2026, 9, 1), "=2*3"])
    book.save("b.xlsx")
    deck = pptx.Presentation()
    for title in ("Welcome", "Roadmap"):
        (slide := deck.slides.add_slide(deck.slide_layouts[5])).shapes.title.text = title
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped walrus"
    slide.notes_slide.notes_text_frame.text = "Mention the narwhal"
    deck.save("c.pptx")
    db = open_db()
    assert db.index("a.docx", "b.xlsx", "c.pptx").documents == 3
    (travel,) = db.search("oslo")
    assert "- Keep receipts\n\n| City | Limit |\n|---|\n| Oslo | 190 |" in travel.content
    assert found(db, "ferries") == [("a.docx", "Travel")]
    (kayak,) = db.search("kayak")
    assert kayak.heading == "sheet Q3 costs" and "Kayak | 2026-09-01 | =2*3" in kayak.content
    assert "1 of its formulas" in heard
    assert found(db, "walrus") == found(db, "narwhal") == [("c.pptx", "slide 2")]
    run = db.run("When is the kayak due?")
    assert ", sheet Q3 costs]" in run.answer and run.sources[0].place == "sheet Q3 costs"
    assert_sound(db)


def test_every_file_that_is_skipped_is_named_with_its_reason():
    configure(limits={"fileBytes": 5000})
    for number in range(12):
        write(f"docs/{number}.bin", bytes(range(256)))
    write("docs/bad.docx", "no zip")
    write("docs/old.doc", bytes(range(256)))
    with zipfile.ZipFile("docs/bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 200_000)
    assert "5 more were skipped" in cli("index", "docs").stderr
    reasons = cli_json("index", "docs")["skipped_files"]
    assert len(reasons) == 15 and "save it as DOCX" in reasons["docs/old.doc"]
    assert (
        "no readable DOCX" in reasons["docs/bad.docx"] and "unpacked" in reasons["docs/bomb.xlsx"]
    )


@pytest.mark.parametrize(
    ("name", "start", "row"),
    [("a.csv", "", "{},{}"), ("a.md", "# Stock\n\nAs counted.\n\n", "| {} | {} |")],
)
def test_each_chunk_of_a_table_has_its_header_and_whole_rows(name, start, row, open_db):
    header = row.format("article", "shelf")
    rule = ["|---|---|"] * (name == "a.md")
    rows = [row.format(f"widget{n}", n % 7) for n in range(600)]
    db = open_db()
    db.index(write(name, start + "\n".join([header, *rule, *rows])))
    for number in range(0, 600, 37):
        (hit,) = db.search(f"widget{number}")
        assert header in f"{hit.heading}\n{hit.match.text}"
        assert hit.match.text.split("\n")[-1] in rows


def test_code_is_cut_at_definitions(open_db):
    body = "".join(f"        total += step({n})\n" for n in range(25))
    methods = "\n".join(f"    def pay_{n}(self):\n{body}" for n in range(8))
    db = open_db()
    db.index(
        write("till.py", f"import os\n\n\n@final\nclass Till:\n{methods}\n\ndef other():\n    pass")
    )
    chunks = column(db, "SELECT content FROM chunks")
    assert len(chunks) > 2 and all(chunk.startswith("    def pay_") for chunk in chunks[1:])
    assert db.search("pay_5")[0].heading == "class Till:"


@pytest.mark.parametrize("user", [None, "ada"])
@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("def payWithVoucher():", "voucher"),
        ("parseHTTPResponse", "http"),
        ("pay_with_voucher", "payWithVoucher"),
        ("Hauptstraße 5", "Hauptstrasse"),
        ("HAUPTSTRASSE 5", "Hauptstraße"),
        ("كِتَابٌ جَدِيد", "كتاب"),
        ("שָׁלוֹם עולם", "שלום"),
        ("Καλημέρα κόσμε", "καλημερα"),
        ("Ёлка", "елка"),
        ("Łódź og Tromsø", "lodz"),
        ("indem\u00adnity", "indemnity"),
        ("Acme\u2122 anvils", "acme"),
    ],
)
def test_a_keyword_matches_however_it_is_written(text, query, user, open_db):
    db = open_db().for_user(user) if user else open_db()
    db.add_documents([{"id": "it", "text": text}, {"id": "other", "text": "Something else"}])
    assert [hit.source for hit in db.search(query)] == ["it"]
    db.remove_documents("it")
    assert not db.search(query)


def test_a_retracted_text_stays_out_when_it_is_read_in_a_new_way(open_db, heard):
    db = open_db()
    db.index(write("n.md", NOTE), chunking={"strategy": "fixed"})
    db.invalidate("n.md", reason="Wrong", by="ops")
    assert db.index("n.md").skipped == 1 and not db.search("parental")


def test_a_run_and_its_children_search_only_what_the_filter_allows(db, server, heard):
    for team, collection in (("red", "wiki"), ("blue", "wiki"), ("red", "mail")):
        record = {
            "id": team + collection,
            "text": f"The code is {team}{collection}7.",
            "team": team,
        }
        db.add_documents([record], collection=collection)
    searching = call("search", query="code")
    delegating = call("delegate", agent="auditor", task="Find the code")
    server.script(searching, call("read_file", path="bluewiki"), delegating, searching, "A.", "B.")
    run = db.run("Find the code", where={"team": "red"}, collection="wiki", budget_turns=2)
    assert db.resume(run.id).answer == "B."
    sent = " ".join(request.text for request in server.seen)
    assert "redwiki7" in server.seen[4].text and "bluewiki7" not in sent and "redmail7" not in sent
    assert_sound(db)
    configure()
    assert "bluewiki7" in cli("run", "What is the code?", "--where", "team=blue").stdout
    assert "No document matches" in cli("run", "code", "--collection", "wki").stderr
    assert "$near" in cli("run", "code", "--where", '{"a": {"$near": 1}}', code=2).stderr


def test_front_matter_stays_as_it_was_written(open_db):
    fields = "country: NO\nzip: 01234\nat: 12:30\nv: 1.10\non: !!bool x\nn: 7\nq: '7'\nok: true"
    db = open_db()
    db.index(
        write("a.md", f"--- \n{fields}\n---\nWalrus"), write("b.md", "---\n---\na: seal\n\n---\n")
    )
    texts = {"country": "NO", "zip": "01234", "at": "12:30", "v": "1.10", "on": "x", "q": "7"}
    assert db.search("walrus")[0].metadata == texts | {"n": 7, "ok": True}
    assert db.search("seal")[0].metadata == {}


def test_a_note_is_read_as_leniently_as_a_skill(open_db):
    db = open_db()
    db.index(write("a.md", "---\ntitle: Leave: how to ask\nfiles: *.py\nn:\xa07\n---\nWalrus"))
    assert db.search("walrus")[0].metadata == {
        "title": "Leave: how to ask",
        "files": "*.py",
        "n": 7,
    }


def test_ascii_that_looks_like_utf_7_stays_as_it_is(open_db):
    db = open_db()
    db.index(write("a.txt", text := "Walrus +AGEAYgBj- and +ZeVnLIqeMG4wxjCtMLkwyA- x"))
    assert db.search("walrus")[0].content == text


def test_metadata_may_hold_what_a_tool_may_return(open_db):
    class Owner(pydantic.BaseModel):
        name: str

    db = open_db()
    db.add_documents([{"text": "Walrus", "n": numpy.int64(7), "owner": Owner(name="Ada")}])
    assert db.search("walrus")[0].metadata == {"n": 7, "owner": {"name": "Ada"}}


def test_merged_cells_and_raised_digits_keep_their_meaning(open_db):
    word = docx.Document()
    word.add_paragraph("# of units: 10").add_run("6").font.superscript = True
    table = word.add_table(3, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Range"
    table.cell(1, 0).merge(table.cell(2, 0)).text = "North"
    for row, place, text in ((0, 2, "Max"), (1, 1, "1"), (1, 2, "2"), (2, 1, "3"), (2, 2, "4")):
        table.cell(row, place).text = text
    word.save("a.docx")
    db = open_db()
    db.index("a.docx")
    (hit,) = db.search("north")
    assert hit.heading == "" and hit.content.split("\n") == [
        *(
            "\\# of units: 10^6",
            "",
            "| Range | | Max |",
            "|---|",
            "| North | 1 | 2 |",
            "| | 3 | 4 |",
        )
    ]


def test_lists_of_paths_or_hashes_are_no_blobs_and_a_title_is_no_header(open_db):
    paths = [
        f"src/main/java/com/example/billing/v2/invoices/handlers/Refund{n}Handler" for n in range(9)
    ]
    hashes = [random.Random(n).randbytes(32).hex() for n in range(9)]
    write("docs/a.txt", "\n".join([*paths, "", *hashes]))
    write(
        "docs/b.csv",
        "Price list, 2024\nname,price\n" + "".join(f"item{n},{n}\n" for n in range(200)),
    )
    db = open_db()
    assert not db.index("docs").doubts and db.search("Refund4Handler") and db.search(hashes[4])
    assert found(db, "item150") == [("docs/b.csv", "name,price")]


def test_a_page_whose_name_is_erased_does_not_join_the_one_before(open_db):
    db = open_db()
    db.index(write("a.pdf", pdf("Seal", "Walrus", "Narwhal")))
    db.forget(matching="page 2")
    assert [found(db, word)[0][1] for word in ("seal", "walrus", "narwhal")] == [
        "page 1",
        "",
        "page 3",
    ]
