"""What a placeholder looks like, and comparing text that holds some."""

import re
from typing import Any

PLACEHOLDER = re.compile(r"\[REDACTED:[a-z-]+:[0-9a-f]{12}\]")


def matches_redacted(recorded: Any, current: Any) -> bool:
    """Whether `recorded` is `current`, perhaps with parts of its strings redacted."""
    if recorded == current:
        return True
    if isinstance(recorded, dict) and isinstance(current, dict):
        return matches_redacted(list(recorded.items()), list(current.items()))
    if isinstance(recorded, list | tuple) and isinstance(current, list | tuple):
        return len(recorded) == len(current) and all(map(matches_redacted, recorded, current))
    if not (isinstance(recorded, str) and isinstance(current, str)):
        return False
    first, *others = re.split(PLACEHOLDER.pattern + r"\n*", recorded)
    if not others or not current.startswith(first):
        return False
    position = len(first)
    for part in others[:-1]:
        found = current.find(part, position + 1)
        if found < 0:
            return False
        position = found + len(part)
    return current[position + 1 :].endswith(others[-1])
