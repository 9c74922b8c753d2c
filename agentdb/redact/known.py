"""Secrets that are known by their value: which variables hold one, and where it is repeated."""

import json
from collections.abc import Iterator
from typing import Generic, TypeVar
from urllib.parse import quote, quote_plus, unquote

from agentdb.redact.credentials import Found, find_credentials, find_exact, without_overlap
from agentdb.redact.values import (
    compiled,
    is_example,
    is_path,
    is_wording,
    kind_of_name,
    looks_random,
)

_SHORTEST = 6  # characters. A shorter password would turn up in other words and numbers
_LEAST_PASSPHRASE = 16
_FEW = 64


A = TypeVar("A")
_PLAIN_WORD = r"[a-z]{1,11}"
_PASSPHRASE = r"[A-Za-z]+(?:[ -][A-Za-z]+){3,}"


class Repeats(Generic[A]):
    """Each value has a label, and an `A` that says who may have it."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[str, A]] = {}  # by spelling
        self._by_start: dict[str, set[int]] = {}  # the lengths of those that start so

    def __bool__(self) -> bool:
        return bool(self._known)

    def copy(self) -> "Repeats[A]":
        other = Repeats[A]()
        other._known = dict(self._known)
        other._by_start = {start: set(sizes) for start, sizes in self._by_start.items()}
        return other

    def add(self, value: str, label: str, audience: A) -> None:
        if len(value) < (_LEAST_PASSPHRASE if is_wording(value) else _SHORTEST):
            return
        for spelling in spellings(value):
            self._known.setdefault(spelling, (label, audience))
            self._by_start.setdefault(spelling[:_SHORTEST], set()).add(len(spelling))

    def audience_of(self, spelling: str) -> A:
        return self._known[spelling][1]

    def find(self, text: str) -> list[Found]:
        """Outside placeholders, in order. Of two that overlap, the longer."""
        longest_first = sorted(self._places_in(text), key=lambda found: found.start - found.end)
        return without_overlap(text, longest_first)

    def _places_in(self, text: str) -> Iterator[Found]:
        if len(self._known) <= _FEW:
            for value in filter(text.__contains__, self._known):
                yield from find_exact(value, text, self._known[value][0])
            return
        for at in range(len(text)):
            for size in self._by_start.get(text[at : at + _SHORTEST], ()):
                if known := self._known.get(text[at : at + size]):
                    yield Found(known[0], at, min(at + size, len(text)))


def is_secret(name: str, value: str) -> bool:
    """A secret is blanked wherever it stands, so SORT_KEY=cost_usd must not count as one."""
    kind = kind_of_name(name)
    if kind is None or compiled(_PLAIN_WORD).fullmatch(value):
        return False
    if is_example(value) or is_path(value):
        return False
    if kind == "maybe":
        return looks_random(value) or bool(compiled(_PASSPHRASE).fullmatch(value))
    return True


def secrets_in(name: str, value: str) -> list[str]:
    """The variable's value if it is a secret, and any password inside it, as in DATABASE_URL."""
    secrets = [value] if is_secret(name, value) else []
    if "@" not in value and ";" not in value:  # neither a URL with a user nor a connection string
        return secrets
    for label, start, end in find_credentials(value):
        if label == "password" and is_secret("password", password := value[start:end]):
            secrets += [password, unquote(password)]
    return secrets


def spellings(secret: str) -> set[str]:
    """The secret itself, and as JSON, `repr` and URLs write it."""
    if compiled(r"[A-Za-z0-9_.-]*").fullmatch(secret):
        return {secret}
    data = secret.encode(errors="replace")
    in_urls = {quote(data), quote(data, safe=""), quote_plus(data)}
    in_urls |= {compiled("%..").sub(lambda code: code[0].lower(), text) for text in in_urls}
    once = _escaped(secret) | {repr(data)[2:-1]}
    twice = {again for text in once for again in _escaped(text)}  # as JSON inside JSON is
    return {secret, json.dumps(secret)[1:-1].replace("/", r"\/"), *in_urls, *once, *twice}


def _escaped(text: str) -> set[str]:
    return {
        json.dumps(text)[1:-1],
        json.dumps(text, ensure_ascii=False)[1:-1],
        repr(text)[1:-1],
        repr(text + '"')[1:-2],  # repr escapes ' only in a text that has " as well
    }
