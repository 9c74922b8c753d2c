"""Give a caller a model's text, piece by piece, as the whole answer will read."""

import re
from collections.abc import Callable

from agentdb.redact.placeholders import PLACEHOLDER
from agentdb.redact.redactor import Redactor
from agentdb.redact.vault import TextSource, Vault

_AT_THE_END = re.compile(PLACEHOLDER.pattern + r"\n*\Z")
_OPENING, _LONGEST_PLACEHOLDER = "[REDACTED:", 40


class StreamRestorer:
    """Holds back only what may be the start of a placeholder, or of a secret of the host's."""

    def __init__(self, vault: Vault, redactor: Redactor, emit: Callable[[str], None]) -> None:
        self._vault = vault
        self._redactor = redactor
        self._emit = emit
        self._held = ""

    def feed(self, delta: str) -> None:
        self._held += delta
        self._pass_on(self._safe_cut())

    def flush(self) -> None:
        self._pass_on(len(self._held))

    def _pass_on(self, cut: int) -> None:
        text, self._held = self._held[:cut], self._held[cut:]
        if any(secret in text for secret in self._redactor.secrets):
            own = Vault(lambda: self._redactor)
            text = own.restored(own.text(text, TextSource.MODEL))
        if text:
            self._emit(self._vault.restored(text, fit=True))

    def _safe_cut(self) -> int:
        text = self._held
        cut, bracket = len(text), text.rfind("[", max(len(text) - _LONGEST_PLACEHOLDER, 0))
        if self._vault and (whole := _AT_THE_END.search(text)):
            cut = whole.start()  # line ends may follow that belong to its value
        elif bracket >= 0 and self._vault and "]" not in (tail := text[bracket:]):
            cut = bracket if _OPENING.startswith(tail[: len(_OPENING)]) else cut
        while (earlier := min(self._starts_across(cut), default=cut)) < cut:
            cut = earlier
        return cut

    def _starts_across(self, cut: int) -> list[int]:
        """Where a secret may start that does not end before the cut."""
        text, starts = self._held, []
        for secret in self._redactor.secrets:
            start = text.find(secret[0], max(0, cut - len(secret) + 1), cut)
            while start >= 0 and not secret.startswith(text[start : start + len(secret)]):
                start = text.find(secret[0], start + 1, cut)
            starts += [start] if start >= 0 else []
        return starts
