"""Put SQLite's errors into plain words, with what to do about each."""

from pathlib import Path

import apsw

from agentdb.errors import AgentDBError, InvalidFileError, StoreError, UsageError

BUSY_SECONDS = 60
_CACHE_WORDS = ("fts5", "vtable constructor", "vector")


class LostLogError(apsw.Error):
    """The file, its log or its locks were taken from under an open connection."""


def damaged_cache(path: Path) -> StoreError:
    return StoreError(
        f"The search index in {path} is damaged. Run `agentdb reindex` to rebuild it."
    )


def explain(error: apsw.Error, path: Path, readonly: bool) -> AgentDBError:
    match error:
        case LostLogError():
            return StoreError(
                f"Stopped using {path}, because {error}. Nothing more is written, so that nothing "
                "is lost unnoticed. Close every program that uses it, then run `agentdb verify`."
            )
        case apsw.NotADBError():
            return InvalidFileError(
                f"{path} is not a SQLite database. Choose another path with --db."
            )
        case apsw.CorruptError() | apsw.SQLError() if _is_of_a_cache(error):
            return damaged_cache(path)
        case apsw.CorruptError():
            return InvalidFileError(
                f"{path} is cut short or damaged ({error}). Copy it again from its source, "
                "best with `agentdb snapshot`."
            )
        case apsw.FullError() | apsw.IOError():
            cause = "is full" if isinstance(error, apsw.FullError) else "is full or failing"
            return StoreError(
                f"The disk that holds {path} {cause} ({error}). Every earlier step is safe; "
                "make room and try again."
            )
        case apsw.BusyError():
            return StoreError(
                f"Another program has kept {path} locked for {BUSY_SECONDS} seconds. "
                "End its transaction and try again."
            )
        case apsw.ReadOnlyError() | apsw.CantOpenError():
            return UsageError(
                f"Cannot {'open' if readonly else 'write to'} {path} ({error}). "
                "Check that it and its folder are writable, or work on a copy."
            )
        case apsw.ConstraintError() if "entries.step" in str(error):
            return StoreError(
                f"Another process has taken this step too. Was a lock file beside {path} removed?"
            )
        case apsw.ConnectionClosedError():
            return UsageError(f"{path} has been closed.")
    return StoreError(f"SQLite failed on {path}: {error}")


def _is_of_a_cache(error: apsw.Error) -> bool:
    """Our only virtual tables are the keyword indexes, and only the vectors go to sqlite-vec."""
    is_of_virtual_table = getattr(error, "extendedresult", 0) == apsw.SQLITE_CORRUPT_VTAB
    return is_of_virtual_table or any(word in str(error).lower() for word in _CACHE_WORDS)
