"""Placeholders are stable and distinct, and only a process that made one can reverse it."""

import hmac
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import msgspec

from agentdb.base.lazy import lazy
from agentdb.base.records import each_description, each_string, plain
from agentdb.base.roles import Changes, Role, changed
from agentdb.redact.credentials import Found, find_credentials
from agentdb.redact.personal import Rule, personal_rules
from agentdb.redact.placeholders import PLACEHOLDER, is_personal
from agentdb.redact.sealing import decrypt, encrypt
from agentdb.redact.variables import find_in_field, spellings

MIN_SECRET_CHARS = 8  # a shorter value would match ordinary words
_SHORT_CHARS, _MOST_CLEAN = 48, 4096

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAY_BE_PERSONAL = re.compile(r"[@:]|\d\.\d")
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
        """Redact these exact values from now on, whatever their shape, escaped or not."""
        long_enough = (secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS)
        known = set(self.secrets).union(*map(spellings, long_enough))
        self.secrets = tuple(sorted(known, key=lambda secret: (-len(secret), secret)))
        self._clean: set[str] = set()  # short texts that need no change, such as keys of dicts

    def fingerprint(self, secret: str, size: int = 6) -> str:
        """`size` is in bytes."""
        return hmac.digest(self._key, secret.encode(errors="replace"), "sha256")[:size].hex()

    def text(self, text: str) -> str:
        if text in self._clean:
            return text
        clean, redacted = self._clean, self.credentials(text)
        for rule in self._rules:
            redacted = rule(redacted, self._placeholder)
        if len(text) <= _SHORT_CHARS and redacted == text:
            if len(clean) > _MOST_CLEAN:
                clean.clear()
            clean.add(text)
        return redacted

    def forms_of(self, name: str) -> set[str]:
        """As a file may hold it: personal data may have been redacted then and not now, or not."""
        forms = {without_surrogates(name), self.text(name)}
        if _MAY_BE_PERSONAL.search(name):
            forms.add(Redactor(lambda: self._key, (), personal_rules((), ())).text(name))
        return forms

    def credentials(self, text: str) -> str:
        text = without_surrogates(text)
        if len(text) < MIN_SECRET_CHARS:
            return text
        # A placeholder can lay bare a key that was glued to its value, so look again.
        while found := find_credentials(text, self.secrets):
            text = self._replace(found, text)
        return text

    def value(self, value: Any) -> Any:
        """Redact every string in users' data, keys included."""
        return each_string(msgspec.to_builtins(value, enc_hook=plain), self.text, self._named)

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
        def text(value: Any) -> str:
            return self.text(value if type(value) is str else plain(value))

        return {
            Role.NAME: self.credentials,
            **dict.fromkeys((Role.TEXT, Role.QUOTED), text),
            **dict.fromkeys((Role.DATA, Role.PROTOCOL, Role.FRAMEWORK), self.value),
            Role.SCHEMA: lambda schema: each_description(schema, self.text),
            # The vendor would refuse a block whose signature no longer fits.
            Role.SEALED: lambda sealed: sealed if self._is_clean(sealed.blocks) else None,
        }

    def _named(self, name: str, text: str) -> str:
        """A value of a dict, which its key may show to be a credential."""
        text = self.text(text)
        found = find_in_field(name, text)
        return self._replace(found, text) if found else text

    def _is_clean(self, data: Any) -> bool:
        return bool(self.value(data) == data)

    def _placeholder(self, label: str, secret: str) -> str:
        placeholder = f"[REDACTED:{label}:{self.fingerprint(secret)}]"
        self._seen[placeholder] = secret
        return placeholder + "\n" * secret.count("\n")

    def _replace(self, found: list[Found], text: str) -> str:
        parts, done = [], 0
        for label, start, end in found:
            parts += [text[done:start], self._placeholder(label, text[start:end])]
            done = end
        return "".join(parts) + text[done:]


def without_surrogates(text: str) -> str:
    """UTF-8 cannot hold them."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
