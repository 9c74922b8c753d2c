"""Text to erase, as it may stand in a payload: in any case, wrapped over lines, or escaped."""

import json
import unicodedata
from typing import Any

import regex

from agentdb.errors import UsageError
from agentdb.redact.redactor import is_digest

ERASED = "[erased]"
_FLAGS = regex.IGNORECASE | regex.FULLCASE
# Between two words: spaces or punctuation, written-out line breaks, a passage's line numbers.
_GAP = r"(?:\n\d+\||\\n\d+\||\\[nrt]|%20|[\W_]){1,64}?"
_OURS = ("role", "stop", "call_id")  # fields that hold no user's text
_THEIRS = ("metadata", "properties", "arguments", "value")  # fields whose keys are users' too


class Needle:
    def __init__(self, *texts: str) -> None:
        """Any of `texts` matches: the one that was given, and what redaction makes of it."""
        if len(texts[0].strip().encode(errors="replace")) < 3 or not regex.search(r"\w", texts[0]):
            raise UsageError("The text to erase needs a word, and at least three characters.")
        forms = {unicodedata.normalize(form, t.strip()) for t in texts for form in ("NFC", "NFD")}
        forms |= {json.dumps(form)[1:-1] for form in forms if not form.isascii()}
        words = [regex.split(r"(?<=[^\W_])[\W_]++(?=[^\W_])", form) for form in sorted(forms)]
        self._pattern = regex.compile(
            "|".join(_GAP.join(map(regex.escape, w)) for w in words), _FLAGS
        )
        longest = {max(regex.findall(r"[^\W_]+", form) or ["_"], key=len) for form in forms}
        self._hint = regex.compile("|".join(longest), _FLAGS)

    def may_be_in(self, json_text: str) -> bool:
        """A quick test of a payload that has not been parsed."""
        return bool(self._hint.search(json_text))

    def is_in(self, value: Any) -> bool:
        return bool(self.without(value) != value)

    def without(self, value: Any, their_keys: bool = False) -> Any:
        """JSON-like data that reads [erased] in its place, on as many lines as before."""
        if isinstance(value, str):
            parts = value.split(ERASED)
            return ERASED.join(
                self._pattern.sub(lambda m: ERASED + "\n" * m[0].count("\n"), p) for p in parts
            )
        if isinstance(value, list):
            return [self.without(item, their_keys) for item in value]
        if not isinstance(value, dict):
            # Users write numbers into metadata; ours are offsets and counts.
            return ERASED if their_keys and self._pattern.search(json.dumps(value)) else value
        if their_keys:
            return {self.without(key): self.without(item, True) for key, item in value.items()}
        return {
            key: item
            if key in _OURS or is_digest(key, item)
            else self.without(item, key in _THEIRS)
            for key, item in value.items()
        }
