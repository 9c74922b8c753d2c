"""What is typed into a search of the viewer: parts of words, in any case, or the start of an id."""

import json
import re
import unicodedata
from collections.abc import Iterable

from agentdb.base.records import Json
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.redact import Redactor

_SHORTEST_ID = 4
_MOST_CHARS, _MOST_WORDS = 2000, 100
_ESCAPED_IN_JSON = re.compile(r'["\\\x00-\x20]')


class Words:
    """A text matches if it holds all of them, in one of the ways that a file may spell them."""

    def __init__(self, typed: str, redactor: Redactor) -> None:
        if len(typed) > _MOST_CHARS or len(typed.split()) > _MOST_WORDS:
            raise UsageError(
                f"A search can have {_MOST_WORDS} words and {_MOST_CHARS:,} characters at most."
            )
        forms = {s for form in redactor.forms_of(typed) for s in _spellings(form)}
        self.spellings = sorted({tuple(form.casefold().split()) for form in forms})
        word, *others = typed.casefold().split()
        self.id_start = word if len(word) >= _SHORTEST_ID and not others else None

    def are_in(self, text: str) -> bool:
        folded = text.casefold()
        return any(all(word in folded for word in words) for words in self.spellings)

    def place_in(self, text: str) -> tuple[int, int] | None:
        """Where the longest word that it holds starts and ends."""
        folded = text.casefold()
        held = (word for words in self.spellings for word in words if word in folded)
        if not (word := max(held, key=len, default="")):
            return None
        start, end = (at := folded.find(word)), at + len(word)
        if len(folded) == len(text):
            return start, end
        origins = [n for n, letter in enumerate(text) for _ in letter.casefold()]
        return origins[start], origins[end - 1] + 1

    def in_sql(self, text: str) -> tuple[str, Json]:
        """`are_in` as a condition on that expression, with its parameters."""
        named = [
            {f"word{n}_{m}": word for m, word in enumerate(words)}
            for n, words in enumerate(self.spellings)
        ]
        tests = (" AND ".join(f"instr(casefold({text}), :{w})" for w in each) for each in named)
        return f"({' OR '.join(tests)})", {k: v for each in named for k, v in each.items()}

    def may_be_in_payload(self) -> tuple[str, Json]:
        """A quick condition on the unparsed `body`, which holds wherever the words may be."""
        clues = {max(_ESCAPED_IN_JSON.split(" ".join(words)), key=len) for words in self.spellings}
        tests: list[str] = []
        values: Json = {}
        for n, clue in enumerate(clues):
            # LIKE is several times as quick as a call of `casefold`, but knows only ASCII's cases.
            test = f"length(body) != octet_length(body) AND instr(casefold(body), :clue{n})"
            if clue.isascii():
                test = f"body LIKE :loose{n} AND (body LIKE :plain{n} OR {test})"
            tests.append(test)
            values |= {f"clue{n}": clue, f"plain{n}": f"%{clue}%", f"loose{n}": _loosely(clue)}
        return f"({' OR '.join(tests)})", values

    def entries_by_id(self, journal: Journal) -> list[int]:
        sql = "SELECT seq FROM entries WHERE id >= ?1 AND id < ?1 || 'g'"
        return journal.store.column(sql, (self.id_start,))


def _loosely(clue: str) -> str:
    """A LIKE pattern without the letters that a sharp s, a ligature or the like may fold to."""
    return "%" + re.sub("[sk]", "_", re.sub("s[st]+|f[fil]+|^.|.$", "%", clue)) + "%"


def _spellings(text: str) -> Iterable[str]:
    """With accents as letters or as marks, and as a program's own JSON escapes them."""
    if text.isascii():
        return [text]
    forms = [text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))]
    return [*forms, re.sub(r"[^\x00-\x7f]", lambda letter: json.dumps(letter[0])[1:-1], text)]
