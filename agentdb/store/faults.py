"""Put SQLite's errors into plain words, with what to do about each."""

from pathlib import Path

import apsw

from agentdb.errors import AgentDBError, InvalidFileError, StoreError, UsageError

BUSY_SECONDS = 60


def explain(error: apsw.Error, path: Path, readonly: bool) -> AgentDBError:
    match error:
        case apsw.NotADBError():
            return InvalidFileError(
                f"{path} is not a SQLite database. Choose another path with --db."
            )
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
        case apsw.ConnectionClosedError():
            return UsageError(f"{path} has been closed.")
    return StoreError(f"SQLite failed on {path}: {error}")
