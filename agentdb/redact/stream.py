"""Redact text that arrives in pieces."""

import re
from collections.abc import Callable

from agentdb.redact.credentials import PEM_END
from agentdb.redact.redactor import Redactor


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
            self._emit(self._redactor.credentials(self._held[:cut]))
            self._held = self._held[cut:]

    def flush(self) -> None:
        if self._held:
            self._emit(self._redactor.credentials(self._held))
        self._held = ""

    def _safe_cut(self, cut: int) -> int:
        head = self._held[:cut].rstrip(self._WORD_CHARS)
        if "://" in (word := head[max(head.rfind(" "), head.rfind("\n")) + 1 :]):
            return len(head) - len(word)  # a URL's password may hold any letter
        if match := self._MAY_GO_ON.search(head, max(0, len(head) - 64)):
            return match.start()
        if "PRIVATE KEY" in head:
            begin = head.rfind("-----BEGIN")
            if begin >= 0 and not re.compile(PEM_END).search(head, begin):
                return begin
        for secret in self._redactor.secrets:
            start = head.find(secret[0], max(0, len(head) - len(secret) + 1))
            while start >= 0:
                if secret.startswith(self._held[start : start + len(secret)]):
                    return start
                start = head.find(secret[0], start + 1)
        return len(head)
