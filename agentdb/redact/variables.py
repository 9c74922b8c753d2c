"""Which variables hold secrets, and how a secret may be spelled inside other text."""

import json
from urllib.parse import quote, quote_plus, unquote

from agentdb.redact.credentials import find_credentials
from agentdb.redact.values import compiled, is_example, is_path, kind_of_name, looks_random

_PLAIN_WORD = r"[a-z]{1,11}"
_PASSPHRASE = r"[A-Za-z]+(?:[ -][A-Za-z]+){3,}"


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
