"""Seal the values that redaction takes out, and give each back to those who may have it."""

import base64
import hmac
import os
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import Enum, StrEnum
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.base.records import each_string, with_strings
from agentdb.base.roles import Role, changed
from agentdb.errors import ConfigError, UsageError
from agentdb.redact.credentials import find_exact, without_overlap
from agentdb.redact.known import Repeats
from agentdb.redact.placeholders import (
    PLACEHOLDER,
    fingerprint_in,
    is_personal,
    label_in,
    placeholders_in,
)
from agentdb.redact.redactor import Redactor

T = TypeVar("T")

Seals = Mapping[
    str, str
]  # by placeholder: the letter of its audience, and then its value encrypted

_WITH_ITS_LINES = re.compile(f"({PLACEHOLDER.pattern})(\n*)")
_VENDORS_KEYS = ("api-key", "aws-key", "private-key")
HOW_TO_GET_THE_KEY = (
    "Put the key that it was written with beside the file, as NAME-redaction.key, or set "
    "AGENTDB_REDACTION_KEY to it."
)
_NONCE_BYTES = 12


class Audience(StrEnum):
    """Who gets a value. Each also gets the values of those above it."""

    MODEL = "m"
    CALLER = "c"  # and a tool, under a grant if a model calls it
    PROGRAM = "p"  # a secret of the host's, which is not sealed, but taken from the host again


class TextSource(Enum):
    """Where a text comes from. That decides who gets its values."""

    GIVEN = "a task, a memory, a tool's result and the like"
    MODEL = "a model's own words, which are no secret from it"
    DOCUMENT = "an indexed text"
    WORKSPACE = "what the file and shell tools come across"


class LacksValueError(UsageError):
    """A placeholder would be handed over in place of its value."""


class _Seal(NamedTuple):
    placeholder: str
    audience: Audience
    encrypted: str


class Vault:
    """The seals of some entries of one user, and of the text that is redacted through it.

    The first seal of a value holds, so a tool that repeats a value does not show it to the model.
    """

    def __init__(self, redactor: Callable[[], Redactor], *seals: Seals) -> None:
        self._redactor = redactor
        self._seals: dict[str, _Seal] = {}  # by fingerprint, since a value's label may vary
        self._values: dict[str, str | None] = {}  # likewise. None: this key does not open it
        self._repeats = Repeats[Audience | None]()
        self._not_yet_repeated: list[str] = []
        self._lock = threading.RLock()
        for some in seals:
            self.add(some)

    def __bool__(self) -> bool:
        """Whether it knows of any value."""
        return bool(self._seals or self._repeats)

    def copy(self) -> "Vault":
        """It gains seals without this one gaining them."""
        other = Vault(self._redactor)
        with self._lock:
            other._seals, other._values = dict(self._seals), dict(self._values)
            other._repeats = self._repeats.copy()
            other._not_yet_repeated = list(self._not_yet_repeated)
        return other

    def add(self, seals: Seals) -> None:
        for placeholder, seal in seals.items():
            if seal[:1] in tuple(Audience) and PLACEHOLDER.fullmatch(placeholder):
                with self._lock:
                    if (fingerprint := fingerprint_in(placeholder)) not in self._seals:
                        self._seals[fingerprint] = _Seal(placeholder, Audience(seal[0]), seal[1:])
                        self._not_yet_repeated.append(fingerprint)

    def add_value(
        self, placeholder: str, value: str, source: TextSource = TextSource.GIVEN
    ) -> None:
        """Seal it, unless it has a seal that opens."""
        redactor, fingerprint = self._redactor(), fingerprint_in(placeholder)
        audience = _audience_of(placeholder, source)
        if own := [f for s in redactor.secrets for f in find_exact(s, value)]:
            audience, value = Audience.PROGRAM, redactor.replace(without_overlap(value, own), value)
        with self._lock:
            if audience is None:
                self._repeats.add(value, label_in(placeholder), None)
            elif not self._value_for(fingerprint, Audience.PROGRAM):
                encrypted = encrypt(redactor.key(), value.encode(), audience + fingerprint)
                self._seals[fingerprint] = _Seal(placeholder, audience, encrypted)
                self._values[fingerprint] = value
                self._not_yet_repeated.append(fingerprint)

    def add_key(self, key: str) -> None:
        """A key that may have no telling shape."""
        self.add_value(f"[REDACTED:api-key:{self._redactor().fingerprint(key)}]", key)

    def add_guess(self, placeholder: str, value: str) -> None:
        """What a program has in its place today. It counts only if the real value is lacking."""
        with self._lock:
            if not self._value_for(fingerprint := fingerprint_in(placeholder), Audience.PROGRAM):
                self._seals[fingerprint] = _Seal(placeholder, Audience.CALLER, "")
                self._values[fingerprint] = value

    def add_from_a_pause(self, sealed: str) -> None:
        """Formats 1 and 2 sealed a run's personal values and a model's own, when it paused."""
        try:
            values = decrypt(self._redactor().key(), sealed) or b"{}"
        except ConfigError:
            return
        for placeholder, value in msgspec.json.decode(values, type=dict[str, str]).items():
            self.add_value(
                placeholder,
                value,
                TextSource.GIVEN if is_personal(placeholder) else TextSource.MODEL,
            )

    def seals_for(self, value: Any) -> Seals:
        """For an entry that holds this text, data or struct."""
        found = (
            (placeholder, self._seals.get(fingerprint_in(placeholder)))
            for placeholder in (placeholders_in(value) if self._seals else ())
        )
        return {placeholder: s.audience + s.encrypted for placeholder, s in found if s}

    def sealed_anew(self, seals: Seals, key: bytes) -> Seals:
        """Under another key. Those that do not open stay as they are."""
        self.add(seals)
        result = dict(seals)
        for placeholder, seal in seals.items():
            if (value := self._value(fingerprint := fingerprint_in(placeholder))) is not None:
                result[placeholder] = seal[0] + encrypt(key, value.encode(), seal[0] + fingerprint)
        return result

    # Redacting. Besides what the rules find, these replace each repeat of a value in the vault.

    def text(self, text: str, source: TextSource = TextSource.GIVEN) -> str:
        return self._without_repeats(self.sealing(source).text(text), source)

    def value(self, value: Any, source: TextSource = TextSource.GIVEN) -> Any:
        value = self.sealing(source).value(value)
        return each_string(value, partial(self._without_repeats, source=source)) if self else value

    def record(self, record: T, source: TextSource = TextSource.GIVEN) -> T:
        record = self.sealing(source).record(record)
        if not self:
            return record
        data = partial(each_string, change=partial(self._without_repeats, source=source))
        changes: dict[Role, Callable[[Any], Any]] = {
            **dict.fromkeys((Role.TEXT, Role.QUOTED, Role.DATA, Role.PROTOCOL), data),
            Role.SIGNED: lambda signed: replace(signed, blocks=data(signed.blocks)),
        }
        return changed(record, changes)

    def of_text(self, text: str) -> "Vault":
        """Another vault, with the value of each placeholder that this one would put in the text."""
        other = Vault(self._redactor)
        redacted = other.text(text)
        with self._lock:
            other.sealing().replace(self._repeats.find(redacted), redacted)
        return other

    def sealing(self, source: TextSource = TextSource.GIVEN) -> Redactor:
        """It goes by the rules alone, as it must for a name that is looked up later."""
        return self._redactor().telling(partial(self.add_value, source=source))

    # Restoring

    def restored(self, value: T, audience: Audience = Audience.CALLER, *, fit: bool = False) -> T:
        """Text, data or a struct. A placeholder stays if its value is not to be had.

        fit: a model has moved the placeholders, perhaps into JSON or out of it.
        """

        def restore(text: str) -> str:
            if "[REDACTED:" not in text:
                return text
            in_json = fit and _is_json(text)

            def swap(match: re.Match[str]) -> str:
                fingerprint, line_ends = fingerprint_in(match[1]), match[2]
                if not (found := self._value_for(fingerprint, audience)):
                    return match[0]
                line_ends = line_ends.removeprefix("\n" * found.count("\n"))
                if fit and self._seals[fingerprint].audience is Audience.CALLER:
                    found = _fitted(found, match[1], in_json=in_json)
                return found + line_ends

            return _WITH_ITS_LINES.sub(swap, text)

        return with_strings(value, restore) if self._seals else value

    def exactly(self, value: T, audience: Audience = Audience.CALLER, *, fit: bool = False) -> T:
        """`restored`, for code that will act on it. Raises if a seal of its does not open."""
        self.require_key_for(value)
        for placeholder in self.seals_for(value) if audience is Audience.PROGRAM else ():
            if not self._value_for(fingerprint_in(placeholder), audience):
                raise LacksValueError(
                    f"{placeholder} stands for a secret of the host's own, which is never stored "
                    "and is not set here. Set the variable or the setting that held it."
                )
        return self.restored(value, audience, fit=fit)

    def require_key_for(self, value: Any) -> None:
        if locked := self.locked_in(value):
            raise LacksValueError(
                f"The value of {locked[0]} is sealed under a key that is not here. "
                + HOW_TO_GET_THE_KEY
            )

    def locked_in(self, value: Any) -> list[str]:
        """The placeholders whose seals this key does not open."""
        return [p for p in self.seals_for(value) if self._value(fingerprint_in(p)) is None]

    def _value_for(self, fingerprint: str, audience: Audience) -> str | None:
        if (value := self._value(fingerprint)) is None:
            return None
        redactor, own = self._redactor(), self._seals[fingerprint].audience
        if own is Audience.PROGRAM:
            return _with_secrets_of(redactor, value) if audience is own else None
        if audience is not Audience.MODEL:
            return value
        # It may have become one of the host's since.
        return value if own is audience and not any(s in value for s in redactor.secrets) else None

    def _value(self, fingerprint: str) -> str | None:
        if fingerprint not in self._values and (seal := self._seals.get(fingerprint)):
            data = None
            with suppress(ConfigError):  # reading and replaying need no config
                for key in self._redactor().every_key():
                    data = data or decrypt(key, seal.encrypted, seal.audience + fingerprint)
            self._values.setdefault(fingerprint, None if data is None else data.decode())
        return self._values.get(fingerprint)

    def _without_repeats(self, text: str, source: TextSource) -> str:
        """A model that is shown a password may repeat it where no rule would know it."""

        def seal_like_its_original(placeholder: str, spelling: str) -> None:
            audience = self._repeats.audience_of(spelling)
            if audience is None and source in (TextSource.WORKSPACE, TextSource.MODEL):
                self.add_value(placeholder, spelling, source)
            else:
                is_open = audience is Audience.MODEL
                own = TextSource.MODEL if is_open else TextSource.DOCUMENT
                self.add_value(placeholder, spelling, own)

        if not self:
            return text
        with self._lock:
            while self._not_yet_repeated:
                seal = self._seals[fingerprint := self._not_yet_repeated.pop()]
                is_found_anyway = is_personal(seal.placeholder) or seal.audience is Audience.PROGRAM
                if not is_found_anyway and (value := self._value(fingerprint)):
                    self._repeats.add(value, label_in(seal.placeholder), seal.audience)
            found = self._repeats.find(text)
        if not found:
            return text
        return self._redactor().telling(seal_like_its_original).replace(found, text)


def _audience_of(placeholder: str, source: TextSource) -> Audience | None:
    """None if nobody gets the value."""
    if source is TextSource.WORKSPACE and not is_personal(placeholder):
        return None
    is_for_no_model = is_personal(placeholder) or label_in(placeholder) in _VENDORS_KEYS
    if source is TextSource.MODEL or (source is TextSource.GIVEN and not is_for_no_model):
        return Audience.MODEL
    return Audience.CALLER


def _with_secrets_of(redactor: Redactor, text: str) -> str | None:
    """None if the host lacks one of them."""
    secrets = {redactor.fingerprint(secret): secret for secret in redactor.secrets}
    if not secrets.keys() >= set(map(fingerprint_in, placeholders_in(text))):
        return None

    def swap(match: re.Match[str]) -> str:
        secret = secrets[fingerprint_in(match[1])]
        return secret + match[2][secret.count("\n") :]

    return _WITH_ITS_LINES.sub(swap, text)


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text.strip().removeprefix("```json").strip("`"), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _fitted(value: str, placeholder: str, *, in_json: bool) -> str:
    if label_in(placeholder) == "private-key":  # it may have been found in JSON
        value = value.replace("\\n", "\n")
    return msgspec.json.encode(value).decode()[1:-1] if in_json else value


def encrypt(key: bytes, data: bytes, bound_to: str) -> str:
    """It opens only together with `bound_to`."""
    nonce = os.urandom(_NONCE_BYTES)
    return base64.b64encode(nonce + _cipher(key).encrypt(nonce, data, bound_to.encode())).decode()


def decrypt(key: bytes, sealed: str, bound_to: str = "") -> bytes | None:
    """None if another key sealed it."""
    from cryptography.exceptions import InvalidTag

    try:
        data = base64.b64decode(sealed)
        nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
        return bytes(_cipher(key).decrypt(nonce, rest, bound_to.encode()))
    except (InvalidTag, ValueError):
        return None


@lru_cache(maxsize=16)
def _cipher(key: bytes) -> Any:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    # Not by SHA-256, with which the same key makes the fingerprints that everyone can see.
    return AESGCM(hmac.digest(key, b"sealing", "sha3_256"))
