"""Grants that are narrowed, as in `shell:git status` or `edit_file:src`."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from agentdb.base.records import Json
from agentdb.errors import UsageError

NARROWABLE = ("shell", "write_file", "edit_file", "fetch_url")

# Words that a shell passes on as they stand: nothing is substituted, redirected or escaped.
_PLAIN_WORD = r"""(?:[\w./:=@%+,*?~^-]|'[^'\n]*'|"[^"$`\\\n!]*")"""
if os.name == "nt":  # cmd.exe knows no single quotes, and gives % and ^ a meaning
    _PLAIN_WORD = r"""(?:[\w./\\:=@+,*?~-]|"[^"%\n!]*")"""
_COMMAND = re.compile(
    rf"[ \t]*((?:(?! 2>&1)(?:{_PLAIN_WORD}|[ \t]))++)(?: 2>&1[ \t]*)?(&&|\|\||[;|]|\Z)"
)


def check_grant(grant: str) -> None:
    tool, colon, scope = grant.partition(":")
    if colon and tool not in NARROWABLE:
        raise UsageError(f'"{grant}": only {", ".join(NARROWABLE)} can be narrowed with a colon.')
    if colon and not (scope.strip() and (tool != "shell" or len(_commands_in(scope)) == 1)):
        raise UsageError(f'"{grant}" needs a path, an address or the start of one command.')


def is_within(tool: str, arguments: Json, scopes: Iterable[str], root: Path) -> bool:
    if tool == "shell":
        prefixes = [words for scope in scopes for words in _commands_in(scope)[:1]]
        commands = _commands_in(str(arguments.get("command", "")))
        return bool(commands) and all(
            any(words[: len(prefix)] == prefix for prefix in prefixes) for words in commands
        )
    if tool == "fetch_url":
        return any(_is_under_url(str(arguments.get("url")), scope) for scope in scopes)
    if not isinstance(path := arguments.get("path"), str) or "\0" in path:
        return False
    real = Path(os.path.realpath(root / path))  # so no link leads out
    return any(real.is_relative_to(os.path.realpath(root / scope)) for scope in scopes)


def _commands_in(line: str) -> list[list[str]]:
    """The words of each command in a chain. None at all if it has anything else."""
    commands, at, line = [], 0, line.strip()
    while at < len(line):
        if not (match := _COMMAND.match(line, at)) or not match[1].strip():
            return []
        commands.append(shlex.split(match[1], posix=os.name != "nt"))
        at = match.end()
    return commands


def _is_under_url(url: str, scope: str) -> bool:
    try:
        given, allowed = urlsplit(url), urlsplit(scope if "://" in scope else f"https://{scope}")
    except ValueError:
        return False
    parts, first = unquote(given.path).split("/"), allowed.path.rstrip("/").split("/")
    return given[:2] == allowed[:2] and parts[: len(first)] == first and ".." not in parts
