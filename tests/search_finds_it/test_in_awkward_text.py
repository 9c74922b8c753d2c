"""Large and malformed text gives the right results. `bench/linear.py` measures the time."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt, rules_block
from support import cli, column, configure, write

from agentdb.errors import ConfigError, UsageError
from agentdb.host.settings import read_json_or_yaml
from agentdb.memory.links import describe
from agentdb.search.chunking import _block_parser
from agentdb.search.formats.html import html_to_text


@pytest.mark.parametrize(
    "opening", ["<a ", "<a", "</a ", '<a b="', '<a b=">" ', "<!--", "<![", "<![CDATA[", "<?"]
)
def test_markup_that_is_never_closed_is_kept_as_text(opening):
    rest = opening * 50_000
    assert html_to_text(f"<p>Before</p>\n{rest}") == ("", f"Before\n{rest.strip()}")


@pytest.mark.parametrize(
    ("html", "text"),
    [
        ("<!-- open\n<p>Still <b>read</b></p>", "<!-- open\nStill read"),
        ('<a title="open>One</a> <p>Two', "One Two"),
        ("<a title='a > b'\nhref=x/>One</a>", "\nOne"),
        ("<svg/>One<script src=x/>a < b; '<p>'</SCRIPT >Two<style>p {}", "One Two"),
        ("<![if x]>One<![endif]><![odd]><![CDATA[ > ]]><!-- > -->", "One"),
        ("a < b &amp; c &#" + "1" * 5000 + "; d", "a < b & c \ufffd d"),
        ("One" + "<svg></b>" * 50_000 + "Label</svg>Two", "One Label Two"),
    ],
    ids=["comment", "quote", "attributes", "code", "sections", "references", "elements"],
)
def test_odd_html_is_read(html, text):
    assert html_to_text(html)[1] == text


def test_an_unclosed_title_is_not_indexed_whole_with_every_chunk(db):
    write("page.html", "<title>Guide\n" + "<p>Some words of the page.\n" * 5000 + "<p>Zebra")
    db.index("page.html")
    assert len(column(db, "SELECT title FROM documents")[0]) <= 1000
    (hit,) = db.search("zebra")
    assert hit.end_line == 5002


def test_every_link_of_a_long_line_is_an_edge():
    line = "Supersedes " + " ".join(f"[page]({n}.md)" for n in range(5000))
    _, edges = describe("a.md", f"{line}\nStatus{'_' * 100_000} [b](b.md)")
    assert [(edge.relation, edge.target) for edge in edges] == [
        *(("supersedes", f"{n}.md") for n in range(5000)),
        ("references", "b.md"),
    ]


@pytest.mark.parametrize("quotes", ["> # a\nb\n", "> > ```\n> b\n", "> " * 15 + "a\n"])
def test_quotes_are_not_read_again_and_again(monkeypatch, quotes):
    looked_at = 0

    def counting_quote(state, start, end, silent, stock=rules_block.blockquote):
        nonlocal looked_at
        looked_at += 1 if silent else end - start
        return stock(state, start, end, silent)

    monkeypatch.setattr(rules_block, "blockquote", counting_quote)
    work = []
    for count in (256, 1024):
        looked_at = 0
        _block_parser().parse(quotes * count)
        work.append(looked_at)
    assert 0 < work[1] < 6 * work[0]


_QUOTED_LINE = st.tuples(
    st.sampled_from(["> ", "> ", "> ", "> > ", "- > ", ""]),
    st.sampled_from(["a", "# a", "- a", "  a", "    a", "```", "===", "[a]: b", '"a', "<div>", ""]),
).map("".join)


@given(st.lists(_QUOTED_LINE, min_size=20, max_size=80).map("\n".join))
def test_quotes_give_the_blocks_of_the_stock_parser(text):
    stock = MarkdownIt("commonmark").disable(["inline", "text_join"])
    assert _block_parser().parse(text) == stock.parse(text)


def test_a_lone_carriage_return_is_no_line_of_markdown(db):
    db.add_documents([{"id": "a.md", "text": "One\r\r\r\rTwo\n\n# Three\n\nFour"}])
    assert column(db, "SELECT content FROM chunks") == ["One\r\r\r\rTwo", "# Three\n\nFour"]


def test_the_chunks_view_cuts_a_large_document_at_its_offsets(db):
    text = "".join(f'Line {n} has "quotes", a \\ and 日本語 😀.\n' for n in range(3000))
    db.add_documents([text], chunking={"size": 16, "overlap": 8})
    (body,) = column(db, "SELECT body FROM payloads JOIN documents ON seq = entry")
    expected = [text[start:end] for start, end, *_ in json.loads(body)["chunks"]]
    rows = db.sql("SELECT chunk_index, content FROM chunks")
    assert len(expected) > 2000
    assert [tuple(row.values()) for row in rows] == list(enumerate(expected))


def test_index_skips_a_file_that_is_not_json_lines(db, heard):
    write("log.jsonl", "not JSON\n" * 50_000)
    assert db.index("log.jsonl").skipped == 1
    assert "it is not JSON lines: 1,000 of its first 1,000 lines" in heard


def test_a_line_that_is_nested_too_deeply_is_called_so(db, heard):
    write("a.jsonl", '"One"\n' + "[" * 100_000 + "]" * 100_000)
    assert db.index("a.jsonl").documents == 1
    assert "line 2: it is nested too deeply" in heard


@pytest.mark.parametrize("key", ["", "team="])
@pytest.mark.parametrize("depth", [200, 15_000])
def test_a_deeply_nested_where_flag_is_refused(db, key, depth):
    configure()
    db.add_documents(["Hello"])
    done = cli("search", "hello", "--where", key + '{"a":' * depth + "1" + "}" * depth, code=2)
    assert "--where is nested deeper than 100 levels" in done.stderr


def test_a_deeply_nested_filter_is_refused(db):
    db.add_documents(["Hello"])
    where = {}
    for _ in range(100_000):
        where = {"a": where}
    with pytest.raises(UsageError, match="nested"):
        db.search("hello", where=where)


def test_a_filter_may_have_thousands_of_values(db):
    db.add_documents([{"id": str(n), "text": "Hello", "n": n} for n in (1999, 2000)])
    assert [hit.source for hit in db.search("hello", where={"n": list(range(2000))})] == ["1999"]
    with pytest.raises(UsageError, match="beyond 64 bits"):
        db.search("hello", where={"n": 2**63})


def test_a_history_with_an_endless_number_is_refused(db):
    with pytest.raises(UsageError, match="number that is too long"):
        db.import_messages(write("chat.json", "1" * 5000))


def test_a_repeated_key_is_found_among_thousands():
    write("a.yaml", "".join(f"key{n}: a\n" for n in (*range(3000), 1500)))
    with pytest.raises(ConfigError, match='"key1500" is set twice'):
        read_json_or_yaml(Path("a.yaml"))
