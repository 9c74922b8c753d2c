"""Fuse keyword, vector and reranker evidence into one score from 0 to 1.

The weights were chosen on SciFact's training split. The sum is of absolute quantities, not of
ranks, so a poor best hit still scores low.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from agentdb.base.words import content_words
from agentdb.journal.kinds.knowledge import Version
from agentdb.search.items import parts_of
from agentdb.search.models import Scorer

_PER_CLOSENESS = 3.0
_PER_LOGIT = 0.1
_STEEPNESS = 2.0
_LEAD = 0.05  # of a text with all of a query's terms, over the best without
_MAX_DEPTH = 100  # how many candidates the reranker reads at most
LOWEST_LOGIT = -11.5  # of the default reranker

EXCERPT_CHARS = 400
_STEM_CHARS = 5
# A sentence or a line, or else as many whole words as fit.
_SENTENCE = re.compile(r".{1,300}?(?:[.!?]\s+|\n+|\Z)|.{1,200}\s|.{1,200}", re.DOTALL)

_IN_DOUBT = 0.6  # of evidence behind the last hit: about what a logit can make up
_CHARS_READ = 6000  # beyond this, only the hits themselves are read
_MOST_IN_DOUBT = 16
_PER_PARENT = 2

VersionOf = Callable[[int], Version]


@dataclass(slots=True)
class Candidate:
    item: int
    keyword: float  # BM25, as a share of the query's best
    closeness: float | None  # the cosine, from 0 for unrelated texts to 1
    logit: float | None = None
    evidence: float = 0.0

    def __post_init__(self) -> None:
        # Without a vector, matching words must stand in for closeness too.
        closeness = self.keyword / 2 if self.closeness is None else self.closeness
        self.evidence = self.keyword + _PER_CLOSENESS * closeness

    @property
    def score(self) -> float:
        return score_of(self.evidence)


def score_of(evidence: float) -> float:
    return 1 / (1 + math.exp(min(-_STEEPNESS * (evidence - 2), 50)))


def highest_logit(candidate: Candidate) -> float:
    """A logit that the default models hardly ever exceed, given the first stage's opinion.

    It was fitted to SciFact's training split and the first two LoCoMo conversations.
    """
    if candidate.closeness is None:
        return math.inf
    return -9 + 20 * candidate.closeness + 5 * candidate.keyword


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    return sorted(candidates, key=lambda candidate: (-candidate.evidence, candidate.item))


def complete_first(bm25: dict[int, float], complete: Sequence[int]) -> dict[int, float]:
    """Lift the items that hold all of a query's terms over the others, and sort the best first.

    BM25 alone prefers a short text with one term, and gives a common term no weight at all.
    """
    rival = max(map(bm25.__getitem__, bm25.keys() - complete), default=0.0)
    own = {item: bm25.get(item, 0.0) for item in complete}
    lifted = {item: max(score, rival + _LEAD * (rival + score)) for item, score in own.items()}
    return dict(sorted((bm25 | lifted).items(), key=lambda pair: (-pair[1], pair[0])))


def rerank(
    candidates: list[Candidate],
    depth: int,
    score: Callable[[list[Candidate]], list[float]],
    per_logit: float = _PER_LOGIT,
) -> list[Candidate]:
    """Add the reranker's logits to the evidence. Alone, it ranks worse than the first stage."""
    logits = score(candidates[: min(depth, _MAX_DEPTH)])
    for candidate, logit in zip(candidates, logits, strict=False):
        candidate.logit = logit
    lowest = min(logits, default=0.0)
    for candidate in candidates:
        candidate.evidence += per_logit * (lowest if candidate.logit is None else candidate.logit)
    return best_first(candidates)


def best_excerpts(query: str, texts: Sequence[str], chars: int = EXCERPT_CHARS) -> list[str]:
    """What the reranker reads of each text: the sentences with most of the query's rare words."""
    stems = {word[:_STEM_CHARS] for word in content_words(query[:1000])}
    split = [_SENTENCE.findall(text) for text in texts]
    held = [[{s for s in stems if s in low} for low in map(str.lower, parts)] for parts in split]
    counts = Counter(stem for text in held for stems_here in text for stem in stems_here)
    weights = {stem: math.log(1 + sum(map(len, split)) / count) for stem, count in counts.items()}
    return [_best(*pair, weights, chars) for pair in zip(split, held, strict=True)]


def _best(sentences: list[str], held: list[set[str]], weights: dict[str, float], chars: int) -> str:
    best, most, end, size = "", -1.0, 0, 0
    for start in range(len(sentences)):
        while end < len(sentences) and (end == start or size + len(sentences[end]) <= chars):
            size, end = size + len(sentences[end]), end + 1
        weight = math.fsum(weights[stem] for stem in set[str]().union(*held[start:end]))
        if weight > most:
            best, most = "".join(sentences[start:end]), weight
        size -= len(sentences[start])
    return best


def lead_and_text(version: Version, ordinal: int) -> tuple[str, str]:
    """A chunk, and before it the lines that tell a reader where it stands."""
    chunk = version.chunks[ordinal]
    stem = PurePosixPath(version.source).stem if version.source == version.origin else ""
    lead = "".join(f"{line}\n" for line in (stem, version.title, chunk.heading) if line)
    return lead, version.text[chunk.start : chunk.end]


def parent_of(candidate: Candidate, version: VersionOf) -> tuple[int, int]:
    entry, ordinal = parts_of(candidate.item)
    return entry, version(entry).chunks[ordinal].parent_start


def reranked(
    scorer: Scorer, query: str, candidates: list[Candidate], top_k: int, version: VersionOf
) -> list[Candidate]:
    def read(candidate: Candidate) -> tuple[str, str]:
        entry, ordinal = parts_of(candidate.item)
        return lead_and_text(version(entry), ordinal)

    def score(some: list[Candidate]) -> list[float]:
        leads, texts = zip(*map(read, some), strict=True)
        pairs = zip(leads, best_excerpts(query, texts), strict=True)
        return scorer.relevance(query, [lead + excerpt for lead, excerpt in pairs])

    chosen: list[Candidate] = []
    parents: Counter[tuple[int, int]] = Counter()
    chars, last_hit = 0, candidates[0]
    for candidate in candidates:
        parent, (lead, text) = parent_of(candidate, version), read(candidate)
        chars += (size := len(lead) + min(len(text), EXCERPT_CHARS))
        is_hit = parent not in parents and len(parents) < top_k
        is_in_doubt = candidate.evidence >= last_hit.evidence - _IN_DOUBT
        has_room = chars <= _CHARS_READ and len(chosen) < top_k + _MOST_IN_DOUBT
        if is_hit or (is_in_doubt and has_room and parents[parent] < _PER_PARENT):
            chosen.append(candidate)
            parents[parent] += 1
            last_hit = candidate if is_hit else last_hit
        elif len(parents) >= top_k and not (is_in_doubt and has_room):
            break
        else:
            chars -= size
    return rerank(chosen, len(chosen), score)
