"""What differs between POSIX systems and Windows."""

import os
from collections.abc import Callable
from typing import Any

fcntl: Any
try:
    import fcntl
except ImportError:
    fcntl = None


def at_fork(**hooks: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)
