"""Count a prompt's tokens before the call, erring on the high side. It never fails or waits."""

import contextlib
import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from agentdb.base.records import Message
from agentdb.wire.requests import PrefixCache, Request

if TYPE_CHECKING:
    import tiktoken

_TABLE_URL = "https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken"
_OTHER_TOKENIZERS = 1.35  # other vendors' vocabularies split the same text more finely
_ENCRYPTED = re.compile(r"[\w+/=-]{64,}")
_PER_MESSAGE = 8
_FOR_TOOL_USE = 400  # the instructions that vendors add when a request has tools
# One token each: a few letters, a run of blanks, or any other byte.
_PIECES = re.compile(rb" ?(?:[A-Z]?[a-z]{2,3}|[!-~])|[ ]{1,2}|[\s\S]")


def estimate(text: str) -> int:
    return _PIECES.subn(b"", text.encode(errors="replace"))[1]


class TokenCounter:
    """Uses tiktoken where its table is at hand, and a cautious estimate elsewhere."""

    def __init__(self, encoding: "tiktoken.Encoding | None" = None) -> None:
        self.text: Callable[[str], int] = lru_cache(8192)(estimate)
        self.method = "estimate"
        self._counted: PrefixCache[int] = PrefixCache()
        if encoding:
            self._use(encoding)

    def load_table(self, *, may_download: bool) -> None:
        """A download happens in the background, and serves later calls if it succeeds."""
        if _table_is_cached():
            self._load()
        elif may_download:
            threading.Thread(target=self._load, daemon=True).start()

    def request(self, request: Request) -> int:
        counts = self._counted.converted(request.messages, lambda: lambda m: [self.message(m)])
        total = self.text(request.system) + sum(counts) + _PER_MESSAGE
        if request.output_schema:
            total += self.text(msgspec.json.encode(request.output_schema).decode())
        if request.tools:
            total += _FOR_TOOL_USE + self.text(msgspec.json.encode(request.tools).decode())
        return total

    def message(self, message: Message) -> int:
        total = _PER_MESSAGE + self.text(message.text)
        if message.attachments:
            total += sum(item.tokens for item in message.attachments)
        if message.tool_calls:
            total += self.text(msgspec.json.encode(message.tool_calls).decode())
        if (thought := message.reasoning) and thought.tokens is not None:
            total += thought.tokens
        elif thought:
            total += self.text(_ENCRYPTED.sub("", msgspec.json.encode(thought.blocks).decode()))
        return total

    def _load(self) -> None:
        # Whatever went wrong, the estimate serves, and each call records which one was used.
        with contextlib.suppress(Exception):
            import tiktoken

            self._use(tiktoken.get_encoding("o200k_base"))

    def _use(self, encoding: "tiktoken.Encoding") -> None:
        def count(text: str) -> int:
            # In slices, since one very long word takes it quadratic time.
            slices = (text[i : i + 4000] for i in range(0, len(text), 4000))
            tokens = sum(len(encoding.encode_ordinary(piece)) for piece in slices)
            return round(tokens * _OTHER_TOKENIZERS)

        self.text, self.method = lru_cache(8192)(count), "tiktoken"
        self._counted = PrefixCache()


def _table_is_cached() -> bool:
    """tiktoken offers no way to ask this without starting a download."""
    default = os.environ.get("DATA_GYM_CACHE_DIR", Path(tempfile.gettempdir(), "data-gym-cache"))
    folder = os.environ.get("TIKTOKEN_CACHE_DIR", default)
    return bool(folder) and Path(folder, hashlib.sha1(_TABLE_URL.encode()).hexdigest()).exists()
