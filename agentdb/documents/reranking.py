"""Have the cross-encoder read the hits, and those that could still take their places."""

from collections import Counter
from collections.abc import Callable
from pathlib import PurePosixPath

from agentdb.index.excerpts import EXCERPT_CHARS, best_excerpts
from agentdb.index.items import parts_of
from agentdb.index.ranking import Candidate, rerank
from agentdb.journal.kinds.knowledge import Version
from agentdb.models.scorer import Scorer

_IN_DOUBT = 0.6  # of evidence behind the last hit: about what a logit can make up
_CHARS_READ = 6000  # beyond this, only the hits themselves are read
_MOST_IN_DOUBT = 16
_PER_PARENT = 2

Versions = Callable[[int], Version]


def lead_and_text(version: Version, ordinal: int) -> tuple[str, str]:
    """A chunk, and before it the lines that tell a reader where it stands."""
    chunk = version.chunks[ordinal]
    stem = PurePosixPath(version.source).stem if version.source == version.origin else ""
    lead = "".join(f"{line}\n" for line in (stem, version.title, chunk.heading) if line)
    return lead, version.text[chunk.start : chunk.end]


def parent_of(candidate: Candidate, version: Versions) -> tuple[int, int]:
    entry, ordinal = parts_of(candidate.item)
    return entry, version(entry).chunks[ordinal].parent_start


def reranked(
    scorer: Scorer, query: str, candidates: list[Candidate], top_k: int, version: Versions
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
