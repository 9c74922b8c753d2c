"""The part of each text that a reranker reads. Its time grows with every word."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from agentdb.base.words import content_words

EXCERPT_CHARS = 400
_STEM_CHARS = 5
# A sentence or a line, or else as many whole words as fit.
_SENTENCE = re.compile(r".{1,300}?(?:[.!?]\s+|\n+|\Z)|.{1,200}\s|.{1,200}", re.DOTALL)


def best_excerpts(query: str, texts: Sequence[str], chars: int = EXCERPT_CHARS) -> list[str]:
    """For each, the run of sentences that has most of the query's rarer words."""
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
