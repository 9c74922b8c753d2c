"""Rules for personal data: emails, IP addresses, URL query values, paths and the user's own."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from agentdb.errors import ConfigError
from agentdb.redact.placeholders import PLACEHOLDER

Hold = Callable[[str, str], str]  # from a label and a value to a placeholder
Rule = Callable[[str, Hold], str]  # it returns the text redacted

_URL = re.compile(r"(?<=://)[^\s\"'<>`]++")
_QUERY_VALUE = re.compile(r"(?<=[?&])([^=&#?]*+=)([^&#]++)")
_EMAIL = re.compile(
    r"(?<![\w%+-])(?<![\w%+-][.'])(?>(?:[\w%+-]++[.']?)+)"
    r"@([^\W_][\w-]*+(?>(?:\.[^\W_][\w-]*+)+))"
)
_NO_DOMAINS = ("png", "jpg", "jpeg", "gif", "svg", "webp")  # as in icon@2x.png
_IPV4 = re.compile(r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\w|\.\d)")
# It starts with a routable group, which a::b, 10:30:15 and x[1::2] do not.
_IPV6 = re.compile(
    r"(?<![\w:])(?:[23][0-9a-f]{3}:(?!:)|f[c-f][0-9a-f]{2}:)[0-9a-f:]{1,34}+(?!\w)", re.I
)
_AROUND_PLACEHOLDERS = re.compile(f"({PLACEHOLDER.pattern})")


def personal_rules(patterns: Sequence[str], paths: Sequence[str]) -> list[Rule]:
    rules: list[Rule] = [_query_values, _emails, _addresses]
    if roots := {
        root.rstrip("/\\") for p in paths for root in (p, str(Path(p).expanduser())) if p
    } - {""}:
        longest_first = "|".join(map(re.escape, sorted(roots, key=len, reverse=True)))
        rules.insert(0, _rule("path", re.compile(rf"(?:{longest_first})(?![\w-])")))
    return rules + [_rule("custom", _linear(pattern)) for pattern in patterns]


def _rule(label: str, pattern: re.Pattern[str]) -> Rule:
    def apply(text: str, hold: Hold) -> str:
        parts = _AROUND_PLACEHOLDERS.split(text)
        parts[::2] = [
            pattern.sub(lambda m: m[0] and hold(label, m[0]), part) for part in parts[::2]
        ]
        return "".join(parts)

    return apply


_whole_query_value = _rule("query", re.compile(".+"))


def _linear(pattern: str) -> re.Pattern[str]:
    """RE2 never backtracks, so no rule and no text can stall a write."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        compiled: re.Pattern[str] = re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ConfigError(
            f'The redaction rule "{pattern}" is not valid: {reason}. Rules use RE2 syntax, which '
            "has no look-around and no back-references."
        ) from None
    return compiled


def _query_values(text: str, hold: Hold) -> str:
    def value(match: re.Match[str]) -> str:
        bare = match[2].rstrip(".,;:!?)")
        if bare.startswith(("{", "$")):
            return match[0]
        return match[1] + _whole_query_value(bare, hold) + match[2][len(bare) :]

    def url(match: re.Match[str]) -> str:
        address, mark, query = match[0].partition("?")
        return address + _QUERY_VALUE.sub(value, mark + query)

    return _URL.sub(url, text) if "://" in text else text


def _emails(text: str, hold: Hold) -> str:
    def swap(match: re.Match[str]) -> str:
        ending = match[1].rpartition(".")[2].lower()
        is_email = ending.isalpha() and len(ending) > 1 and ending not in _NO_DOMAINS
        return hold("email", match[0]) if is_email and not match[0].startswith("git@") else match[0]

    return _EMAIL.sub(swap, text) if "@" in text else text


def _addresses(text: str, hold: Hold) -> str:
    def swap(match: re.Match[str]) -> str:
        address = match[0] if match[0].endswith("::") else match[0].rstrip(":")
        try:
            ipaddress.ip_address(address)
        except ValueError:
            return match[0]
        return hold("ip", address) + match[0][len(address) :]

    return _IPV6.sub(swap, _IPV4.sub(swap, text))
