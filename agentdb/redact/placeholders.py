"""What a placeholder looks like."""

import re
from typing import Any

import msgspec

from agentdb.base.text import REDACTED

PLACEHOLDER = re.compile(REDACTED)
PERSONAL_LABELS = ("email", "ip", "query", "path", "custom")


def is_personal(placeholder: str) -> bool:
    """Any other stands for a credential."""
    return label_in(placeholder) in PERSONAL_LABELS


def placeholders_in(value: Any) -> list[str]:
    """In text, in data or in a struct."""
    text = value if isinstance(value, str) else msgspec.json.encode(value, enc_hook=str).decode()
    return PLACEHOLDER.findall(text) if "[REDACTED:" in text else []


def label_in(placeholder: str) -> str:
    return placeholder.split(":")[1]


def fingerprint_in(placeholder: str) -> str:
    return placeholder.rpartition(":")[2].removesuffix("]")
