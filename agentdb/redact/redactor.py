"""Placeholders are stable and distinct, and only this process can reverse the personal ones."""

import hmac
import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from typing import Any

from agentdb.errors import UsageError
from agentdb.redact.credentials import CREDENTIALS, Shape
from agentdb.redact.placeholders import PLACEHOLDER

MIN_SECRET_CHARS = 8  # a shorter value would match ordinary words

# Given a text, and a function from a label and a value to a placeholder, returns the text redacted.
Rule = Callable[[str, Callable[[str, str], str]], str]

_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HELD = re.compile(PLACEHOLDER.pattern + r"(\n*)")
# Fields of ours that a rule for long numbers would otherwise damage.
_DIGESTS = ("digest", "content_hash", "fingerprint", "run_id", "handler")
_HEX = re.compile(r"[0-9a-f]{16,64}")


class Redactor:
    """Redacting is idempotent and keeps the number of lines, so citations stay right."""

    def __init__(
        self, load_key: Callable[[], bytes], secrets: Iterable[str] = (), rules: Iterable[Rule] = ()
    ) -> None:
        self._load_key = load_key
        self._rules = tuple(rules)
        self._personal: dict[str, str] = {}
        self.secrets: tuple[str, ...] = ()
        self.learn(*secrets)

    @cached_property
    def _key(self) -> bytes:
        return self._load_key()

    def learn(self, *secrets: str) -> None:
        """Redact these exact values from now on, whatever their shape."""
        known = {*self.secrets, *(s for s in secrets if len(s) >= MIN_SECRET_CHARS)}
        self.secrets = tuple(sorted(known, key=lambda secret: (-len(secret), secret)))

    def fingerprint(self, secret: str) -> str:
        return hmac.digest(self._key, secret.encode(errors="replace"), "sha256")[:6].hex()

    def text(self, text: str) -> str:
        text = self.credentials(text)
        for rule in self._rules:
            text = rule(text, self._hold)
        return text

    def credentials(self, text: str) -> str:
        text = without_surrogates(text)
        if len(text) < MIN_SECRET_CHARS:
            return text
        for shape in CREDENTIALS:
            for trigger in shape.triggers:
                if trigger in text:
                    text = self._replace(shape, text)
                    break
        for secret in self.secrets:
            if secret in text:
                text = self._replace_exact(secret, text)
        return text

    def value(self, value: Any) -> Any:
        """Redact every string in JSON-like data, keys included."""
        return each_string(value, self.text)

    def restore(self, value: Any) -> Any:
        """Put back the personal values that this process has seen. Credentials stay hidden."""

        def swap(match: re.Match[str]) -> str:
            held = self._personal.get(match[0].rstrip("\n"))
            return match[0] if held is None else self.restore(held) + match[1][held.count("\n") :]

        return each_string(value, partial(_HELD.sub, swap)) if self._personal else value

    def _hold(self, label: str, value: str) -> str:
        placeholder = self._placeholder(label, value)
        self._personal[placeholder.rstrip("\n")] = value
        return placeholder

    def _placeholder(self, label: str, secret: str) -> str:
        return f"[REDACTED:{label}:{self.fingerprint(secret)}]" + "\n" * secret.count("\n")

    def _replace(self, shape: Shape, text: str) -> str:
        def swap(match: re.Match[str]) -> str:
            before, after = text[match.start() : match.start(1)], text[match.end(1) : match.end()]
            return before + self._placeholder(shape.label, match[1]) + after

        return _compiled(shape.pattern).sub(swap, text)

    def _replace_exact(self, secret: str, text: str) -> str:
        placeholder = self._placeholder("secret", secret)
        # Matching placeholders too keeps a secret that looks like part of one out of it.
        pattern = f"{PLACEHOLDER.pattern}|({re.escape(secret)})"
        return re.sub(pattern, lambda match: placeholder if match[1] else match[0], text)


def without_surrogates(text: str) -> str:
    """UTF-8 cannot hold them."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def each_string(value: Any, change: Callable[[str], str], depth: int = 200) -> Any:
    """A copy of JSON-like data with its strings changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth == 0:
        raise UsageError("The data is nested too deeply to store.")
    if isinstance(value, dict):
        return {
            change(str(k)): v if is_digest(k, v) else each_string(v, change, depth - 1)
            for k, v in value.items()
        }
    if isinstance(value, list | tuple):
        return [each_string(item, change, depth - 1) for item in value]
    return value


def is_digest(key: str, value: Any) -> bool:
    return key in _DIGESTS and isinstance(value, str) and bool(_HEX.fullmatch(value))
