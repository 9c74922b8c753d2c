"""Keyword search: the terms of a text, and BM25 over an FTS5 table that holds terms but no text.

Each term of a user's text starts with a mark of that user, so a search reads no other user's terms.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate

from agentdb.base.words import UNSPACED, content_words, spaced, words
from agentdb.journal import json_list
from agentdb.journal.users import NOBODY, SHARED, owner_of
from agentdb.search.items import ORDINAL_BITS, Searcher, item_of, parts_of
from agentdb.store import Store

# Scoring a match takes ten times as long as counting it. So in a large index, only the pieces that
# hold one of the query's rarer terms are scored, though by all of its terms.
EXACT_UP_TO = 20_000  # pieces
MOST_SCORED = 2000
# Scrubbing a text's terms from the index's pages takes about 6 ms for 1,000 characters.
MOST_CHARS_SCRUBBED = 80_000  # in one transaction
_CHARS_FOR_A_ROW = 2  # are scrubbed in the time that it takes to write one row anew

# A term is removed by giving its text again. So raise this whenever the same entry would give other
# terms: when `indexed_terms`, `spaced`, `chunking.split` or an entry's pieces change. Indexes are
# then rebuilt.
TERMS_VERSION = 2

_MAX_TERMS = 64
_MAX_QUERY_CHARS = 10_000
_NO_VOWELS = str.maketrans("ae", "gh")
# Such as TCK-204, max_retries or v1.2.
_COMPOUND = re.compile(r"(?<![A-Za-z0-9])[A-Za-z0-9]++(?:[-_./:][A-Za-z0-9]++)+")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]{3,}")
_HUMP = re.compile(
    r"(?<=[a-z0-9])(?=[A-Z][a-z])|(?<=[a-z]{3})(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
)
_BROKEN_WORD = re.compile(r"(?<!\w)(\w++)[-\u00ad\u2010] ?\n[ \t]*(?=(\w+))")
# Accents, the vowel points of Hebrew and Arabic, the tatweel, soft hyphens and unseen spaces.
_OPTIONAL = re.compile(
    r"[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7"
    r"\u0610-\u061a\u0640\u064b-\u065f\u0670\u00ad\u200b]"
)
_RAISED = re.compile(
    r"[\u00b2\u00b3\u00b9\u2070-\u2079\u2120\u2122]+"
)  # no part of the word before
_PLAIN_LETTERS = str.maketrans(
    {"\u00f8": "o", "\u0142": "l", "\u0111": "d", "\u0131": "i", "\u00e6": "ae", "\u0153": "oe"}
)


class KeywordIndex:
    def __init__(self, store: Store, table: str) -> None:
        self._store = store
        self._table = table
        self._is_bulk = False
        self.version_key = f"version of {table}"

    def add(self, entry: int, pieces: Iterable[str]) -> None:
        if self.is_empty() and not self.is_of_this_version():
            self._store.cache(self.version_key, TERMS_VERSION)
        rows = self._rows(entry, pieces)
        self._store.write_many(f"INSERT INTO {self._table} (rowid, terms) VALUES (?, ?)", rows)

    def remove(self, pieces: Mapping[int, Sequence[str]]) -> None:
        """Remove entries. FTS5 keeps no text here, so it needs each entry's pieces again."""
        table, store = self._table, self._store
        rows = [row for entry in sorted(pieces) for row in self._rows(entry, pieces[entry])]
        size = sum(len(piece) for some in pieces.values() for piece in some)
        is_bulk = bool(rows) and (self._is_bulk or size > MOST_CHARS_SCRUBBED)
        with store.leaving_terms_behind(table) if is_bulk else nullcontext():
            sql = f"INSERT INTO {table} ({table}, rowid, terms) VALUES ('delete', ?, ?)"
            store.write_many(sql, rows)

    @contextmanager
    def in_bulk(self, is_bulk: bool = True) -> Iterator[None]:
        """Inside a transaction, for removals that are together too large to scrub one by one."""
        self._is_bulk = is_bulk
        try:
            yield
        finally:
            self._is_bulk = False

    def is_large_share(self, chars: int) -> bool:
        """Whether it is quicker to write the index anew than to scrub that much text from it."""
        return chars > max(4 * MOST_CHARS_SCRUBBED, _CHARS_FOR_A_ROW * self._row_count())

    def tidy(self, added: int) -> None:
        """Merge the index's segments if many pieces were added, since a search opens each."""
        if added >= max(MOST_SCORED, self._row_count() / 4):
            self._store.write(f"INSERT INTO {self._table} ({self._table}) VALUES ('optimize')")

    def clear(self) -> None:
        self._store.reset_keyword_index(self._table)
        self._store.cache(self.version_key, TERMS_VERSION)

    def is_of_this_version(self) -> bool:
        return (self._store.cached_as(self.version_key, int) or 1) == TERMS_VERSION

    def is_empty(self) -> bool:
        return not self._row_count()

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
        if not self._is_large(self._row_count(), entries):
            return self._scored(_any(terms), limit, entries)
        counts = self._counts(terms, MOST_SCORED + 1)
        terms = sorted(filter(counts.__getitem__, terms), key=counts.__getitem__)
        rare = sum(total <= MOST_SCORED for total in accumulate(map(counts.__getitem__, terms)))
        scores = self._holding(_any(terms[:rare]), terms[rare:], limit, entries) if rare else {}
        if len(scores) < limit and terms[rare:]:
            scores = self._of_common_terms(terms[rare:], limit, entries) | scores
        return dict(sorted(scores.items(), key=lambda pair: (-pair[1], pair[0]))[:limit])

    def search_as(
        self, reader: Searcher, query: str, limit: int, entries: Sequence[int] | None
    ) -> dict[int, float]:
        """`search`, in a file with users. A term is as rare as it is in what the reader sees."""
        table, all_rows = self._table, self._row_count()
        weighted: list[tuple[str, float]] = []
        by_user = [query_terms(query, user) for user in {SHARED, reader.user}]
        counts = self._counts([form for forms in by_user for form in forms])
        for forms in zip(*by_user, strict=True):
            holding = {form: counts[form] for form in forms}
            rarity = _rarity(sum(holding.values()), max(reader.pieces, *holding.values()))
            # FTS5 has weighed it by its rarity among everybody's rows, which this undoes.
            weighted += [(f, rarity / _rarity(n, all_rows)) for f, n in holding.items() if n]
        among = f"AND {table}.rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:entries))"
        conditions, best_shared = "" if entries is None else among, {}
        if self._is_large(reader.pieces, entries):
            best_shared = self.search(query, 2 * limit, entries)
            conditions += (
                f" AND (+{table}.rowid IN (SELECT value FROM json_each(:shared)) OR "
                f"{table}.rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:own)))"
            )
        rows = self._store.rows(
            f"WITH scored AS MATERIALIZED (SELECT {table}.rowid AS item, "
            f"-bm25({table}) * (term.value ->> 1) AS score FROM json_each(:terms) AS term "
            f"CROSS JOIN {table} WHERE {table} MATCH term.value ->> 0 "
            f"{conditions}) "
            "SELECT item, sum(score) FROM scored GROUP BY item ORDER BY 2 DESC, item LIMIT :limit",
            {"terms": json_list(weighted), "entries": json_list(entries or ()), "limit": limit}
            | {"shared": json_list(best_shared), "own": json_list(reader.own)},
        )
        return dict(rows)

    def holding_all(self, query: str, entries: Sequence[int] | None, user: str) -> list[int]:
        """The items with every term of several, unless so many have them that it tells nothing."""
        if len(query_terms(query)) < 2:
            return []
        match = _any([f"({' AND '.join(query_terms(query, owner))})" for owner in {SHARED, user}])
        among = f"WHERE rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:entries))"
        items = self._store.column(
            f"SELECT rowid FROM {self._table}(:match) {'' if entries is None else among} "
            f"LIMIT {MOST_SCORED + 1}",
            {"match": match, "entries": json_list(entries or ())},
        )
        return items if len(items) <= MOST_SCORED else []

    def coverage(self, query: str, item: int) -> float:
        """The share of the query's terms that the item holds."""
        terms = query_terms(query, owner_of(self._store, parts_of(item)[0]))
        sql = f"SELECT count(*) FROM {self._table} WHERE {self._table} MATCH ? AND rowid = ?"
        return sum(int(self._store.value(sql, (term, item))) for term in terms) / len(terms)

    def _is_large(self, rows: int, entries: Sequence[int] | None) -> bool:
        return rows > EXACT_UP_TO and (entries is None or len(entries) > MOST_SCORED)

    def _of_common_terms(
        self, terms: list[str], limit: int, entries: Sequence[int] | None
    ) -> dict[int, float]:
        """Score by common terms alone, requiring as many as still leave `limit` matches."""
        required, *others = sorted(terms, key=self._start_of_latest)
        while others and self._count(both := f"{required} AND {others[0]}", limit) == limit:
            required, others = both, others[1:]
        return self._holding(required, others, limit, entries)

    def _start_of_latest(self, term: str) -> int:
        """The rarer the term, the earlier its latest matches start. A count would read all."""
        sql = f"SELECT rowid FROM {self._table}(?) ORDER BY rowid DESC LIMIT 1 OFFSET ?"
        return int(self._store.value(sql, (term, MOST_SCORED)) or 0)

    def _holding(
        self, required: str, others: list[str], limit: int, entries: Sequence[int] | None
    ) -> dict[int, float]:
        """Score the matches of `required` by `others` too. FTS5 needs two queries for that."""
        is_many = self._count(required, MOST_SCORED + 1) > MOST_SCORED
        both = f"{required} AND {_any(others)}" if others else None
        return self._scored(required, limit, entries, MOST_SCORED if is_many else None, both)

    def _scored(
        self,
        match: str,
        limit: int,
        entries: Sequence[int] | None,
        latest: int | None = None,
        narrower: str | None = None,
    ) -> dict[int, float]:
        """With `latest`, no more than that many of each query's matches are scored.

        What matches `narrower` too is scored by that instead.
        """

        def scoring(parameter: str, where: str = "1") -> str:
            table = self._table
            sql = f"SELECT rowid AS item, -bm25({table}) AS score FROM {table}({parameter}) "
            sql += f"WHERE {where}"
            if entries is not None:
                sql += f" AND rowid >> {ORDINAL_BITS} IN (SELECT value FROM json_each(:entries))"
            return f"SELECT * FROM ({sql} ORDER BY rowid DESC LIMIT {latest})" if latest else sql

        sql = scoring(":match")
        if narrower:
            sql = (
                f"WITH narrower AS MATERIALIZED ({scoring(':narrower')}) SELECT * FROM narrower "
                f"UNION ALL {scoring(':match', '+rowid NOT IN (SELECT item FROM narrower)')}"
            )
        values = {"match": match, "entries": json_list(entries or ()), "limit": limit}
        sql += " ORDER BY score DESC, item LIMIT :limit"
        return dict(self._store.rows(sql, values | {"narrower": narrower}))

    def _count(self, match: str, most: int = -1) -> int:
        return self._counts([match], most)[match]

    def _counts(self, matches: Sequence[str], most: int = -1) -> dict[str, int]:
        sql = (
            f"SELECT value, (SELECT count(*) FROM (SELECT 1 FROM {self._table}(value) LIMIT ?)) "
            "FROM json_each(?)"
        )
        return dict(self._store.rows(sql, (most, json_list(matches))))

    def _rows(self, entry: int, pieces: Iterable[str]) -> list[tuple[int, str]]:
        user = owner_of(self._store, entry)
        return [(item_of(entry, n), indexed_terms(piece, user)) for n, piece in enumerate(pieces)]

    def _row_count(self) -> int:
        """Read the count from the first varint of FTS5's record 1. Counting reads every row."""
        count = 0
        for byte in self._store.value(f"SELECT block FROM {self._table}_data WHERE id = 1") or b"":
            count = count << 7 | byte & 0x7F
            if byte < 0x80:
                break
        return count


def _any(terms: Sequence[str]) -> str:
    return f"({' OR '.join(terms)})"


def _rarity(holding: int, rows: int) -> float:
    """A term's inverse document frequency, by the formula of FTS5."""
    return max(math.log(max(rows - holding + 0.5, 0.5) / (holding + 0.5)), 1e-6)


def indexed_terms(text: str, user: str) -> str:
    """What FTS5 indexes: the text, the parts of camelCase names, and hyphenated words joined."""
    broken = _BROKEN_WORD.findall(text) if "\n" in text else ()
    text = _folded(" ".join([text, *_names_apart(text), *map("".join, broken)]))
    return _marked(words(text), user) if user else spaced(text)


def query_terms(query: str, user: str = SHARED) -> list[str]:
    """Quoted words and phrases. Only letters and digits get in, so no text is read as syntax."""
    folded, start = _folded(query), query[:_MAX_QUERY_CHARS]
    chosen = content_words(folded) or words(folded)
    chosen += [" ".join(words(name)) for name in (*_COMPOUND.findall(start), *_names_apart(start))]
    lone = [word for word in chosen if len(word) == 1 and _is_unspaced(word)]
    if any(len(word) == 2 and _is_unspaced(word) for word in chosen):
        chosen = [word for word in chosen if word not in lone]  # the ends of longer runs
    unique = list(dict.fromkeys(chosen))[:_MAX_TERMS]
    return [f'"{_marked(word.split(), user)}"{"*" if word in lone else ""}' for word in unique]


def _is_unspaced(word: str) -> bool:
    return not word.isascii() and bool(re.fullmatch(f"[{UNSPACED}]+", word))


def _names_apart(text: str) -> list[str]:
    mixed = (name for name in _NAME.findall(text) if not name[1:].islower())
    return [apart for name in mixed if (apart := _HUMP.sub(" ", name)) != name]


def _folded(text: str) -> str:
    """The text without accents and other marks that people leave out when they type."""
    if text.isascii():
        return text
    bare = _OPTIONAL.sub("", unicodedata.normalize("NFKD", _RAISED.sub(r" \g<0>", text)).casefold())
    return unicodedata.normalize("NFC", bare).translate(_PLAIN_LETTERS)


def _marked(terms: Iterable[str], user: str) -> str:
    """Prefix each term with the user's mark, which has no vowel and so does not affect stemming."""
    mark = user[:12].translate(_NO_VOWELS).replace(NOBODY, "x")
    return " ".join(mark + term for term in terms)
