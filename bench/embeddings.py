"""Keep the documents' vectors between benchmarks, since making them takes most of the time.

Queries are always embedded anew.
"""

import hashlib
import sqlite3
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from agentdb.search.local_models import OnnxEmbedder

CACHE = Path(tempfile.gettempdir(), "agentdb-bench-vectors.db")
_DIMENSIONS = 384


@contextmanager
def remembered_vectors() -> Iterator[None]:
    embed = OnnxEmbedder.embed_documents

    def embed_documents(self: OnnxEmbedder, texts: Sequence[str]) -> list[np.ndarray]:
        keys = [hashlib.sha256(f"{self.identity} {text}".encode()).digest() for text in texts]
        sql = "SELECT (SELECT vectors FROM known WHERE key = ?)"
        known = {key: cache.execute(sql, (key,)).fetchone()[0] for key in keys}
        if new := {key: text for key, text in zip(keys, texts, strict=True) if not known[key]}:
            made = dict(zip(new, map(bytes, embed(self, list(new.values()))), strict=True))
            with cache:
                cache.executemany("REPLACE INTO known VALUES (?, ?)", made.items())
            known |= made
        return [np.frombuffer(known[key], "<f4").reshape(-1, _DIMENSIONS) for key in keys]

    with closing(sqlite3.connect(CACHE)) as cache:
        cache.execute("CREATE TABLE IF NOT EXISTS known (key BLOB PRIMARY KEY, vectors BLOB)")
        with patch.object(OnnxEmbedder, "embed_documents", embed_documents):
            yield
