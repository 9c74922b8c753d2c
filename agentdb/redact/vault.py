"""Seal the values that redaction takes out, and give each back to those who may have it."""

import re
import threading
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, StrEnum
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from agentdb.base.records import each_string
from agentdb.base.roles import Role, changed
from agentdb.errors import ConfigError, UsageError
from agentdb.redact.placeholders import (
    PLACEHOLDER,
    fingerprint_in,
    is_personal,
    label_in,
    placeholders_in,
)
from agentdb.redact.redactor import Redactor
from agentdb.redact.repeats import Repeats
from agentdb.redact.sealing import decrypt, encrypt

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


class Audience(StrEnum):
    """Who gets a value. Each also gets the values of those above it."""

    MODEL = "m"
    CALLER = "c"  # and a tool, under a grant if a model calls it
    PROGRAM = "p"  # a secret of the host's, which is not sealed, but taken from the host again


class Source(Enum):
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
        self._repeats = Repeats()
        self._audiences: dict[str, Audience] = {}  # of the values in `_repeats`
        self._not_yet_repeated: list[str] = []
        self._lock = threading.RLock()
        for some in seals:
            self.add(some)

    def __bool__(self) -> bool:
        """Whether it holds any seal."""
        return bool(self._seals)

    def add(self, seals: Seals) -> None:
        for placeholder, seal in seals.items():
            if seal[:1] in tuple(Audience) and PLACEHOLDER.fullmatch(placeholder):
                with self._lock:
                    if (fingerprint := fingerprint_in(placeholder)) not in self._seals:
                        self._seals[fingerprint] = _Seal(placeholder, Audience(seal[0]), seal[1:])
                        self._not_yet_repeated.append(fingerprint)

    def add_value(self, placeholder: str, value: str, source: Source = Source.GIVEN) -> None:
        """Seal it, unless it has a seal that opens."""
        redactor, fingerprint = self._redactor(), fingerprint_in(placeholder)
        if any(secret in value for secret in redactor.secrets):
            audience, value = Audience.PROGRAM, ""  # its seal only shows whether the key is right
        elif source is Source.WORKSPACE and not is_personal(placeholder):
            return
        else:
            audience = _audience_of(placeholder, source)
        with self._lock:
            if not self._value(fingerprint):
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
                placeholder, value, Source.GIVEN if is_personal(placeholder) else Source.MODEL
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

    def text(self, text: str, source: Source = Source.GIVEN) -> str:
        return self._without_repeats(self.sealing(source).text(text))

    def value(self, value: Any, source: Source = Source.GIVEN) -> Any:
        value = self.sealing(source).value(value)
        return each_string(value, self._without_repeats) if self._seals else value

    def record(self, record: T, source: Source = Source.GIVEN) -> T:
        record = self.sealing(source).record(record)
        if not self._seals:
            return record
        data = partial(each_string, change=self._without_repeats)
        changes: dict[Role, Callable[[Any], Any]] = {
            **dict.fromkeys((Role.TEXT, Role.QUOTED, Role.DATA, Role.PROTOCOL), data),
            Role.SIGNED: lambda signed: replace(signed, blocks=data(signed.blocks)),
        }
        return changed(record, changes)

    def sealing(self, source: Source = Source.GIVEN) -> Redactor:
        """It goes by the rules alone, as it must for a name that is looked up later."""
        return self._redactor().telling(partial(self.add_value, source=source))

    # Restoring

    def restored(self, value: T, audience: Audience = Audience.CALLER) -> T:
        """Text, data or a struct. A placeholder stays if its value is not to be had."""

        def swap(match: re.Match[str]) -> str:
            if not (found := self._value_for(fingerprint_in(match[1]), audience)):
                return match[0]
            return found + match[2][found.count("\n") :]

        return _with_strings(value, partial(_WITH_ITS_LINES.sub, swap)) if self._seals else value

    def exactly(self, value: T, audience: Audience = Audience.CALLER) -> T:
        """`restored`, for code that will act on it. Raises if a seal of its does not open."""
        self.require_key_for(value)
        for placeholder in self.seals_for(value) if audience is Audience.PROGRAM else ():
            if not self._value_for(fingerprint_in(placeholder), audience):
                raise LacksValueError(
                    f"{placeholder} stands for a secret of the host's own, which is never stored "
                    "and is not set here. Set the variable or the setting that held it."
                )
        return self.restored(value, audience)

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
            secrets = redactor.secrets if audience is own else ()
            return next((s for s in secrets if redactor.fingerprint(s) == fingerprint), None)
        if audience is not Audience.MODEL:
            return value
        # It may have become one of the host's since.
        return value if own is audience and not any(s in value for s in redactor.secrets) else None

    def _value(self, fingerprint: str) -> str | None:
        if fingerprint not in self._values and (seal := self._seals.get(fingerprint)):
            try:
                data = decrypt(self._redactor().key(), seal.encrypted, seal.audience + fingerprint)
            except ConfigError:  # reading and replaying need no config
                data = None
            self._values.setdefault(fingerprint, None if data is None else data.decode())
        return self._values.get(fingerprint)

    def _without_repeats(self, text: str) -> str:
        """A model that is shown a password may repeat it where no rule would know it."""
        if not self._seals:
            return text
        with self._lock:
            while self._not_yet_repeated:
                seal = self._seals[fingerprint := self._not_yet_repeated.pop()]
                if not is_personal(seal.placeholder) and (value := self._value(fingerprint)):
                    self._repeats.add(value, label_in(seal.placeholder))
                    self._audiences[value] = seal.audience
            found = self._repeats.find(text)
        return self._redactor().telling(self._add_repeat).replace(found, text) if found else text

    def _add_repeat(self, placeholder: str, spelling: str) -> None:
        is_open = self._audiences[self._repeats.originals[spelling]] is Audience.MODEL
        self.add_value(placeholder, spelling, Source.MODEL if is_open else Source.DOCUMENT)


def _audience_of(placeholder: str, source: Source) -> Audience:
    is_for_no_model = is_personal(placeholder) or label_in(placeholder) in _VENDORS_KEYS
    if source is Source.MODEL or (source is Source.GIVEN and not is_for_no_model):
        return Audience.MODEL
    return Audience.CALLER


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Those that hold a placeholder. What holds none stays the same object."""
    if isinstance(value, str):
        return change(value) if "[REDACTED:" in value else value
    if isinstance(value, msgspec.Struct):
        old: Iterable[Any] = msgspec.structs.astuple(value)
    elif isinstance(value, dict):
        old = list(value.items())
    elif isinstance(value, list | tuple):
        old = value
    else:
        return value
    new = [_with_strings(item, change) for item in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return value
    if isinstance(value, msgspec.Struct):
        return replace(value, **dict(zip(value.__struct_fields__, new, strict=True)))
    return type(value)(new)
