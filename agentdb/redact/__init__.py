"""Replace credentials, and personal data if so configured, with placeholders, and restore them."""

from agentdb.redact.matching import Matcher
from agentdb.redact.placeholders import PLACEHOLDER
from agentdb.redact.redactor import Redactor
from agentdb.redact.vault import Audience, LacksValueError, Seals, TextSource, Vault

__all__ = [
    "PLACEHOLDER",
    "Audience",
    "LacksValueError",
    "Matcher",
    "Redactor",
    "Seals",
    "TextSource",
    "Vault",
]
