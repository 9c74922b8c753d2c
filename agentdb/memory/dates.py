"""Find the stretch of time that a question asks about."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta

_MONTHS = "January February March April May June July August September October November December"
_MONTH = re.compile(rf"\b({_MONTHS.replace(' ', '|')})\b", re.IGNORECASE)
_YEAR = re.compile(r"\b(?:19|20)\d\d\b")
_ISO_MONTH = re.compile(r"\b(?:19|20)\d\d-(0[1-9]|1[0-2])\b")
_AROUND_VERB = re.compile(r"(?:\b(?:in|of|on|during|since|early|late|mid|last)|\d)\W*$", re.I)
_RECENT_DAYS = {"today": 1, "yesterday": 2, "this week": 7, "last week": 14, "last month": 62}
_TOLD_LATER = timedelta(days=7)  # people speak of a thing in the days after it


@dataclass(frozen=True)
class Period:
    """`moment in period`. It is either some months, perhaps of some years, or the time since."""

    months: Collection[int] = ()
    years: Collection[int] = ()
    since: datetime | None = None

    def __contains__(self, moment: datetime) -> bool:
        if self.since:
            return moment >= self.since
        return any(
            day.month in self.months and (not self.years or day.year in self.years)
            for day in (moment, moment - _TOLD_LATER)
        )


def period_of(question: str, now: datetime) -> Period | None:
    """None if the question names none."""
    years = {int(year) for year in _YEAR.findall(question)}
    months = {int(month) for month in _ISO_MONTH.findall(question)}
    for match in _MONTH.finditer(question):
        name = match[1].capitalize()
        dated = _AROUND_VERB.search(question[: match.start()]) or re.match(
            r"\W*\d", question[match.end() :]
        )
        if dated or name not in ("May", "March"):  # those are verbs as well
            months.add(_MONTHS.split().index(name) + 1)

    if months:
        return Period(months, years)
    for words, days in _RECENT_DAYS.items():
        if re.search(rf"\b{words}\b", question, re.IGNORECASE):
            return Period(since=now - timedelta(days))
    return None  # a year alone is too often that of the event, not of the telling
