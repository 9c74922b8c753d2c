"""Fetch a model's files from the Hugging Face hub, with progress."""

import io
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from agentdb.errors import ModelUnavailableError
from agentdb.host.listener import Listener


def download(name: str, patterns: list[str], listener: Listener) -> Path:
    """The folder that holds those of the model's files that match `patterns`."""
    label, seen = f"Downloading {name} (MB)", 0

    class Progress(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts_bytes = options.get("unit") == "B"
            super().__init__(*args, **{**options, "file": io.StringIO(), "disable": False})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            nonlocal seen
            super().update(n)
            done, total = int(self.n / 1e6), int((self.total or 0) / 1e6)
            if self.counts_bytes and seen < done < total:
                seen = done
                listener.progress(label, done, total)

    # Asking for weights that a model does not have is no cause for a warning.
    logger = logging.getLogger("huggingface_hub._snapshot_download")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Progress))
    except Exception as error:  # the hub's client passes on its HTTP library's exceptions
        reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        raise ModelUnavailableError(
            f"{name} is no folder here, and could not be downloaded ({reason})"
        ) from error
    finally:
        logger.setLevel(level)
        if seen:
            listener.progress(label, seen, seen)
