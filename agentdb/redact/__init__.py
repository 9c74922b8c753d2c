"""Replace credentials, and personal data if so configured, with placeholders."""

from agentdb.redact.placeholders import PLACEHOLDER, matches_redacted
from agentdb.redact.redactor import Redactor, each_string
from agentdb.redact.stream import StreamRedactor

__all__ = ["PLACEHOLDER", "Redactor", "StreamRedactor", "each_string", "matches_redacted"]
