"""Replace credentials with placeholders that are stable, distinct and cannot be reversed."""

import hmac
import re
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

from agentdb.errors import UsageError

PLACEHOLDER = re.compile(r"\[REDACTED:[a-z-]+:[0-9a-f]{12}\]")
MIN_SECRET_CHARS = 8  # a shorter value would match ordinary words


class _Shape(NamedTuple):
    label: str
    triggers: tuple[str, ...]  # cheap substring tests, so most text never meets a pattern
    pattern: str  # group 1 is the secret


# A key follows no letter, unless that letter is a written-out escape such as \n or %20.
_EDGE = r"(?:(?<![A-Za-z0-9])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))"
_PEM_BEGIN = r"-----BEGIN [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_PEM_END = r"-----END [A-Z ]{0,24}PRIVATE KEY(?: BLOCK)?-----"
_SHAPES = (
    _Shape(  # up to the end mark or, in a key that was cut, as far as the base64 goes
        "private-key",
        ("PRIVATE KEY",),
        rf"({_PEM_BEGIN}(?:(?:(?!-----)[\s\S]){{32,16384}}+{_PEM_END}"
        r"|(?:(?:\s|\\[nr])*+[A-Za-z0-9+/=]{16,}+)++))",
    ),
    _Shape(  # a digit or a capital tells a key from a slug such as sk-learn-cheat-sheet
        "api-key", ("sk-",), _EDGE + r"(sk-(?=[a-z_-]{0,40}[A-Z0-9])[A-Za-z0-9_-]{20,})"
    ),
    _Shape(
        "api-key",
        ("gsk_", "hf_", "npm_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "k_live_", "k_test_"),
        _EDGE + r"((?:gsk|hf|npm|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{20,})",
    ),
    _Shape(
        "api-key",
        ("github_pat_", "glpat-", "xox", "AIza", "pypi-AgE"),
        _EDGE + r"((?:github_pat_|glpat-|xox[abeprs]-|AIza|pypi-AgE)[A-Za-z0-9_-]{20,})",
    ),
    _Shape("aws-key", ("AKIA", "ASIA"), _EDGE + r"(A[KS]IA[A-Z0-9]{16})(?![A-Za-z0-9])"),
    _Shape(
        "aws-key",
        ("ccess_key", "CCESS_KEY", "ccessKey"),
        r"(?i:secret_?access_?key)[\"']? {0,4}[=:] {0,4}[\"']?([A-Za-z0-9/+]{40})",
    ),
    _Shape("token", ("eyJ",), r"(?<![\w-])(eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,})"),
    _Shape(
        "token",
        ("earer ", "EARER "),
        r"(?i:\bbearer) {1,4}((?=[A-Za-z_.~+/-]{0,64}\d|[A-Za-z]{24})"
        r"[A-Za-z0-9_.~+/-]{11,}[A-Za-z0-9_~+/-]=*)",
    ),
    _Shape(
        "password",
        ("asic ",),
        r"(?i:authorization)[\"']?: {0,4}[\"']?[Bb]asic ([A-Za-z0-9+/]{8,}=*)",
    ),
    _Shape(  # not a template's {password}, $PASSWORD or <password>
        "password",
        ("://",),
        r"://[^\s:/?#\[\]\"']{0,256}+:(?![{$<\[*]|%[s(])([^\s/?#\"'\[]{1,256})@(?=[\w\[{$])",
    ),
)
_compiled: Callable[[str], re.Pattern[str]] = cache(re.compile)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Redactor:
    """Redacting is idempotent and keeps the number of lines, so citations stay right."""

    def __init__(self, load_key: Callable[[], bytes], secrets: Iterable[str] = ()) -> None:
        self._load_key = load_key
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
        if not text.isascii():
            text = _SURROGATE.sub("\ufffd", text)  # UTF-8 cannot hold them
        if len(text) < MIN_SECRET_CHARS:
            return text
        for shape in _SHAPES:
            for trigger in shape.triggers:
                if trigger in text:
                    text = self._replace(shape, text)
                    break
        for secret in self.secrets:
            if secret in text:
                text = self._replace_exact(secret, text)
        return text

    def value(self, value: Any, depth: int = 200) -> Any:
        """Redact every string in JSON-like data, keys included."""
        if isinstance(value, str):
            return self.text(value)
        if depth == 0:
            raise UsageError("The data is nested too deeply to store.")
        if isinstance(value, dict):
            return {self.text(str(k)): self.value(v, depth - 1) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item, depth - 1) for item in value]
        return value

    def _placeholder(self, label: str, secret: str) -> str:
        return f"[REDACTED:{label}:{self.fingerprint(secret)}]" + "\n" * secret.count("\n")

    def _replace(self, shape: _Shape, text: str) -> str:
        def swap(match: re.Match[str]) -> str:
            before, after = text[match.start() : match.start(1)], text[match.end(1) : match.end()]
            return before + self._placeholder(shape.label, match[1]) + after

        return _compiled(shape.pattern).sub(swap, text)

    def _replace_exact(self, secret: str, text: str) -> str:
        placeholder = self._placeholder("secret", secret)
        # Matching placeholders too keeps a secret that looks like part of one out of it.
        pattern = f"{PLACEHOLDER.pattern}|({re.escape(secret)})"
        return re.sub(pattern, lambda match: placeholder if match[1] else match[0], text)


class StreamRedactor:
    """Passes streamed text on as soon as no credential can straddle the cut."""

    _MAY_GO_ON = re.compile(
        r"(?i:(?:\bbearer|authorization\S{0,2}(?: {1,4}\S?basic)?"
        r"|secret_?access_?key\S{0,2}(?: {1,4}[=:])?) {1,4}|-----BEGIN[A-Z ]{0,40})$"
    )
    _WORD_CHARS = "".join(map(chr, range(0x21, 0x7F)))

    def __init__(self, redactor: Redactor, emit: Callable[[str], None]) -> None:
        self._redactor = redactor
        self._emit = emit
        self._held = ""

    def feed(self, delta: str) -> None:
        self._held += delta
        if not delta.strip(self._WORD_CHARS):
            return  # still the same word
        cut = len(self._held)
        while (earlier := self._safe_cut(cut)) < cut:
            cut = earlier
        if cut:
            self._emit(self._redactor.text(self._held[:cut]))
            self._held = self._held[cut:]

    def flush(self) -> None:
        if self._held:
            self._emit(self._redactor.text(self._held))
        self._held = ""

    def _safe_cut(self, cut: int) -> int:
        head = self._held[:cut].rstrip(self._WORD_CHARS)
        if "://" in (word := head[max(head.rfind(" "), head.rfind("\n")) + 1 :]):
            return len(head) - len(word)  # a URL's password may hold any letter
        if match := self._MAY_GO_ON.search(head, max(0, len(head) - 64)):
            return match.start()
        if "PRIVATE KEY" in head:
            begin = head.rfind("-----BEGIN")
            if begin >= 0 and not _compiled(_PEM_END).search(head, begin):
                return begin
        for secret in self._redactor.secrets:
            start = head.find(secret[0], max(0, len(head) - len(secret) + 1))
            while start >= 0:
                if secret.startswith(self._held[start : start + len(secret)]):
                    return start
                start = head.find(secret[0], start + 1)
        return len(head)


def matches_redacted(recorded: Any, current: Any) -> bool:
    """Whether `recorded` is `current`, perhaps with parts of its strings redacted."""
    if recorded == current:
        return True
    if isinstance(recorded, dict) and isinstance(current, dict):
        return matches_redacted(list(recorded.items()), list(current.items()))
    if isinstance(recorded, list | tuple) and isinstance(current, list | tuple):
        return len(recorded) == len(current) and all(map(matches_redacted, recorded, current))
    if not (isinstance(recorded, str) and isinstance(current, str)):
        return False
    first, *others = re.split(PLACEHOLDER.pattern + r"\n*", recorded)
    if not others or not current.startswith(first):
        return False
    position = len(first)
    for part in others[:-1]:
        found = current.find(part, position + 1)
        if found < 0:
            return False
        position = found + len(part)
    return current[position + 1 :].endswith(others[-1])
