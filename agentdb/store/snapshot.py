"""Write a whole, self-contained copy of a file that may be in use."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import apsw

from agentdb.errors import StoreError, UsageError
from agentdb.store.connection import Store

T = TypeVar("T")


def write_snapshot(store: Store, target: Path, check: Callable[[Store], T]) -> T:
    """Copy to a temporary name, let `check` inspect the copy, and only then name it `target`."""
    if os.path.lexists(target):
        raise UsageError(f"{target} exists, and a snapshot never overwrites. Choose another name.")
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _copy(store, draft)
        copy = Store(draft, readonly=True, notice=lambda _: None)
        try:
            result = check(copy)
        finally:
            copy.close()
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.rename(target)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        if draft.exists():
            draft.unlink()
    return result


def _copy(store: Store, draft: Path) -> None:
    with store.locked() as connection:
        connection.pragma("query_only", False)  # it would refuse the copy, too
        try:
            connection.execute("VACUUM INTO ?", (str(draft.absolute()),))
        except (apsw.CantOpenError, apsw.FullError, apsw.IOError) as error:
            raise StoreError(f"Cannot write the snapshot in {draft.parent}: {error}.") from error
        finally:
            connection.pragma("query_only", store.readonly)
