from hypothesis import given
from hypothesis import strategies as st

from agentdb.host.settings import Chunking
from agentdb.search.chunking import cut

LINES = ["# Top", "## Sub", "```", "- item", "", "word " * 30, "x" * 300, "漢字" * 40, "---", "> q"]
LINES += ["a | b", "--|--", "def f():", "    pass"]
texts = st.lists(st.sampled_from(LINES), max_size=40).map("\n".join)


def pieces(text, size=512, overlap=64):
    chunks = cut("a.md", text, Chunking("auto", size, overlap))
    return [(chunk.heading, text[chunk.start : chunk.end]) for chunk in chunks]


@given(
    texts,
    st.integers(16, 80),
    st.floats(0, 0.9),
    st.sampled_from(["a.md", "a.txt", "a.csv", "a.py"]),
)
def test_no_text_is_lost_and_each_child_lies_in_its_parent(text, size, share, name):
    chunks = cut(name, text, Chunking("auto", size, int(size * share)))
    covered = {offset for chunk in chunks for offset in range(chunk.start, chunk.end)}
    assert all(offset in covered for offset, c in enumerate(text) if not c.isspace())
    assert all(c.parent_start <= c.start < c.end <= c.parent_end for c in chunks)
    assert name in ("a.md", "a.csv") or all(chunk.end - chunk.start <= 4 * size for chunk in chunks)


def test_fixed_chunks_have_four_characters_a_token():
    chunks = cut("a.txt", "x" * 4000, Chunking())
    assert [(chunk.start, chunk.end) for chunk in chunks] == [(0, 2048), (1792, 3840), (3584, 4000)]


def test_text_before_the_first_heading_and_a_hash_in_a_fence():
    text = "Preface.\n\n# A\n\n```sh\n# no heading\nls\n```\n\n## B\n\nEnd."
    assert pieces(text) == [
        ("", "Preface."),
        ("A", "# A\n\n```sh\n# no heading\nls\n```"),
        ("A > B", "## B\n\nEnd."),
    ]
    assert pieces("No heading at all.") == [("", "No heading at all.")]


def test_small_children_match_and_their_section_comes_back_once(open_db):
    db = open_db()
    paragraphs = "\n\n".join(f"Walrus fact {n}. " + "Filler words here. " * 20 for n in range(4))
    assert (
        db.add_documents(
            [{"id": "a.md", "text": f"# Seals\n\nNo.\n\n# Big\n\n{paragraphs}"}]
        ).chunks
        == 5
    )
    (hit,) = db.search("walrus")
    assert hit.content.count("Walrus") == 4 and hit.match.text.count("Walrus") == 1
    assert (hit.start_line, hit.end_line, hit.heading) == (5, 13, "Big")
