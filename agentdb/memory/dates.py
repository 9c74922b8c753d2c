"""Days as people count them, and the days that a question asks about."""

import calendar
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple

from agentdb.journal import Entry

_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "monday tuesday wednesday thursday friday saturday sunday"
_DAY = r"(\d{1,2})(?:st|nd|rd|th)?"
_YEAR = r"(?:19|20)\d\d"
_WRITTEN = re.compile(rf"\b(?:{_DAY}(?: of)? )?({_MONTHS.replace(' ', '|')})\b(?: {_DAY}\b)?")
_ISO = re.compile(rf"\b({_YEAR})-(\d\d)(?:-(\d\d))?\b")
_BEFORE_A_MONTH = re.compile(r"(?:\b(?:in|of|on|during|since|early|late|mid|last)|\d)\W*$")
_COUNTS = "one two three four five six seven eight nine ten"
_AGO = re.compile(rf"\b(\d{{1,3}}|a|{_COUNTS.replace(' ', '|')}) (day|week|month)s? ago\b")
_DAYS_BACK = {
    "day before yesterday": 2,
    "yesterday|last night": 1,
    "today|tonight|this (?:morning|afternoon|evening)": 0,
}
_YEARS_BACK = 30  # for a date that names no year
_ASKS_WHEN = re.compile(
    r"\W*(?:when|how long|(?:in |on )?(?:what|which) (?:year|month|day|date))\b", re.IGNORECASE
)
_TELLS_WHEN = re.compile(
    rf"\b(?:yesterday|today|tonight|tomorrow|ago|recently|(?:year|month|week)s?|{_YEAR}|"
    r"(?:last|next|this|past) (?:night|weekend|summer|winter|\w+day))\b",
    re.IGNORECASE,
)


class Period(NamedTuple):
    first: date
    last: date

    def days_until(self, day: date) -> int | None:
        """0 for a day within it, and None for one before it."""
        return None if day < self.first else max((day - self.last).days, 0)


def zone_of(entry: Entry) -> tzinfo | None:
    """That of a message which came with a time of its own. None stands for this machine's."""
    if (minutes := getattr(entry.facts, "utc_offset", None)) is not None:
        return timezone(timedelta(minutes=minutes))
    return UTC if getattr(entry.facts, "occurred_at", None) else None


def day_of(entry: Entry) -> date:
    return datetime.fromisoformat(entry.occurred_at).astimezone(zone_of(entry)).date()


def asks_when(question: str) -> bool:
    return bool(_ASKS_WHEN.match(question))


def tells_when(text: str) -> bool:
    return bool(_TELLS_WHEN.search(text))


def periods_of(question: str, today: date) -> list[Period]:
    """A year alone names none: it is too often that of the event, and not of the telling."""
    question = question.lower()
    return list(_dated(question, today)) or list(_counted_back(question, today))


def _dated(question: str, today: date) -> Iterator[Period]:
    years = [int(year) for year in re.findall(rf"\b{_YEAR}\b", question)]
    found = [([int(y)], int(month), int(day or 0)) for y, month, day in _ISO.findall(question)]
    for match in _WRITTEN.finditer(question):
        before, name, after = match.groups()
        is_dated = before or re.match(r"\W*\d", question[match.end(2) :])
        is_a_verb_too = name in ("may", "march")
        if is_dated or not is_a_verb_too or _BEFORE_A_MONTH.search(question[: match.start()]):
            any_year = [*range(today.year - _YEARS_BACK, today.year + 1)]
            found.append(
                (years or any_year, _MONTHS.split().index(name) + 1, int(before or after or 0))
            )
    for years, month, day in found:
        for year in years:
            with suppress(ValueError):  # there is no such day
                yield (
                    Period(*[date(year, month, day)] * 2)
                    if day
                    else _month_of(date(year, month, 1))
                )


def _counted_back(question: str, today: date) -> Iterator[Period]:
    def says(words: str) -> bool:
        return bool(re.search(rf"\b(?:{words})\b", question))

    def back(most: int, least: int | None = None) -> Period:
        return Period(today - timedelta(most), today - timedelta(most if least is None else least))

    for days in [days for words, days in _DAYS_BACK.items() if says(words)][:1]:
        yield back(days)
    for number, unit in _AGO.findall(question):
        count = int(number) if number.isdigit() else ["a", *_COUNTS.split()].index(number) or 1
        days, leeway = {"day": (1, 0), "week": (7, 3), "month": (30, 15)}[unit]
        yield back(count * days + leeway, count * days - leeway)
    for weekday, name in enumerate(_WEEKDAYS.split()):
        if says(f"last {name}") or (says(f"on {name}") and says("did|was|were")):
            yield back((today.weekday() - weekday) % 7 or 7)
    if says("this week"):
        yield back(today.weekday(), 0)
    if says("last week"):
        yield back(today.weekday() + 7, today.weekday() + 1)
    if says("last weekend"):
        yield back(today.weekday() + 2, today.weekday() + 1)
    if says("this month"):
        yield _month_of(today)
    if says("last month"):
        yield _month_of(today - timedelta(today.day))


def _month_of(day: date) -> Period:
    return Period(day.replace(day=1), day.replace(day=calendar.monthrange(day.year, day.month)[1]))
