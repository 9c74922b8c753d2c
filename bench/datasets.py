"""Read SciFact and LoCoMo."""

import csv
import json
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any


def scifact_corpus(data: Path) -> list[dict[str, Any]]:
    return _lines(data / "scifact" / "corpus.jsonl")


def scifact_queries(data: Path, split: str) -> list[tuple[str, set[str]]]:
    """Each query's text, and the ids of its relevant abstracts."""
    texts = {query["_id"]: query["text"] for query in _lines(data / "scifact" / "queries.jsonl")}
    relevant: dict[str, set[str]] = {}
    with (data / "scifact" / "qrels" / f"{split}.tsv").open() as file:
        for query, document, _ in list(csv.reader(file, delimiter="\t"))[1:]:
            relevant.setdefault(query, set()).add(document)
    return [(texts[query], documents) for query, documents in relevant.items()]


def scifact_sentences(data: Path) -> list[str]:
    """Distinct titles and sentences, and then pairs of neighbouring sentences."""
    split = [
        [d["title"], *re.split(r"(?<=[.?!]) (?=[A-Z])", d["text"])] for d in scifact_corpus(data)
    ]
    pairs = (" ".join(some[i : i + 2]) for some in split for i in range(len(some) - 1))
    return list(dict.fromkeys([*(sentence for some in split for sentence in some), *pairs]))


def ndcg_at_10(found: list[str], relevant: set[str]) -> float:
    def gain(hits: list[bool]) -> float:
        return sum(hit / math.log2(rank) for rank, hit in enumerate(hits[:10], 2))

    return gain([id in relevant for id in dict.fromkeys(found)]) / gain([True] * len(relevant))


def locomo(data: Path) -> Iterator[tuple[list[dict[str, Any]], list[dict[str, Any]]]]:
    """Each conversation's messages, and its answerable questions whose evidence resolves."""
    for sample in json.loads((data / "locomo" / "locomo-first5.json").read_text()):
        chat, messages = sample["conversation"], []
        for session in (key for key in chat if re.fullmatch(r"session_\d+", key)):
            at = datetime.strptime(chat[f"{session}_date_time"], "%I:%M %p on %d %B, %Y").replace(
                tzinfo=UTC
            )
            messages += [
                {
                    "speaker": t["speaker"],
                    "content": t["text"],
                    "at": at,
                    "metadata": {"ref": t["dia_id"]},
                }
                for t in chat[session]
            ]
        refs = {message["metadata"]["ref"] for message in messages}
        yield (
            messages,
            [
                q
                for q in sample["qa"]
                if q["category"] < 5 and q["evidence"] and refs >= set(q["evidence"])
            ],
        )


def _lines(path: Path) -> list[dict[str, Any]]:
    with path.open() as file:
        return [json.loads(line) for line in file]
