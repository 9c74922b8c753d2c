"""The indexed text says what the page shows, and a doubt names the rest."""

import datetime
import re
import resource
import zipfile
import zlib
from pathlib import Path

import docx
import openpyxl
import pptx
import pypdf
import pytest
from docx.oxml import parse_xml
from openpyxl.comments import Comment
from openpyxl.styles import Font
from pptx.chart.data import CategoryChartData
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, StreamObject, TextStringObject
from support import bytes_on_disk, cli_json, configure, write
from support.media import pdf, png

from agentdb.search import indexer, readers
from agentdb.search.formats.cell_formats import as_shown
from agentdb.search.readers import read_documents

SPACES = (
    'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main" '
    'xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"'
)
EQUATION = (
    f"<m:oMath {SPACES}><m:f><m:num><m:r><m:t>a+b</m:t></m:r></m:num><m:den><m:sSup><m:e><m:r>"
    "<m:t>r</m:t></m:r></m:e><m:sup><m:r><m:t>2</m:t></m:r></m:sup></m:sSup></m:den></m:f></m:oMath>"
)


def read(path):
    doubts = []
    (document,) = read_documents(Path(path), str(path), 50_000_000, doubts.append)
    return document.text, doubts


def with_part(path, name, content):
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        *((0.15, "0%", "15%"), (0.1255, "0.0%", "12.6%"), (1234, "00000", "01234")),
        *((12.5, "[$€-407]#,##0.00", "€12.50"), (1234.5, '#,##0.00\\ "€"', "1,234.50 €")),
        *((-5, "#,##0_);[Red](#,##0)", "(5)"), (-5, "$0.00", "-$5.00"), (0, '0;-0;"nil"', "nil")),
        *((5551234567, "(000) 000-0000", "(555) 123-4567"), (2_500_000, '0.0,,"M"', "2.5M")),
        *((9.999, "0.00E+00", "1.00E+01"), (12345, "##0.0E+0", "12.3E+3"), ("x", ";;;", "")),
        *((1234567, '#,##0,.0"K"', "1,234.6K"), ("12", '"No. "@', "No. 12"), ("x", "0%", "x")),
        *((12345, "0.00E+00", "1.23E+04"), (1.5, "# ?/?", "1 1/2"), (0.5, "#.##", ".5")),
        *((0.1 + 0.2, "General", "0.3"), (1200, "General", "1200"), (True, "General", "TRUE")),
        (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$1,234.50"),
        (datetime.date(2026, 3, 1), "d mmm yyyy", "1 Mar 2026"),
        (datetime.date(2026, 3, 1), "mm-dd-yy", "2026-03-01"),
        (datetime.time(14, 5), "h:mm AM/PM", "2:05 PM"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_a_number_is_written_by_its_format(value, code, shown):
    assert as_shown(value, code) == shown


def test_a_workbook():
    book = openpyxl.Workbook()
    book.active.append(["Tea", 0.15, None, 7, "Gone"])
    book.active["B1"].number_format, book.active["D1"].number_format = "0%", "[<5]0;0.0"
    book.active["E1"].font, book.active["A1"].comment = Font(strike=True), Comment("Ask Jo", "x")
    (hidden := book.create_sheet("Old")).sheet_state = "hidden"
    hidden.append(["Secret"])
    book.save("a.xlsx")
    text, doubts = read("a.xlsx")
    assert text.split("\n")[1:] == ["Tea | 15% |  | 7 | ~~Gone~~", "Comment on A1: Ask Jo"]
    assert "[<5]0;0.0" in doubts[0] and "hidden sheet Old" in doubts[1]


def test_a_word_file():
    word = docx.Document()
    word.sections[0].footer.paragraphs[0].text = "Valid until May"
    rule = word.add_paragraph("Pets are ")
    for piece in ("n", "ot"):
        rule.add_run(piece).font.strike = True
    rule.add_run(" allowed")
    rule.add_run("psst").font.hidden = True
    for clause in ("Pay", "Leave"):
        word.add_paragraph(clause, style="List Number")
    word.add_paragraph("So ")._p.append(parse_xml(EQUATION))
    ticked = "<w:fldChar><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData></w:fldChar>"
    word.add_paragraph()._p.append(parse_xml(f"<w:r {SPACES}>{ticked}<w:t>Tea</w:t></w:r>"))
    word.add_picture(str(write("a.png", png())))
    word.save("a.docx")
    with_part("a.docx", "word/novelty.xml", "<a><t>A part of tomorrow</t></a>")
    text, doubts = read("a.docx")
    assert text.split("\n\n") == [
        *("Valid until May", "Pets are ~~not~~ allowed", "1. Pay", "2. Leave"),
        *("So (a+b)/(r^2)", "[x] Tea"),
    ]
    assert re.search("hidden text.*novelty.xml.*image1.png", " ".join(doubts))


def test_slides():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[6])
    shape = slide.shapes.add_textbox(0, 0, 9, 9)
    shape.text = "The area is "
    shape.text_frame.paragraphs[0]._p.append(parse_xml(EQUATION))
    both = parse_xml('<AlternateContent xmlns="urn:x"><Choice/><Fallback/></AlternateContent>')
    shape._element.addprevious(both)
    both[0].append(shape._element)
    (data := CategoryChartData()).categories = ["May", "June"]
    data.add_series("Sales", [3, 4])
    slide.shapes.add_chart(51, 0, 0, 9, 9, data)
    deck.save("a.pptx")
    lines = [line.strip() for line in read("a.pptx")[0].split("\n")[1:]]
    assert lines == ["The area is (a+b)/(r^2)", "| May | June", "Sales | 3 | 4"]


def test_a_slide_shows_numbers_formats_and_its_layouts_text():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(layout := deck.slide_layouts[1])
    slide._element.set("show", "0")
    slide.shapes[1].text = "Pay\nLeave"
    for paragraph in slide.shapes[1].text_frame.paragraphs:
        rule = parse_xml('<buAutoNum xmlns="urn:x" type="alphaLcParenR"/>')
        paragraph._p.get_or_add_pPr().append(rule)
    (shape := slide.shapes.add_textbox(0, 0, 9, 9)).text = "Not an offer"
    layout.shapes._spTree.append(shape._element)
    data = CategoryChartData(number_format="0%")
    data.categories = [datetime.date(2026, 3, 1), datetime.date(2026, 4, 1)]
    data.add_series("Share", [None, 0.3])
    slide.shapes.add_chart(51, 0, 0, 9, 9, data)
    deck.save("a.pptx")
    text, doubts = read("a.pptx")
    assert doubts == [] and text.split("\n")[1:] == [
        *("(This slide is hidden in the show.)", "a) Pay", "b) Leave"),
        *(" | 2026-03-01 | 2026-04-01", "Share |  | 30%", "Not an offer"),
    ]


def test_a_sheet_shows_its_footer_and_not_its_hidden_cells():
    sheet = (book := openpyxl.Workbook()).active
    for row in (["Tea", 1, 46082], ["Gone", 3, 4], ["Folded", 5, 6]):
        sheet.append(row)
    sheet.column_dimensions["B"].hidden = sheet.row_dimensions[2].hidden = True
    sheet.row_dimensions.group(3, 3, hidden=True)
    sheet["C1"].number_format = "0"
    sheet["C1"]._style.numFmtId = 31
    sheet.oddFooter.center.text, sheet.oddFooter.center.size = "Without tax && tips", 12
    book.save("a.xlsx")
    text, (doubt,) = read("a.xlsx")
    assert text.split("\n")[1:] == ["Tea | 2026-03-01", "Folded | 6", "Without tax & tips"]
    assert "hidden rows or columns" in doubt


def test_a_word_file_shows_symbols_and_watermarks():
    line = (word := docx.Document()).add_paragraph("Take 10")
    for digit in "12":
        line.add_run(digit).font.superscript = True
    for text, font in ((" m", "Symbol"), ("g ", None), ("\uf0fe", "Wingdings"), ("?", "Webdings")):
        line.add_run(text).font.name = font
    line._p.append(parse_xml(f'<w:r {SPACES}><textpath xmlns="urn:x" string="VOID"/></w:r>'))
    word.save("a.docx")
    text, (doubt,) = read("a.docx")
    assert text == "Take 10^12 \u03bcg [x] \ufffd\n\nVOID" and "font of their own" in doubt


@pytest.mark.parametrize(("height", "is_struck"), [(723.5, True), (718, False)])
def test_a_pdf_shows_raised_signs_and_lines_through_words(height, is_struck):
    pages, stream = pypdf.PdfWriter(clone_from=write("a.pdf", pdf("Hello"))), StreamObject()
    stream.set_data(
        b"BT /F1 12 Tf 72 720 Td (It costs $25) Tj /F1 8 Tf 60 4 Td (1) Tj "
        b"/F1 12 Tf 5 -4 Td ( a month) Tj ET 80 %.1f 30 0.6 re f" % height
    )
    pages.pages[0][NameObject("/Contents")] = pages._add_object(stream)
    pages.write("a.pdf")
    text, doubts = read("a.pdf")
    assert text.endswith("It costs $25^1 a month") and ("struck out" in str(doubts)) == is_struck


def test_each_chunk_of_a_pages_long_table_has_its_header(open_db):
    rows = "".join(f"<tr>\n<td>item{n}</td>\n<td></td><td>{n}</td></tr>" for n in range(400))
    header = "<tr><td><th colspan=2>Euros<tr><th>Name\n<th>Debit<th>Credit"
    write("a.html", f"<p>a | b<table>{header}{rows}</table><p>The end")
    (db := open_db()).index("a.html")
    assert db.search("item350")[0].heading == "| Euros | / Name | Debit | Credit"
    assert db.search("end")[0].heading == ""


def test_doubts_are_named_each_time_and_quote_nothing(db, monkeypatch):
    monkeypatch.setattr(indexer, "_SETTLED_SECONDS", -1)
    (word := docx.Document()).add_paragraph("Hello")
    word.save("a.docx")
    with_part("a.docx", "word/novelty.xml", "<a><t>password=Hq7fLm29xZ81</t></a>")
    first, second = db.index("a.docx"), db.index("a.docx")
    assert first.doubts == second.doubts != {} and second.unchanged == 1
    assert "Hq7f" not in str(first.doubts)


def test_a_newer_reader_brings_back_no_invalidated_file(db, monkeypatch):
    monkeypatch.setattr(indexer, "_SETTLED_SECONDS", -1)
    db.index(write("a.txt", "Pets are not allowed"))
    db.invalidate("a.txt", by="ops", reason="Outdated")
    with monkeypatch.context() as newer:
        newer.setattr(indexer, "_READERS_VERSION", 1000)
        newer.setattr(readers, "decode_text", lambda *_: "Pets are ~~not~~ allowed")
        assert db.index("a.txt").skipped == 1 and db.search("pets") == []
    assert db.index(write("a.txt", "Pets are welcome")).documents == 1


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("$25<sup>1</sup>", "$25^1"),
        (
            "$25<sup>1</sup>5 2<sup>n+1</sup> 101<sub>2</sub> H<sub>2</sub>O",
            "$25^1 5 2^(n+1) 101_2 H2O",
        ),
        ("<table>\n<tr><td>A<td>1\n<tr><td>B<td>2\n</table>", "\n| A | 1 |\n| B | 2 |"),
        ("<b style='visibility: hidden'>No</b>~~~~", "~~~~"),
        ("21<sup>st</sup> Street, Acme<sup>®</sup>", "21st Street, Acme®"),
        ("Pets are <del>not</del> allowed", "Pets are ~~not~~ allowed"),
        ('<span style="text-decoration: line-through">$9</span>', "~~$9~~"),
        (
            "<table><tr><td>Rent<td><td>500<tr><td>Fee<td>9<td></table>",
            "| Rent | | 500 | | Fee | 9 | |",
        ),
        ("<table><tr><td rowspan=2>A</td><td>1</td></tr><tr><td>2</td></tr>", "| A | 1 | | | 2 |"),
        ("<ol start=4 type=i><li>Pay<li>Go</ol>", "iv. Pay v. Go"),
        ("<input type=checkbox checked>Tea <input value=Ann>", "[x] Tea Ann"),
        ("<div hidden><div>No</div>No</div>Yes<p style='display: none'>No<p>Too", "Yes Too"),
        ("<math><msup><mi>r</mi><mn>2</mn></msup></math>", "r ^2"),
    ],
)
def test_a_page(html, text):
    assert read(write("a.html", html))[0] == text


def test_a_filled_form(db, server):
    def field(kind, name, value):
        named = {"/Subtype": "/Widget", "/FT": kind}
        entries = {key: NameObject(each) for key, each in named.items()}
        entries |= {"/T": TextStringObject(name), "/V": value}
        return DictionaryObject({NameObject(key): each for key, each in entries.items()})

    form = pypdf.PdfWriter(clone_from=write("a.pdf", pdf("Application")))
    fields = [
        field("/Tx", "Town", TextStringObject("Leeds")),
        field("/Btn", "Pets", NameObject("/Yes")),
        field("/Tx", "PIN", TextStringObject("4711")),
    ]
    fields[2][NameObject("/Ff")] = pypdf.generic.NumberObject(1 << 13)
    form.pages[0][NameObject("/Annots")] = ArrayObject(fields)
    form.write("a.pdf")
    assert read("a.pdf")[0].split("\n")[-2:] == ["Town: Leeds", "[x] Pets"]
    server.script("Read.")
    db.run("Go", attachments=["a.pdf"])
    assert b"leeds" in bytes_on_disk()
    db.forget(matching="Leeds")
    assert b"leeds" not in bytes_on_disk()


@pytest.mark.parametrize(
    ("start", "header"),
    [
        (["Price list,,,", "name,town,net,gross"], "name,town,net,gross"),
        (["sep=,", "Price list,,,", ",,,", "name,town,net,gross"], "name,town,net,gross"),
        (["name,town,price,", ",,net,gross"], "name,town,price, / ,,net,gross"),
        ([",where,price,", "name,town,net,gross"], ",where,price, / name,town,net,gross"),
        (["name,town,net,gross", ",,EUR,EUR"], "name,town,net,gross / ,,EUR,EUR"),
        (["Sales,,,", "name,town,2025,2026"], "name,town,2025,2026"),
        ([",town,net,gross"], ",town,net,gross"),
    ],
)
@pytest.mark.parametrize("kind", ["csv", "xlsx"])
def test_each_chunk_of_a_long_table_has_the_real_header(open_db, start, header, kind):
    lines = [*start, *(f"item{n},Leeds,{n},{n}.5" for n in range(300))]
    write("a.csv", "\n".join(lines))
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line.split(","))
    book.save("a.xlsx")
    (db := open_db()).index(f"a.{kind}")
    (hit,) = db.search("item250")
    assert re.findall(r"\w+", hit.heading.removeprefix("sheet Sheet")) == re.findall(r"\w+", header)


def test_files_that_unpack_to_gigabytes_are_refused():
    configure()
    Path("docs").mkdir()
    docx.Document().save("docs/a.docx")
    with_part("docs/a.docx", "word/header9.xml", b"<w:p/>" * 9_000_000)
    book = openpyxl.Workbook()
    for _ in range(2000):
        book.active.append(["x" * 32_000])
    book.save("docs/b.xlsx")
    pages = pypdf.PdfWriter(clone_from=write("a.pdf", pdf("Hello")))
    stream = StreamObject()
    stream.set_data(zlib.compress(b"(a) Tj " * 4_000_000))
    stream[NameObject("/Filter")] = NameObject("/FlateDecode")
    pages.pages[0][NameObject("/Contents")] = pages._add_object(stream)
    pages.write("docs/c.pdf")

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))

    reasons = cli_json("index", "docs", preexec_fn=cap)["skipped_files"]
    assert len(reasons) == 3 and all("unpacked" in reason for reason in reasons.values())


def test_public_files_lose_no_word(data):
    """Their expected texts have equations in LaTeX, whose commands are no words of the page."""
    files = [file for file in (data / "office").iterdir() if file.suffix.endswith("x")]
    for file in files:
        expected = re.sub(r"\\[a-zA-Z]+|0pt|\[author:|time:", " ", Path(f"{file}.md").read_text())
        ours = read(file)[0]
        words = re.findall(r"\d+(?:\.\d+)*|[^\W\d_]+", expected)
        assert [word for word in words if word not in ours] == [], file.name
    assert len(files) == 6
