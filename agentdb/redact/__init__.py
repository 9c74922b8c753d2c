"""Replace credentials, and personal data if so configured, with placeholders."""

from agentdb.redact.matching import Matcher
from agentdb.redact.placeholders import PLACEHOLDER
from agentdb.redact.redactor import Redactor
from agentdb.redact.stream import StreamRedactor

__all__ = ["PLACEHOLDER", "Matcher", "Redactor", "StreamRedactor"]
