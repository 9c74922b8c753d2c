"""Every kind of entry, declared once. The names and defaults of fields are part of the format."""

from functools import cache

from agentdb.base.roles import Data
from agentdb.journal.kinds import bookkeeping, files, knowledge, runs, steps, threads
from agentdb.journal.kinds.entry import Entry, Facts, Kind, kind_of

KINDS: dict[str, type[Entry]] = {
    kind_of(value): value
    for module in (runs, steps, files, knowledge, threads, bookkeeping)
    for value in vars(module).values()
    if isinstance(value, type) and Kind in value.__bases__ and value.__module__ == module.__name__
}


def declaration_of(kind: str) -> type[Entry]:
    return KINDS.get(kind) or _undeclared(kind)


@cache
def _undeclared(kind: str) -> type[Entry]:
    """One that another program wrote. It verifies, and its whole payload counts as users' data."""

    class Undeclared(Kind[Facts, Data], frozen=True, tag=kind):
        pass

    return Undeclared
