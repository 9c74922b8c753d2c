"""Replace secrets with placeholders, which are the same for the same value and key."""

import copy
import hmac
import re
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.base.compat import lazy
from agentdb.base.records import each_description, each_string, plain
from agentdb.base.roles import Changes, Role, changed
from agentdb.redact.credentials import Found, find_credentials
from agentdb.redact.fields import each_field, find_in_field
from agentdb.redact.known import Repeats, spellings
from agentdb.redact.personal import Rule, personal_rules

MIN_SECRET_CHARS = 8  # a shorter value would match ordinary words
_SHORT_CHARS, _MOST_CLEAN = 48, 4096

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAY_BE_PERSONAL = re.compile(r"[@:]|\d\.\d")
_OURS = re.compile(r"[0-9a-f]{24,64}(?:[:#]\d+)?|\d{4}-\d\d-\d\dT[\d:.]+Z")

T = TypeVar("T")


class Redactor:
    """Redacting is idempotent and keeps the number of lines, so citations stay right.

    It remembers no value. To get one back, redact through a `Vault`.
    """

    def __init__(
        self,
        key: Callable[[], bytes],
        secrets: Iterable[str] = (),
        rules: Iterable[Rule] = (),
        spare_key: Callable[[], bytes | None] = lambda: None,
    ) -> None:
        """`spare_key` is what the file was written with while its own key was missing."""
        self.spare_key = spare_key
        self.key = key
        self._rules = tuple(rules)
        self._on_replace: Callable[[str, str], None] | None = None
        self.secrets: tuple[str, ...] = ()
        self.add_secrets(*secrets)

    def add_secrets(self, *secrets: str) -> None:
        """The host's own. They are redacted whatever their shape, escaped or not."""
        long_enough = (secret for secret in secrets if len(secret) >= MIN_SECRET_CHARS)
        known = set(self.secrets).union(*map(spellings, long_enough))
        self.secrets = tuple(sorted(known, key=lambda secret: (-len(secret), secret)))
        self._clean: set[str] = set()  # short texts that need no change, such as keys of dicts

    def telling(self, on_replace: Callable[[str, str], None]) -> Self:
        """A copy that reports each placeholder that it makes, with its value."""
        twin = copy.copy(self)
        vars(twin).pop("_by_role", None)
        twin._on_replace = on_replace  # noqa: SLF001
        return twin

    def every_key(self) -> Iterable[bytes]:
        yield self.key()
        yield from filter(None, [self.spare_key()])

    def fingerprint(self, secret: str, size: int = 6) -> str:
        """`size` is in bytes."""
        return hmac.digest(self.key(), secret.encode(errors="replace"), "sha256")[:size].hex()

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
            forms.add(Redactor(self.key, (), personal_rules((), ())).text(name))
        return forms

    def credentials(self, text: str) -> str:
        text = without_surrogates(text)
        if len(text) < MIN_SECRET_CHARS:
            return text
        # A placeholder can lay bare a key that was glued to its value, so look again.
        while found := find_credentials(text, self.secrets):
            repeats = Repeats[None]()
            for label, start, end in found:
                repeats.add(text[start:end], label, None)
            text = self.replace(found, text)
            text = self.replace(repeats.find(text), text)
        return text

    def value(self, value: Any) -> Any:
        """Redact every string in users' data, keys included."""
        return each_field(msgspec.to_builtins(value, enc_hook=plain), self.text, self._named)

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

    def replace(self, found: Iterable[Found], text: str) -> str:
        parts, done = [], 0
        for label, start, end in found:
            parts += [text[done:start], self._placeholder(label, text[start:end])]
            done = end
        return "".join(parts) + text[done:]

    @lazy
    def _by_role(self) -> Changes:
        def text(value: Any) -> str:
            return self.text(value if type(value) is str else plain(value))

        return {
            Role.NAME: self.credentials,
            **dict.fromkeys((Role.TEXT, Role.KEY, Role.QUOTED), text),
            **dict.fromkeys((Role.DATA, Role.PROTOCOL, Role.FRAMEWORK), self.value),
            Role.SCHEMA: lambda schema: each_description(schema, self.text),
            Role.SIGNED: lambda signed: replace(signed, blocks=self.value(signed.blocks)),
        }

    def _named(self, name: str, text: str) -> str:
        """A text that the name beside it may show to be a credential."""
        text = self.text(text)
        found = find_in_field(name, text)
        return self.replace(found, text) if found else text

    def _placeholder(self, label: str, secret: str) -> str:
        placeholder = f"[REDACTED:{label}:{self.fingerprint(secret)}]"
        if self._on_replace:
            self._on_replace(placeholder, secret)
        return placeholder + "\n" * secret.count("\n")


def without_surrogates(text: str) -> str:
    """UTF-8 cannot hold them."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
