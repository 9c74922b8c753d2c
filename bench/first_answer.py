"""`agentdb run --source` on a new folder of 8 MB, beside `agentdb index`, each as a whole process.

The folder is Python's own library. Then SciFact's test queries, in a file that has no vectors yet.
"""

import shutil
import statistics
import sysconfig
from pathlib import Path

import agentdb
from bench.datasets import ndcg_at_10, scifact_queries
from bench.embeddings import remembered_vectors
from bench.measure import NO_MODELS, command_seconds, table, target

_BYTES = 8_000_000
_TASK = "How does the event loop cancel a task that is waiting for a future?"


def run(data: Path) -> None:
    files = copy_library(Path("library"))
    command_seconds("agentdb", "run", "Load the models.", "--provider", "local")
    first = statistics.median(first_answer(f"{number}.db") for number in range(3))
    whole = command_seconds("agentdb", "index", "library", "--db", "whole.db")
    score = score_without_vectors(data, "test")
    columns = ("Files", "Seconds to the first answer", "Seconds to index", "SciFact's nDCG@10")
    table(columns, [(files, first, whole, score)])
    target("The first answer, to indexing", first / whole, most=0.1)
    target("nDCG@10", score, least=0.73)


def copy_library(folder: Path) -> int:
    root, size, files = Path(sysconfig.get_path("stdlib")), 0, 0
    for file in sorted(root.rglob("*.py")):
        name = file.relative_to(root)
        if size < _BYTES and {"test", "site-packages"}.isdisjoint(name.parts):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / name)
            size, files = size + file.stat().st_size, files + 1
    return files


def first_answer(file: str) -> float:
    options = ("--source", "library", "--provider", "local", "--db", file)
    return command_seconds("agentdb", "run", _TASK, *options)


def score_without_vectors(data: Path, split: str) -> float:
    """A read-only handle stores no vector, so each query meets the file as the first one does."""
    with agentdb.open("scifact.db", config=NO_MODELS) as db:
        db.index(data / "scifact" / "corpus.jsonl")
    with agentdb.open("scifact.db", readonly=True) as db, remembered_vectors():
        return statistics.mean(
            ndcg_at_10([hit.source for hit in db.search(query)], relevant)
            for query, relevant in scifact_queries(data, split)
        )
