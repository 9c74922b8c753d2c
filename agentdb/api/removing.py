"""Retract, erase and prune."""

from typing import TYPE_CHECKING

from agentdb.api.base import OpenFile

if TYPE_CHECKING:
    from agentdb.removal.erasure import Erasure
    from agentdb.removal.retention import Pruning
    from agentdb.removal.retraction import Retraction


class Removing(OpenFile):
    def invalidate(self, id: str, *, by: str, reason: str) -> "Retraction":
        """Retract a run, decision, memory or document. Returns what depended on it."""
        from agentdb.removal.retraction import invalidate

        with self._writing():
            return invalidate(self._parts, id, by, reason)

    def forget(
        self,
        id: str | None = None,
        *,
        conversation: str | None = None,
        matching: str | None = None,
        dry_run: bool = False,
    ) -> "Erasure":
        """Erase something, and its copies, from the file's bytes. This cannot be undone."""
        from agentdb.removal.erasure import Selection, forget

        erasure = forget(self._parts, Selection(id, conversation, matching), dry_run=dry_run)
        self._store.checkpoint()
        return erasure

    def prune(self) -> "Pruning":
        """Apply the retention settings to traces, and remove the text of hidden memories."""
        from agentdb.removal.retention import prune_traces

        with self._writing():
            pruning = prune_traces(self._journal, self._host)
            pruning.memories = sum(tier.prune() for tier in self._parts.memory.tiers)
            self._store.write("PRAGMA incremental_vacuum")
        return pruning
