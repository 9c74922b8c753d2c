"""Find a table's header. Titles may come before it, and it may have several rows."""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

_SEPARATORS = (r" \| ", r"\t", ";", ",(?! )", ",", r"\|")  # in a tie, the earlier one
_QUOTED = re.compile(r'(?<![^\n,;\t|])"(?>(?:[^"]++|"")*)"')
_NUMBER = re.compile(r"\W*\d[\d\W]*\w{0,3}\W*")
_MOST_ROWS = 3
# A page's rows keep the lines of its source, so rules say where a header and its table end.
TABLE_END = "|===|"
_RULE = re.compile(r"\|(?:(?>(?:---\|)+)|===\|)")


class _Row(NamedTuple):
    first_line: int
    last_line: int
    filled: set[int]  # its columns
    numbers: set[int]


def rule_under(columns: int) -> str:
    return "|" + "---|" * columns


def ruled_tables(text: str) -> Iterator[tuple[int, int, str]]:
    """Where each run of rows under a header starts and ends, and that header."""
    rows: list[str] = []
    done = 0
    for rule, following in pairwise([*_RULE.finditer(text), None]):
        assert rule is not None
        before, done = text[done : rule.start()], rule.end()
        if rule[0] == TABLE_END:
            rows = []
            continue
        above, *cells = before.rsplit("|", rule[0].count("|"))
        rows = [*([] if above.strip() else rows), "|".join(cells[:-1]).strip()][-_MOST_ROWS:]
        yield done, following.end() if following else len(text), " / ".join(rows)


def header_lines(lines: list[str]) -> tuple[int, int]:
    """The first and the last."""
    rows = _rows_in(lines)
    body = [row for row in rows if row.filled]
    body = body[len(body) // 2 :]
    usual = median_low([len(row.filled) for row in body] or [0])
    columns = {n for row in body for n in row.numbers}
    numeric = {n for n in columns if 2 * sum(n in row.numbers for row in body) > len(body)}
    wide = [n for n, row in enumerate(rows) if len(row.filled) >= min(usual // 2 + 1, usual)]
    last = wide[0] if wide else 0
    named = set(rows[last].filled)
    for number, row in enumerate(rows[last + 1 :], last + 1):
        has_words_for_numbers = row.filled & numeric and not row.numbers & numeric
        if has_words_for_numbers or (
            number == last + 1 and _fills_gaps(named, row, numeric, usual)
        ):
            last = number
        elif number in wide or row.numbers & numeric:
            break
        named |= row.filled
    first = last
    while first and last - first + 1 < _MOST_ROWS and len(rows[first - 1].filled) > 1:
        first -= 1
    return rows[first].first_line, rows[last].last_line


def _fills_gaps(named: set[int], below: _Row, numeric: set[int], usual: int) -> bool:
    """A header that spans columns leaves gaps, which the row below it fills."""
    fills_a_gap = bool(below.filled - named - {0})
    is_like_data = len(below.filled) >= usual and (not numeric or below.numbers >= numeric)
    return fills_a_gap and (not is_like_data or len(named) < usual - 1)


def _rows_in(lines: list[str]) -> list[_Row]:
    # Inside quotes, nothing separates. A line's end there is kept as a form feed, to be counted.
    signs = str.maketrans(dict.fromkeys(",;\t|", ".") | {"\n": "\f", '"': ""})
    texts = _QUOTED.sub(lambda quoted: quoted[0].translate(signs), "\n".join(lines)).split("\n")
    splits = ([re.split(each, text) for text in texts] for each in _SEPARATORS)
    rows, line = [], 0
    for cells in max(splits, key=lambda split: median_low(map(len, split))):
        filled = {place for place, cell in enumerate(cells) if cell.strip()}
        numbers = {place for place in filled if _NUMBER.fullmatch(cells[place].strip()[:40])}
        rows.append(_Row(line, last := line + "".join(cells).count("\f"), filled, numbers))
        line = last + 1
    return rows
