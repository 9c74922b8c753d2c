"""The text in attached files, kept between searches, since a PDF is slow to read."""

import threading

from agentdb.base.attachments import readable_text
from agentdb.store import Store

_MOST_CHARS = 100_000_000


class AttachedTexts:
    """By digest, so that none is ever out of date. Threads may share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: dict[str, str] = {}
        self._chars = 0

    def keep_only(self, digests: set[str]) -> None:
        """What has been erased from the file goes from here too."""
        with self._lock:
            self._texts = {d: text for d, text in self._texts.items() if d in digests}
            self._chars = sum(map(len, self._texts.values()))

    def of(self, store: Store, digest: str) -> str:
        with self._lock:
            if digest in self._texts:
                return self._texts[digest]
            data = store.value("SELECT data FROM attachment_bytes WHERE digest = ?", (digest,))
            text = readable_text(data or b"")
            if data and self._chars + len(text) <= _MOST_CHARS:
                self._texts[digest] = text
                self._chars += len(text)
            return text
