"""Times as people give them, and as the file stores them."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

from agentdb.errors import UsageError

Moment = str | datetime
Duration = str | float | timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", re.IGNORECASE)
_LONGEST = timedelta(days=365_000)
_LONGEST_TIME = 100  # characters
# Not CST, IST or BST, each of which names several zones.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7} | {
    "WET": 0,
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
}
# dateutil reads GMT+1 as POSIX does, an hour behind. People and JavaScript mean an hour ahead.
_BESIDE_AN_OFFSET = re.compile(
    r"(?:UTC|GMT) ?(?=[+-]\d)|(?<=[+-]\d{4}) (?:\(.*\)|[A-Z]{3,4})$", re.IGNORECASE
)
_EAST_ASIAN_DATE = re.compile(r"(\d{4})[\u5e74\ub144] ?(\d+)[\u6708\uc6d4] ?(\d+)[\u65e5\uc77c]")
_DOTTED_CLOCK = re.compile(r"(?<=[\d,] )\d\d?\.\d\d(?:\.\d\d)?(?=$| ?[A-Za-z+])")
_PLACE = re.compile(r"[ \[]([A-Z][a-z]+(?:/[A-Z][A-Za-z_-]+)+)\]?$")  # such as Europe/Paris
_YEAR_FIRST = re.compile(r"^\D*\d{4}")


def format_time(moment: datetime) -> str:
    """UTC, in a form that sorts as text and that SQLite's date functions read."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(moment: Moment, now: datetime) -> str:
    """A time, taken as UTC unless it says otherwise, or a span back from `now` such as 24h."""
    try:
        if isinstance(moment, str):
            span = _SPAN.fullmatch(moment := moment.strip())
            moment = now - parse_duration(moment) if span else read_time(moment)
        return format_time(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError, AttributeError):
        raise UsageError(
            f'"{moment}" is not a time. Use ISO 8601, such as 2026-03-01T10:00:00Z, or a span such '
            "as 24h."
        ) from None


def read_time(text: str) -> datetime:
    """A whole date, perhaps with a time. Raises ValueError for none, and UsageError for several."""
    with suppress(ValueError):
        return datetime.fromisoformat(text.strip().upper())
    if len(text) > _LONGEST_TIME:
        raise ValueError("too long for a time")
    if place := _PLACE.search(text):
        return _in_place(read_time(text[: place.start()]), place[1])
    return _written(text)


def _in_place(moment: datetime, place: str) -> datetime:
    from zoneinfo import ZoneInfo

    try:
        return moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(place))
    except (KeyError, OSError) as error:
        raise ValueError("no such time zone") from error


def _written(text: str) -> datetime:
    from dateutil import parser

    def zone(name: str | None, offset: int | None) -> timezone | None:
        if offset is None and name and name not in _ZONE_HOURS:
            raise UsageError(
                f'"{text}" is ambiguous: {name} does not tell one time zone. Give an offset, such '
                "as +01:00."
            )
        if offset is None:
            return timezone(timedelta(hours=_ZONE_HOURS[name])) if name else None
        return timezone(timedelta(seconds=offset))

    plain = unicodedata.normalize("NFKC", text).strip()
    plain = _BESIDE_AN_OFFSET.sub("", _EAST_ASIAN_DATE.sub(r"\1-\2-\3 ", plain))
    read = partial(
        parser.parse, _DOTTED_CLOCK.sub(lambda m: m[0].replace(".", ":"), plain), tzinfos=zone
    )
    try:
        moment = read(default=datetime.fromisoformat("2000-01-01"))
        if moment != read(default=datetime.fromisoformat("2004-03-03")):
            raise ValueError("a part of the date is missing")
        orders = () if _YEAR_FIRST.search(plain) else ((True, False), (False, True))
        others = {read(dayfirst=day, yearfirst=year) for day, year in orders} - {moment}
    except ArithmeticError as error:
        raise ValueError("a number is too large") from error
    if others:
        raise UsageError(
            f'"{text}" is ambiguous: it may be {moment:%Y-%m-%d} or {min(others):%Y-%m-%d}. '
            "Write it in that form."
        )
    return moment


def parse_duration(duration: Duration) -> timedelta:
    """A span such as 30m, or a number of seconds."""
    try:
        if isinstance(duration, timedelta):
            length = duration
        elif span := _SPAN.fullmatch(str(duration).strip()):
            length = timedelta(seconds=float(span[1]) * _SECONDS[span[2].lower()])
        else:
            length = timedelta(seconds=float(duration))
    except (ValueError, OverflowError):
        length = timedelta(0)
    if not timedelta(0) < length < _LONGEST:
        raise UsageError(f'"{duration}" is not a length of time. Use one such as 90s, 30m or 7d.')
    return length
