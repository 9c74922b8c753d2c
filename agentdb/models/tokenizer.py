"""Token ids for a model, with the same behaviour on tokenizers 0.x and 1.x."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import tokenizers

_SAMPLE_CHARS = 1000
_NOT_LATIN = r"[\u0370-\u1dff\u1f00-\u1fff\u3040-\ud7af]+"
_DENSE = r"[\u3040-\ud7af]"


class Tokenizer:
    """Never pads or cuts by itself, and reads a `[SEP]` in users' text as plain text."""

    def __init__(self, path: Path) -> None:
        loaded = tokenizers.Tokenizer.from_file(str(path))
        self._compiled = hasattr(loaded, "compile")
        if self._compiled:
            loaded.padding = loaded.truncation = None
            self._tokenizer = loaded.compile()
        else:
            loaded.no_padding()
            loaded.no_truncation()
            loaded.encode_special_tokens = True
            self._tokenizer = loaded
        # Learn which special tokens the model wants around one text and around two.
        a, b = self.ids("a"), self.ids("b")
        single = self._tokenizer.encode("a").ids
        pair = self._tokenizer.encode(*([("a", "b")] if self._compiled else ["a", "b"]))
        start = _find(single, a)
        self._before, self._after = single[:start], single[start + len(a) :]
        second = _find(pair.ids, b, start + len(a))
        self._between, self._after_pair = (
            pair.ids[start + len(a) : second],
            pair.ids[second + len(b) :],
        )
        self._second_type = pair.type_ids[second]
        rare = self.ids("\U00013000")  # a vocabulary of bytes makes four tokens of a hieroglyph
        self._unknown = rare[-1] if len(rare) in (1, 2) else None

    @property
    def single_overhead(self) -> int:
        return len(self._before) + len(self._after)

    def ids(self, text: str) -> list[int]:
        options = {"encode_special_tokens": True} if self._compiled else {}
        return list(self._tokenizer.encode(text, add_special_tokens=False, **options).ids)

    def can_read(self, text: str) -> bool:
        """False if it is mostly in a script that the vocabulary lacks, or can only spell out."""
        if text.isascii() or self._unknown is None:
            return True
        sample = text[:_SAMPLE_CHARS]
        foreign = " ".join(re.findall(_NOT_LATIN, sample))
        letters = sum(map(str.isalpha, foreign))
        if 2 * letters <= sum(map(str.isalpha, sample)):
            return True
        ids = self.ids(foreign)
        # In Chinese, Japanese and Korean, one sign is rightly one token.
        most = 1.5 * letters + 1 if re.search(_DENSE, foreign) else max(0.85 * letters, 3)
        return ids.count(self._unknown) <= len(ids) / 10 and len(ids) <= most

    def template_ids(self, text: str) -> list[int]:
        """For our own prompt text, in which a special token is meant as one."""
        if not self._compiled:
            self._tokenizer.encode_special_tokens = False
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        finally:
            if not self._compiled:
                self._tokenizer.encode_special_tokens = True

    def single(self, ids: Sequence[int]) -> list[int]:
        return [*self._before, *ids, *self._after]

    def pair(self, first: list[int], second: list[int], window: int) -> tuple[list[int], list[int]]:
        """Ids and type ids. Too long a pair loses the end of its longer text."""
        room = window - len(self._before) - len(self._between) - len(self._after_pair)
        first = first[: max(room // 2, room - len(second))]
        head = [*self._before, *first, *self._between]
        tail = [*second[: room - len(first)], *self._after_pair]
        return head + tail, [0] * len(head) + [self._second_type] * len(tail)


@lru_cache(maxsize=4)
def shared_tokenizer(path: Path) -> Tokenizer:
    """Not for callers of `template_ids`, which changes a setting while it runs."""
    return Tokenizer(path)


def _find(ids: list[int], part: list[int], start: int = 0) -> int:
    return next(i for i in range(start, len(ids)) if ids[i : i + len(part)] == part)
