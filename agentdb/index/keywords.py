"""BM25 over an FTS5 table that holds terms but no text."""

import re
from collections.abc import Iterable, Sequence

from agentdb.base.words import UNSPACED, content_words, spaced, words
from agentdb.index.items import ORDINAL_BITS, item_of
from agentdb.journal import json_list
from agentdb.store import Store

_MAX_TERMS = 64
# Such as TCK-204, max_retries or v1.2.
_COMPOUND = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]++(?:[-_./:][A-Za-z0-9]++)+")


class KeywordIndex:
    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table

    def add(self, entry: int, pieces: Iterable[str]) -> None:
        rows = ((item_of(entry, i), spaced(piece)) for i, piece in enumerate(pieces))
        self._store.write_many(f"INSERT INTO {self._table} (rowid, terms) VALUES (?, ?)", rows)

    def remove(self, entry: int, pieces: Iterable[str]) -> None:
        """A table without text must be told again what it indexed."""
        rows = ((item_of(entry, i), spaced(piece)) for i, piece in enumerate(pieces))
        self._store.write_many(
            f"INSERT INTO {self._table} ({self._table}, rowid, terms) VALUES ('delete', ?, ?)", rows
        )

    def compact(self) -> None:
        """Until then, a removed term stays in the index's pages, beside a mark that cancels it."""
        self._store.write(f"INSERT INTO {self._table} ({self._table}) VALUES ('optimize')")

    def clear(self) -> None:
        self._store.reset_keyword_index(self._table)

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

    def coverage(self, query: str, item: int) -> float:
        """The share of the query's terms that the item holds."""
        terms = query_terms(query)
        sql = f"SELECT count(*) FROM {self._table} WHERE {self._table} MATCH ? AND rowid = ?"
        return sum(int(self._store.value(sql, (term, item))) for term in terms) / len(terms)


def query_terms(query: str) -> list[str]:
    """Quoted words and phrases. Only letters and digits get in, so no text is read as syntax."""
    chosen = content_words(query) or words(query)
    chosen += [" ".join(words(compound)) for compound in _COMPOUND.findall(query[:10_000])]
    lone = [word for word in chosen if re.fullmatch(f"[{UNSPACED}]", word)]
    if any(re.fullmatch(f"[{UNSPACED}]{{2}}", word) for word in chosen):
        chosen = [word for word in chosen if word not in lone]  # the ends of longer runs
    unique = list(dict.fromkeys(chosen))[:_MAX_TERMS]
    return [f'"{word}"*' if word in lone else f'"{word}"' for word in unique]
