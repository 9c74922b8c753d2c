"""Tell a secret from a word or an example, by its looks and by the name it is given."""

import re
from functools import cache, lru_cache
from typing import Literal

SecretKind = Literal["password", "key", "maybe"]  # a "maybe" is as often the key of a table

# A pattern is compiled when a text first needs it, which keeps start-up short.
compiled = cache(re.compile)

_TEMPLATE = (
    r"\$[{(].*|\$(?:[A-Z_][A-Z0-9_]*|[a-z_]+\d?|\d|env:\w+)|%(?:[sr]|\(\w+\)s|\w+%)|__\w+__|@\w+@"
    r"|[#%]?\{[^}]*\}+|<[^>]*>|\[[^\]]*\]|[\W_xX]*|.*\{[A-Za-z_.]*\}.*"
)
_EXAMPLE_MARK = (
    r"(?i:example|placeholder|change[_-]?(?:me|this)|replace[_-]?(?:me|this|with)|redacted|x{6})"
    r"|(?<![A-Za-z0-9])(?:your|Your|YOUR|dummy|DUMMY|fake|FAKE)|[_-](?:here|HERE)$"
    r"|0{16}|\*{3}|\.{3}|\u2026"
)
# What products ship with, and the words that manuals build their passwords from.
_STOCK_WORDS = (
    "password|passphrase|passwd|pass|pwd|pw|p@ssw0rd|passw0rd|secret|token|key|api|access|auth"
    "|postgresql|postgres|mysql|mariadb|mongodb|mongo|redis|rabbitmq|minio|elastic|neo4j|airflow"
    "|oracle|tiger|root|admin|guest|username|user|testing|test|demo|default|local|dev|db|app"
    "|my|some|super|top|very|strong|secure|new|old|foo|bar|baz|none|null|true|false|string|str"
)
_STOCK = rf"(?i)(?:(?:{_STOCK_WORDS})[ _-]?){{1,4}}(?:1|2|123(?:4|45|456)?)?[!?]?|123(?:4|45|456)?"
_PATH = r"(?:~|\.\.?)?(?:/[\w.@ -]+)+/?|[A-Za-z]:\\.*|[\w./-]+\.(?:json|pem|key|txt|ya?ml|p12)"

_PASSWORD_NAME = r"(?:password|passwd|passphrase|(?<!old)pwd|(?<![a-z])(?:pg|db|ssh)?pass)$"
_KEY_NAME = (
    r"(?:api|access|secret|private|signing|encryption|master|license|subscription|account|auth"
    r"|redaction)_?key$|(?:token|secret|credentials?|(?<![a-z])dsn)$"
)
_HARMLESS_NAME = (
    r"(?<![a-z])(?:sort|partition|cache|primary|foreign|row|object|idempotency|public|publishable"
    r"|public_?key|site|gpg|page|next|continuation|sync|bos|eos|pad|unk|max|web_?socket)_?(?:key|token)$"
)
_MAYBE_NAME = r"key$|(?<![a-z])(?:secret_|(?:auth|pat)$)"
NAME_ENDING = r"(?:[_-]?[0-9]{1,2}|[_-](?:base|data|value|prod|production|staging|dev|test|live))"


@lru_cache(maxsize=1024)
def kind_of_name(name: str) -> SecretKind | None:
    """What a variable, header or field of this name holds. None if it is no credential."""
    name = compiled(r"(?<=[a-z])(?=[A-Z][a-z])|[.-]").sub("_", name).lower()
    name = compiled(NAME_ENDING + "$").sub("", name)
    if compiled(_PASSWORD_NAME).search(name):
        return "password"
    if compiled(_HARMLESS_NAME).search(name):
        return None
    if compiled(_KEY_NAME).search(name):
        return "key"
    return "maybe" if compiled(_MAYBE_NAME).search(name) else None


def is_example(value: str) -> bool:
    """A template's gap, a manual's example or a product's default."""
    return bool(
        compiled(_TEMPLATE).fullmatch(value[:256])
        or compiled(_EXAMPLE_MARK).search(value)
        or compiled(_STOCK).fullmatch(value)
    )


def is_wording(value: str) -> bool:
    """Words, or a name in code."""
    return bool(compiled(r"[A-Za-z_ .-]+").fullmatch(value)) and not looks_random(value[:256])


def is_path(value: str) -> bool:
    """Base64 may start with a slash too, but has no dots and no short lower-case folder first."""
    if not compiled(_PATH).fullmatch(value):
        return False
    return "." in value or bool(compiled(r"/[a-z]{3,}/").match(value)) or not looks_random(value)


def looks_random(value: str) -> bool:
    """Whether some part was made by a generator: gpt-4o-mini and getUserName2 were not."""
    if compiled(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}").search(value):
        return True
    runs = compiled(r"[A-Za-z0-9+/]{16,}|[A-Za-z0-9]{8,}").findall(value)
    if any(map(_is_jumble, runs)):
        return True
    # Signs may cut a key into short runs. Its capitals still fall anywhere, as a name's do not.
    odd_capital = r"[a-z](?=[A-Z][a-z]?[A-Z0-9])|[A-Z]{2}[a-z]|[0-9][a-z]{1,3}[A-Z]"
    return len(compiled(odd_capital).findall(value)) >= 3


def _is_jumble(run: str) -> bool:
    """Words change between digits, capitals and small letters far less often than chance does."""
    pieces = compiled(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+").findall(run)
    if len(pieces) >= 4 and sum(map(len, pieces)) < 3 * len(pieces):
        return True
    return len(run) >= 16 and run.isalnum() and len(compiled(r"[0-9][A-Za-z]").findall(run)) >= 2
