"""Findings of answers that are long, or cite much. `bench/linear.py` measures the time."""

from hypothesis import given
from hypothesis import strategies as st

from agentdb.base.passages import Span, parse
from agentdb.journal.kinds.steps import Reading
from agentdb.runs.findings import build_finding, sources_of

_LINES = st.tuples(st.integers(1, 12), st.integers(1, 12))


def test_an_answer_on_one_line_has_a_claim_for_each_sentence():
    sentences = [f"Claim {n} holds here." for n in range(20_000)]
    answer = '"It is so. It stays so." [a.md:1] ' + " ".join(sentences)
    finding = build_finding("Task", answer, [Reading(Span("a.md", 1, 1), 7)])
    assert [claim.text for claim in finding.claims] == ['"It is so. It stays so."', *sentences]
    assert [source.entry for source in finding.claims[0].sources] == [7]


def test_each_of_thousands_of_sources_is_found_however_it_is_cited():
    numbers = range(1, 3001)
    readings = [Reading(Span(f"docs/{n}.md", 1, 9), n) for n in numbers]
    forms = ("[docs/{}.md:2]", "docs/{}.md:2-3", "[{}.md:2]")
    answer = "\n".join(f"It is so {forms[n % 3].format(n)}." for n in numbers)
    finding = build_finding("Task", f"{answer} old/docs/1.md:2", readings)
    assert [source.entry for claim in finding.claims for source in claim.sources] == list(numbers)
    assert finding.confidence == 1


@given(st.lists(_LINES.map(sorted), max_size=6), _LINES)
def test_a_citation_is_verified_if_all_of_its_lines_were_read(read, cited):
    readings = [Reading(Span("a.md", start, end), 7) for start, end in read]
    lines = {line for start, end in read for line in range(start, end + 1)}
    first, last = cited
    (source,) = sources_of(f"[a.md:{first}-{last}]", readings)
    assert source.verified == (first <= last and lines.issuperset(range(first, last + 1)))


def test_an_endless_number_is_no_line_number():
    (passage,) = parse(f"[a.md:1-2]\n1| One\n{'9' * 5000}| Two")
    assert passage.text == "One"
