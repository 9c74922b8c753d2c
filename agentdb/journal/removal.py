"""Remove payloads on purpose, in a way that leaves the chain valid and says that it happened."""

from collections.abc import Iterable
from typing import Literal

from agentdb.journal.chain import Journal, json_list

Removal = Literal["erased", "pruned", "withheld"]


def remove_payloads(journal: Journal, seqs: Iterable[int], why: Removal) -> int:
    """Their projections go with them. The caller sees to the search caches."""
    with journal.store.transaction():
        rows = journal.store.rows(
            "DELETE FROM payloads WHERE seq IN (SELECT value FROM json_each(?)) RETURNING seq",
            (json_list(seqs),),
        )
        ranges: list[list[int]] = []
        for (seq,) in sorted(rows):
            if ranges and ranges[-1][1] == seq - 1:
                ranges[-1][1] = seq
            else:
                ranges.append([seq, seq])
        if ranges:
            journal.append("removal", status=why, facts={"count": len(rows), "ranges": ranges})
    return len(rows)
