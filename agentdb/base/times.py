"""Times as people give them, and as the file stores them."""

import re
from datetime import UTC, datetime, timedelta

from agentdb.errors import UsageError

Moment = str | datetime
Duration = str | float | timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", re.IGNORECASE)
_LONGEST = timedelta(days=365_000)


def format_time(moment: datetime) -> str:
    """UTC, in a form that sorts as text and that SQLite's date functions read."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(moment: Moment, now: datetime) -> str:
    """ISO 8601, taken as UTC unless it says otherwise, or a span back from `now` such as 24h."""
    try:
        if isinstance(moment, str):
            span = _SPAN.fullmatch(moment := moment.strip())
            moment = (
                now - parse_duration(moment) if span else datetime.fromisoformat(moment.upper())
            )
        return format_time(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    except (ValueError, OverflowError, AttributeError):
        raise UsageError(
            f'"{moment}" is not a time. Use ISO 8601, such as 2026-03-01T10:00:00Z, or a span such '
            "as 24h."
        ) from None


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
