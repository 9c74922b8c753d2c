"""One result of a search."""

from typing import Literal

import msgspec

from agentdb.base.passages import Passage
from agentdb.base.records import Json

Strategy = Literal["short_term", "vector", "graph", "hybrid"]


class Hit(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    content: str
    score: float  # 0 to 1, comparable between queries
    logit: float | None = None  # the reranker's own score, if it read this hit
    source: str
    start_line: int = 1
    end_line: int = 1
    chunk_index: int = 0
    heading: str = ""  # it starts with the page, slide or sheet, and ends with a table's header
    collection: str | None = None
    metadata: Json = {}
    entry: int
    match: Passage  # the part of `content` that matched
    strategy: Strategy = "vector"
    vector_matches: int = 0
    graph_hops: int = 0
    source_paths: list[str] = []
    node: Json | None = None  # with `neighbours=True`: the source's node and its edges

    @property
    def passage(self) -> Passage:
        return Passage(self.source, self.start_line, self.content, self.heading)
