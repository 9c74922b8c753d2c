"""Redact text that arrives in pieces."""

from collections.abc import Callable

from agentdb.redact.credentials import PEM_END, UNFINISHED
from agentdb.redact.redactor import Redactor
from agentdb.redact.values import compiled


class StreamRedactor:
    """Passes streamed text on as soon as no credential can straddle the cut."""

    _WORD_CHARS = "".join(map(chr, range(0x21, 0x7F))) + "\x1b"  # which starts a colour code

    def __init__(self, redactor: Redactor, emit: Callable[[str], None]) -> None:
        self._redactor = redactor
        self._emit = emit
        self._held = ""
        self._wait_for = 0

    def feed(self, delta: str) -> None:
        self._held += delta
        if not delta.strip(self._WORD_CHARS):
            return  # still the same word
        if len(self._held) < self._wait_for:
            return
        if cut := self._last_safe_cut():
            self._emit(self._redactor.credentials(self._held[:cut]))
            self._held = self._held[cut:]
        # Looking through a long held text again for each piece would be quadratic.
        self._wait_for = len(self._held) * 5 // 4 if len(self._held) > 256 else 0

    def flush(self) -> None:
        if self._held:
            self._emit(self._redactor.credentials(self._held))
        self._held, self._wait_for = "", 0

    def _last_safe_cut(self) -> int:
        cut = len(self._held)
        for _ in range(8):  # after a longer chain of possible credentials, hold it all
            if (earlier := self._safe_cut(cut)) == cut:
                return cut
            cut = earlier
        return 0

    def _safe_cut(self, cut: int) -> int:
        head = self._held[:cut].rstrip(self._WORD_CHARS)
        if "://" in (word := head[max(head.rfind(" "), head.rfind("\n")) + 1 :]):
            return len(head) - len(word)  # a URL's password may hold any letter
        for pattern in (UNFINISHED, r"-----BEGIN[A-Z ]{0,40}\Z"):
            if match := compiled(pattern).search(head, max(0, len(head) - 640)):
                return match.start()
        if "PRIVATE KEY" in head:
            begin = head.rfind("-----BEGIN")
            if begin >= 0 and not compiled(PEM_END).search(head, begin):
                return begin
        for secret in self._redactor.secrets:
            start = head.find(secret[0], max(0, len(head) - len(secret) + 1))
            while start >= 0:
                if secret.startswith(self._held[start : start + len(secret)]):
                    return start
                start = head.find(secret[0], start + 1)
        return len(head)
