"""Write a command for a person to run."""

import shlex
from collections.abc import Mapping
from typing import Any

_FLAGS = {"grants": "--grant", "folder": "--out", "results": "--result"}


def flag_of(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def command_line(command: str, run_id: str, options: Mapping[str, Any]) -> str:
    """`options` are as Python takes them. One that is None is left out."""
    words = ["agentdb", command, run_id]
    for name, value in options.items():
        if isinstance(value, Mapping):
            words += [word for pair in value.items() for word in (flag_of(name), *pair)]
        elif value is not None:
            items = value if isinstance(value, list | tuple) else [value]
            words += [word for item in items for word in (flag_of(name), str(item))]
    return shlex.join(words)
