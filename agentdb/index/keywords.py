"""BM25 over an FTS5 table that holds terms but no text.

Each term of a user's starts with a mark of that user, so a search reads no other user's postings.
"""

import math
import re
from collections.abc import Iterable, Sequence

from agentdb.base.words import UNSPACED, content_words, spaced, words
from agentdb.index.items import ORDINAL_BITS, Reader, item_of, parts_of
from agentdb.journal import json_list
from agentdb.journal.users import NOBODY, SHARED, owner_of
from agentdb.store import Store

# A term is removed by giving its text again. So raise this whenever the same entry would give other
# terms: when `spaced`, `chunking.split` or an entry's pieces change. Indexes are then rebuilt.
TERMS_VERSION = 1

_MAX_TERMS = 64
_NO_VOWELS = str.maketrans("ae", "gh")
# Such as TCK-204, max_retries or v1.2.
_COMPOUND = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]++(?:[-_./:][A-Za-z0-9]++)+")


class KeywordIndex:
    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table
        self.version_key = f"version of {table}"

    def add(self, entry: int, pieces: Iterable[str]) -> None:
        rows = self._rows(entry, pieces)
        self._store.write_many(f"INSERT INTO {self._table} (rowid, terms) VALUES (?, ?)", rows)

    def remove(self, entry: int, pieces: Iterable[str]) -> None:
        """A table without text must be told again what it indexed."""
        rows = self._rows(entry, pieces)
        self._store.write_many(
            f"INSERT INTO {self._table} ({self._table}, rowid, terms) VALUES ('delete', ?, ?)", rows
        )

    def compact(self) -> None:
        """Until then, a removed term stays in the index's pages, beside a mark that cancels it."""
        self._store.write(f"INSERT INTO {self._table} ({self._table}) VALUES ('optimize')")

    def clear(self) -> None:
        self._store.reset_keyword_index(self._table)
        self._store.cache(self.version_key, TERMS_VERSION)

    def is_of_this_version(self) -> bool:
        return (self._store.cached_as(self.version_key, int) or 1) == TERMS_VERSION

    def holds_removed(self, text: str) -> bool:
        """Whether a word of `text` still leads to an entry that has lost its payload."""
        sql = (
            f"SELECT 1 FROM {self._table} WHERE {self._table} MATCH ? AND NOT EXISTS "
            f"(SELECT 1 FROM payloads WHERE seq = {self._table}.rowid >> {ORDINAL_BITS}) LIMIT 1"
        )
        terms = query_terms(text)
        return bool(terms and self._store.value(sql, (" OR ".join(terms),)))

    def search(self, query: str, limit: int, entries: Sequence[int] | None) -> dict[int, float]:
        """The best items with their scores, best first."""
        if not (terms := query_terms(query)):
            return {}
        among = f"AND rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:entries))"
        rows = self._store.rows(
            f"SELECT rowid, -bm25({self._table}) AS score FROM {self._table} "
            f"WHERE {self._table} MATCH :terms {'' if entries is None else among} "
            "ORDER BY score DESC, rowid LIMIT :limit",
            {
                "terms": " OR ".join(terms),
                "entries": json_list(entries or ()),
                "limit": limit,
            },
        )
        return dict(rows)

    def search_as(
        self, reader: Reader, query: str, limit: int, entries: Sequence[int] | None
    ) -> dict[int, float]:
        """`search`, in a file with users. A term is as rare as it is in what the reader sees."""
        table, all_rows = self._table, self._row_count()
        count = f"SELECT count(*) FROM {table} WHERE {table} MATCH ?"
        weighted: list[tuple[str, float]] = []
        for forms in zip(*(query_terms(query, u) for u in {SHARED, reader.user}), strict=True):
            holding = {form: int(self._store.value(count, (form,))) for form in forms}
            rarity = _rarity(sum(holding.values()), max(reader.pieces, *holding.values()))
            # FTS5 has weighed it by its rarity among everybody's rows, which this undoes.
            weighted += [(f, rarity / _rarity(n, all_rows)) for f, n in holding.items() if n]
        among = f"AND {table}.rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:entries))"
        rows = self._store.rows(
            f"WITH scored AS MATERIALIZED (SELECT {table}.rowid AS item, "
            f"-bm25({table}) * (term.value ->> 1) AS score FROM json_each(:terms) AS term "
            f"CROSS JOIN {table} WHERE {table} MATCH term.value ->> 0 "
            f"{'' if entries is None else among}) "
            "SELECT item, sum(score) FROM scored GROUP BY item ORDER BY 2 DESC, item LIMIT :limit",
            {"terms": json_list(weighted), "entries": json_list(entries or ()), "limit": limit},
        )
        return dict(rows)

    def coverage(self, query: str, item: int) -> float:
        """The share of the query's terms that the item holds."""
        terms = query_terms(query, owner_of(self._store, parts_of(item)[0]))
        sql = f"SELECT count(*) FROM {self._table} WHERE {self._table} MATCH ? AND rowid = ?"
        return sum(int(self._store.value(sql, (term, item))) for term in terms) / len(terms)

    def _rows(self, entry: int, pieces: Iterable[str]) -> list[tuple[int, str]]:
        user = owner_of(self._store, entry)
        texts = (_marked(words(piece), user) if user else spaced(piece) for piece in pieces)
        return [(item_of(entry, ordinal), text) for ordinal, text in enumerate(texts)]

    def _row_count(self) -> int:
        """FTS5 keeps it as the first varint of its record 1. Counting would read every row."""
        count = 0
        for byte in self._store.value(f"SELECT block FROM {self._table}_data WHERE id = 1") or b"":
            count = count << 7 | byte & 0x7F
            if byte < 0x80:
                break
        return count


def _rarity(holding: int, rows: int) -> float:
    """As FTS5 works it out."""
    return max(math.log(max(rows - holding + 0.5, 0.5) / (holding + 0.5)), 1e-6)


def _marked(terms: Iterable[str], user: str) -> str:
    """The mark has no vowel, so that it does not change how a word is stemmed."""
    mark = user[:12].translate(_NO_VOWELS).replace(NOBODY, "x")
    return " ".join(mark + term for term in terms)


def query_terms(query: str, user: str = SHARED) -> list[str]:
    """Quoted words and phrases. Only letters and digits get in, so no text is read as syntax."""
    chosen = content_words(query) or words(query)
    chosen += [" ".join(words(compound)) for compound in _COMPOUND.findall(query[:10_000])]
    lone = [word for word in chosen if re.fullmatch(f"[{UNSPACED}]", word)]
    if any(re.fullmatch(f"[{UNSPACED}]{{2}}", word) for word in chosen):
        chosen = [word for word in chosen if word not in lone]  # the ends of longer runs
    unique = list(dict.fromkeys(chosen))[:_MAX_TERMS]
    return [f'"{_marked(word.split(), user)}"{"*" * (word in lone)}' for word in unique]
