"""Shorten text. A cut falls between words, so that it leaves no half of a name behind."""

ELLIPSIS = "..."
REDACTED = r"\[REDACTED:[a-z-]+:[0-9a-f]{12}\]"  # the pattern of a placeholder
ERASED = "[erased]"
_LONGEST_WORD = 80  # a longer one is cut through, as is a script without spaces
_LONGEST_PLACEHOLDER = 40


def outside_placeholders(text: str, cut: int) -> int:
    """`cut`, or the start of the placeholder that it falls in. Half of one cannot be restored."""
    start = text.rfind("[", max(cut - _LONGEST_PLACEHOLDER, 0), cut)
    is_inside = text.startswith("[REDACTED:", max(start, 0)) and "]" not in text[start:cut]
    return start if start >= 0 and is_inside else cut


def start_of(text: str, limit: int) -> str:
    """At most `limit` characters."""
    if len(text) <= limit:
        return text
    limit = outside_placeholders(text, limit)
    for end in range(limit, max(limit - _LONGEST_WORD, 0), -1):
        if not (text[end - 1].isalnum() and text[end].isalnum()):
            return text[: outside_placeholders(text, end)]
    return text[:limit]


def shortened(text: str, limit: int) -> str:
    """At most `limit` characters, which end in an ellipsis if there were more."""
    if len(text) <= limit:
        return text
    return start_of(text, max(limit - len(ELLIPSIS), 0)).rstrip() + ELLIPSIS


def one_line(text: str) -> str:
    return " ".join(text.split())


def brief(text: str | None, limit: int = 100) -> str:
    """One line of at most `limit` characters."""
    return shortened(one_line(start_of(text or "", 4 * limit)), limit)


def counted(number: int, noun: str) -> str:
    """Such as "1 entry" or "1,200 entries"."""
    plural = f"{noun[:-1]}ies" if noun.endswith("ry") else f"{noun}s"
    return f"{number:,} {noun if number == 1 else plural}"


def formula_guard(cell: str) -> str:
    """What must come before a cell of CSV, so that no spreadsheet takes it for a formula."""
    return "'" if cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else ""
