"""What the tests of the released formats' fixtures share."""

from pathlib import Path

from support import CHECKOUT, column

FIXTURES = CHECKOUT / "fixtures"
KINDS_OF_FORMAT_1 = {
    *("run", "intent", "pause", "resume", "finding", "worklog", "outcome", "provenance", "score"),
    *("alert", "publication", "setup", "recall", "remember", "history", "model", "tool", "plan"),
    *("approval", "children", "value", "document", "memory", "message", "decision", "link"),
    *("graph", "file", "redaction_key", "end", "tombstone", "removal", "signature", "baseline"),
    *("base", "shard"),
}


def first_run(db, task):
    return column(db, "SELECT id FROM runs WHERE task = ? ORDER BY entry", task)[0]


def effects():
    """What the agents' tools and steps have done in this test."""
    log = Path("effects.log")
    return log.read_text().splitlines() if log.exists() else []
