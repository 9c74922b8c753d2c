"""What became of one file in a mirror, of either kind."""

import socket
from pathlib import Path

import msgspec


class Mirrored(msgspec.Struct, frozen=True):
    file: str
    status: str  # updated, unchanged, rewritten or broken; the last two were left out
    entries: int = 0  # that were new to the mirror
    rows: int = 0  # written or deleted
    diverged_at: int | None = None  # the first entry in which another copy differs from this one
    reason: str | None = None


def location_of(path: Path) -> str:
    return f"{socket.gethostname()}:{path.resolve()}"


def rewritten(file: str, head: str) -> Mirrored:
    reason = f"it no longer holds the head {head}. If that is meant, add --accept-rewritten"
    return Mirrored(file, "rewritten", reason=reason)
