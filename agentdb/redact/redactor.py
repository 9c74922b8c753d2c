"""Placeholders are stable and distinct, and only a process that made one can reverse it."""

import hmac
import re
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, TypeVar

import msgspec

from agentdb.base.lazy import lazy
from agentdb.base.records import each_description, each_string, plain
from agentdb.base.roles import Changes, Role, changed
from agentdb.redact.credentials import CREDENTIALS, Shape
from agentdb.redact.placeholders import PLACEHOLDER, is_personal
from agentdb.redact.sealing import decrypt, encrypt

MIN_SECRET_CHARS = 8  # a shorter value would match ordinary words

# Given a text, and a function from a label and a value to a placeholder, returns the text redacted.
Rule = Callable[[str, Callable[[str, str], str]], str]

_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)
_SURROGATE = re.compile("[\ud800-\udfff]")
_HELD = re.compile(PLACEHOLDER.pattern + r"(\n*)")
_OURS = re.compile(r"[0-9a-f]{24,64}(?:[:#]\d+)?|\d{4}-\d\d-\d\dT[\d:.]+Z")

T = TypeVar("T")


class Redactor:
    """Redacting is idempotent and keeps the number of lines, so citations stay right."""

    def __init__(
        self, load_key: Callable[[], bytes], secrets: Iterable[str] = (), rules: Iterable[Rule] = ()
    ) -> None:
        self._load_key = load_key
        self._rules = tuple(rules)
        self._seen: dict[str, str] = {}  # the value of each placeholder
        self.secrets: tuple[str, ...] = ()
        self.learn(*secrets)

    @lazy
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
            text = rule(text, self._placeholder)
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
        """Redact every string in users' data, keys included."""
        return each_string(msgspec.to_builtins(value, enc_hook=plain), self.text)

    def record(self, record: T) -> T:
        """Redact a struct by the roles of its fields. What is ours is left alone."""
        return changed(record, self._by_role)

    def export(self, value: Any) -> Any:
        """Redact data that was read from the file once more, since today's rules may be stricter.

        It has lost its roles by now, so this spares whatever has the form of our ids and times.
        """
        data = msgspec.to_builtins(value, enc_hook=plain)
        return each_string(
            data, lambda s: self.credentials(s) if _OURS.fullmatch(s) else self.text(s)
        )

    def restore(self, value: Any, also: Callable[[str, str], bool] = lambda *_: False) -> Any:
        """Put back the personal values that this process has seen.

        A credential stays hidden, unless `also` accepts its placeholder and its value.
        """

        def swap(match: re.Match[str]) -> str:
            placeholder = match[0].rstrip("\n")
            held = self._seen.get(placeholder)
            if held is None or not (is_personal(placeholder) or also(placeholder, held)):
                return match[0]
            return str(self.restore(held, also)) + match[1][held.count("\n") :]

        return each_string(value, partial(_HELD.sub, swap)) if self._seen else value

    def seal(self, placeholders: Iterable[str]) -> str | None:
        """The values of those that this process has seen, encrypted with the key."""
        values = {name: self._seen[name] for name in placeholders if name in self._seen}
        return encrypt(self._key, msgspec.json.encode(values)) if values else None

    def unseal(self, sealed: str) -> list[str]:
        """Learn what `seal` was given. Returns its placeholders: none, under another key."""
        values = msgspec.json.decode(decrypt(self._key, sealed) or b"{}", type=dict[str, str])
        self._seen |= values
        return list(values)

    @lazy
    def _by_role(self) -> Changes:
        return {
            Role.NAME: self.credentials,
            Role.TEXT: lambda text: self.text(text if type(text) is str else plain(text)),
            Role.DATA: self.value,
            Role.SCHEMA: lambda schema: each_description(schema, self.text),
            # The vendor would refuse a block whose signature no longer fits.
            Role.SEALED: lambda sealed: sealed if self._is_clean(sealed.blocks) else None,
        }

    def _is_clean(self, data: Any) -> bool:
        return bool(self.value(data) == data)

    def _placeholder(self, label: str, secret: str) -> str:
        placeholder = f"[REDACTED:{label}:{self.fingerprint(secret)}]"
        self._seen[placeholder] = secret
        return placeholder + "\n" * secret.count("\n")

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
