"""The `local` provider: no language model. It searches, then quotes the best sentences."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from agentdb.base.passages import GRAPH_PATH, Passage, Span, at_place, parse, place_in
from agentdb.base.records import Completion, Message
from agentdb.base.text import start_of
from agentdb.base.words import content_words
from agentdb.providers.tool_fallbacks import search_first
from agentdb.wire.requests import Request

# The logits of texts as answers to a question, or None without a reranker.
Scorer = Callable[[str, Sequence[str]], list[float] | None]

FOOTER = "(Quoted by the local provider, which is not a language model.)"
NO_ANSWER = "The sources hold no answer to this. (The local provider is not a language model.)"
_QUOTES = 3
_SHORTLIST = 20  # sentences that the cross-encoder reads
_FLOOR = -4.0  # a logit below which a sentence is on another subject
_GAP = 3.5  # how far behind the best sentence another may be
_MAX_CODE_CHARS = 500
_STARTS_BLOCK = re.compile(r"\s*(?:[-*+] |\d+[.)] |#{1,6} |\||!!!)")
_SENTENCE = re.compile(
    r"\S.*?(?:(?<!\be\.g)(?<!\bi\.e)(?<!\beg)(?<![.!?]{2})[.!?]++[\"')*]*+(?=\s+[^a-z\s])"
    r"|[\u3002\uff01\uff1f]|\Z)",
    re.DOTALL,
)
_PROSE = (".md", ".markdown", ".mdx", ".txt", ".rst", ".html", ".htm", ".pdf", ".docx", ".pptx")


class _Sentence(NamedTuple):
    text: str
    span: Span
    heading: str


def reply(request: Request, score: Scorer) -> Completion:
    if request.purpose == "critique":
        return _say("PASS. Every sentence of the draft is a quote; that is all `local` can judge.")
    if request.purpose == "merge":
        quotes = re.findall(r'^- ".*\]$', request.messages[-1].text, re.MULTILINE)
        return _answer(list(dict.fromkeys(quotes)))
    if search := search_first(request):
        return search
    passages = [p for m in request.results for p in parse(m.text)]
    if request.purpose == "plan":
        return _say("\n".join(f"- {q}" for q in _sub_questions(request.subject, passages)))
    if path := next((p for p in passages if p.source == GRAPH_PATH), None):
        edges = enumerate(path.text.split("\n"), 1)  # a path is an answer only as a whole
        best = [_Sentence(text, Span(GRAPH_PATH, line, line), "") for line, text in edges]
    else:
        best = _best_sentences(request.subject, [*request.memories, *passages], score)
    return _answer([f'- "{s.text}" {at_place(s.span.citation, place_in(s.heading))}' for s in best])


def _say(text: str) -> Completion:
    return Completion(Message("assistant", text))


def _answer(quotes: list[str]) -> Completion:
    if not quotes:
        return Completion(Message("assistant", NO_ANSWER), "abstained")
    return _say("\n".join([*quotes, "", FOOTER]))


def _sub_questions(task: str, passages: list[Passage]) -> list[str]:
    """The task's own clauses or, for a single question, the sections that search found."""
    joint = r"(?<=[?;])\s+|\n+|,? and (?=(?:how|what|why|when|where|which|who|is|are|can|does)\b)"
    clauses = [clause.strip() for clause in re.split(joint, task) if content_words(clause)]
    if len(clauses) > 1:
        return clauses
    task = " ".join(task.split())
    headings = dict.fromkeys(p.heading.rpartition(" > ")[2] for p in passages if p.heading)
    return [task, *(f"{task} ({heading})" for heading in list(headings)[:2])]


def _best_sentences(question: str, passages: list[Passage], score: Scorer) -> list[_Sentence]:
    asked = {word[:5] for word in content_words(question)}

    def overlap(text: str) -> float:
        return len(asked & {word[:5] for word in content_words(text)}) / max(len(asked), 1)

    sentences = list({s.text: s for p in passages[::-1] for s in _sentences(p)[::-1]}.values())[
        ::-1
    ]
    sentences = sorted(sentences, key=lambda s: -overlap(s.text))[:_SHORTLIST]
    if not sentences:
        return []
    logits = score(question, [f"{s.heading}: {s.text}" if s.heading else s.text for s in sentences])
    if logits is None:
        return [s for s in sentences if overlap(s.text) >= 0.5][:_QUOTES]
    lowest = max(_FLOOR, max(logits) - _GAP)
    ranked = sorted(zip(logits, sentences, strict=True), key=lambda pair: -pair[0])
    return [sentence for logit, sentence in ranked[:_QUOTES] if logit >= lowest]


def _sentences(passage: Passage) -> list[_Sentence]:
    found: list[_Sentence] = []
    for first_line, block, is_prose in _blocks(passage):
        pieces = (
            [(m.start(), m[0]) for m in _SENTENCE.finditer(block)] if is_prose else [(0, block)]
        )
        for start, text in pieces:
            text = (text if is_prose else start_of(text, _MAX_CODE_CHARS)).rstrip()
            line = first_line + block.count("\n", 0, start)
            span = Span(passage.source, line, line + text.count("\n"))
            text = re.sub(r"^[-*+] ", "", " ".join(text.split()))
            lead = found[-1] if found and not is_prose else None
            if lead and lead.text.endswith((":", "...")) and line - lead.span.end_line <= 3:
                # "Install it with:" says nothing without the code that follows.
                span = Span(passage.source, lead.span.start_line, span.end_line)
                found[-1] = _Sentence(f"{lead.text} `{text}`", span, passage.heading)
            elif len(content_words(text)) >= 2:
                found.append(_Sentence(text, span, passage.heading))
    return found


def _blocks(passage: Passage) -> Iterator[tuple[int, str, bool]]:
    """Paragraphs and list items; in code, runs of a few lines. Headings answer nothing."""
    suffix = re.search(r"\.[A-Za-z]\w{0,8}$", passage.source)
    prose_file = suffix is None or suffix[0].lower() in _PROSE
    lines: list[str] = []
    fenced = False
    for number, line in enumerate([*passage.text.split("\n"), ""], passage.start_line):
        prose = prose_file and not fenced
        fence = prose_file and line.lstrip().startswith(("```", "~~~"))
        boundary = _STARTS_BLOCK.match(line) if prose else len(lines) >= 4
        if lines and (fence or boundary or not line.strip()):
            yield number - len(lines), "\n".join(lines), prose
            lines = []
        fenced ^= fence
        if line.strip() and not fence and not (prose and re.match(r"#{1,6} ", line)):
            lines.append(line)
