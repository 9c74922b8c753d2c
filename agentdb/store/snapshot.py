"""Write a whole, self-contained copy of a file that may be in use."""

import os
import shutil
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

import apsw

from agentdb.base.files import sync
from agentdb.errors import StoreError, UsageError
from agentdb.store.connection import Store

T = TypeVar("T")


def write_snapshot(
    store: Store,
    target: Path,
    check: Callable[[Store], T],
    edit: Callable[[Store], None] | None = None,
    *,
    copied: bool = True,
) -> T:
    """Copy to a temporary name, let `check` inspect the copy, and only then name it `target`.

    `edit` changes a private copy first or, unless `copied`, fills an empty file.
    The result has the original's permissions.
    """
    if os.path.lexists(target):
        raise UsageError(f"{target} exists, and a snapshot never overwrites. Choose another name.")
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with store.scratch(copied=copied) if edit else nullcontext(store) as source:
            if edit:
                edit(source)
            draft.touch(0o600, exist_ok=False)
            _copy(source, draft)
        with closing(Store(draft, readonly=True, notice=store.notice)) as copy:
            result = check(copy)
        if not store.in_memory:
            shutil.copymode(store.path, draft)
        sync(draft)
        draft.rename(target)
        sync(target.parent)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
    return result


def _copy(store: Store, draft: Path) -> None:
    with store.locked(aside=True) as connection:
        was_query_only = connection.pragma("query_only")
        connection.pragma("query_only", False)  # it would refuse the copy, too
        try:
            connection.execute("VACUUM INTO ?", (str(draft.absolute()),))
        except (apsw.CantOpenError, apsw.FullError, apsw.IOError) as error:
            raise StoreError(f"Cannot write the snapshot in {draft.parent}: {error}.") from error
        finally:
            connection.pragma("query_only", was_query_only)
