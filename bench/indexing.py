"""Index SciFact abstracts, one file each, with the default embedder, in a new process."""

from pathlib import Path

import agentdb
from bench.datasets import scifact_corpus
from bench.measure import in_fresh_process, table, target, timed


def run(data: Path) -> None:
    corpus, rows = scifact_corpus(data), []
    for name, documents in (
        ("warm", corpus[:1]),
        ("few", corpus[:5000:10]),
        ("many", corpus[:5000]),
    ):
        Path(name).mkdir()
        for number, document in enumerate(documents):
            Path(name, f"{number}.md").write_text(f"# {document['title']}\n\n{document['text']}")
        rows.append((len(documents), *in_fresh_process(_index, name)))
    _, few, many = rows
    table(("Documents", "Seconds", "Peak MB"), [few, many])
    target("Time, for ten times the documents", many[1] / few[1], most=12)
    target("Memory", many[2] / few[2], most=1.5)


def _index(folder: str) -> float:
    with agentdb.open(f"{folder}.db") as db:
        seconds, stats = timed(db.index, folder)
    assert stats.embedded == stats.documents
    return seconds
