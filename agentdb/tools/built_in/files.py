"""Tools that read and write the workspace's files."""

import difflib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from agentdb.base.files import decode_text, encoding_of, write_atomically
from agentdb.base.passages import Passage, render
from agentdb.base.records import Json
from agentdb.base.text import shortened
from agentdb.redact import PLACEHOLDER, Audience
from agentdb.redact.placeholders import fingerprint_in, is_personal, label_in, placeholders_in
from agentdb.tools.built_in.workspace import Workspace
from agentdb.tools.caller import CallingRun, built_in
from agentdb.tools.definition import ToolError, ToolResult

_MAX_LISTED = 500
_MAX_MATCHES = 100
_MATCH_CHARS = 500
_GREP_SECONDS = 2.0  # for one line: a model's pattern can take exponential time


@built_in(readonly=True, in_workspace=True)
def read_file(
    caller: CallingRun, path: str, start_line: int = 1, end_line: int | None = None
) -> ToolResult:
    """Read a workspace file or a source that search returned, with numbered lines."""
    workspace, library = Workspace(caller), caller.knowledge.library
    try:
        file = workspace.resolve_to_read(path)
        path, text = workspace.name(file), workspace.redacted_text(file)
        entry = library.latest_in_scope(path, caller.setup)
    except ToolError:  # search shows indexed text wherever it came from, so this may too
        if (entry := library.latest_in_scope(path, caller.setup)) is None:
            raise
        text = library.version(entry).text
    lines, first = text.removesuffix("\n").split("\n"), max(start_line, 1)
    if not (chosen := lines[first - 1 : end_line]):
        raise ToolError(f"That range is empty: {path} has {len(lines)} lines.")
    shown, retracted = render(Passage(path, first, "\n".join(chosen))), None
    if entry is None and (retracted := library.retraction_of(path)):
        entry, reason = retracted
        caller.host.notice_once(f"The run read {path}, which was invalidated: {reason}")
        shown = f"Do not rely on this file. It was invalidated: {reason}\n{shown}"
    entry = entry or _latest_version(caller, path)
    entries = {path: entry} if entry and library.has_text(entry, text) else {}
    return ToolResult(shown, entries, [entry] if entry else [], quotes=not retracted)


@built_in(readonly=True, in_workspace=True)
def list_files(caller: CallingRun, path: str = ".", glob: str | None = None) -> ToolResult:
    """List the files under a folder of the workspace, such as those that match "*.py"."""
    workspace = Workspace(caller)
    names = [workspace.name(file) for file in islice(workspace.files(path, glob), _MAX_LISTED + 1)]
    if len(names) > _MAX_LISTED:
        names[-1] = "(There are more. Name a folder or a glob.)"
    return ToolResult("\n".join(names) or "No files.", readings=(), quotes=not names)


@built_in(readonly=True, in_workspace=True)
def grep(caller: CallingRun, pattern: str, path: str = ".", glob: str | None = None) -> ToolResult:
    """Find the lines in the workspace's files that match a regular expression."""
    lines: list[str] = []
    entries, reads = {}, []
    for name, text, found in _matches(Workspace(caller), pattern, path, glob):
        lines += map(render, found)
        if len(lines) - len(found) < _MAX_MATCHES and (entry := _latest_version(caller, name)):
            reads.append(entry)
            if caller.knowledge.library.has_text(entry, text):
                entries[name] = entry
        if len(lines) > _MAX_MATCHES:
            lines[_MAX_MATCHES:] = ["(There are more. Narrow the search.)"]
            break
    return ToolResult("\n".join(lines) or "No matches.", entries, reads)


@built_in(protected=True, in_workspace=True, placeholders="own")
def write_file(caller: CallingRun, path: str, content: str) -> ToolResult:
    """Create a file in the workspace, or replace all of its content."""
    workspace = Workspace(caller)
    file, whole = workspace.resolve(path), content
    if placeholders_in(content):
        before = (decode_text(workspace.read(file)) or "") if file.exists() else ""
        whole = _with_values(caller, before, content)
        _require_still_hidden(caller, content, before, whole)
    with caller.changes.watching_file(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, whole.encode())
    return ToolResult(f"Wrote {len(content):,} characters to {path}.")


@built_in(protected=True, in_workspace=True, placeholders="own")
def edit_file(caller: CallingRun, path: str, old: str, new: str) -> ToolResult:
    """Replace a piece of text that occurs exactly once in a workspace file."""
    workspace = Workspace(caller)
    data = workspace.read(file := workspace.resolve(path))
    if (encoding := encoding_of(data)) is None:
        raise ToolError(f"{path} is binary.")
    text, as_written = data.decode(encoding, "surrogateescape"), new
    if placeholders_in([old, new]):
        old, new = (_with_values(caller, decode_text(data) or "", p) for p in (old, new))
    if text.count("\r\n") * 2 > text.count("\n"):  # the model was shown Unix line ends
        old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
    if not old or text.count(old) != 1:
        raise ToolError(
            f"`old` must occur exactly once in {path}; it occurs {text.count(old)} times."
        )
    edited = text.replace(old, new)
    _require_still_hidden(caller, as_written, text, edited.replace("\r\n", "\n"))
    with caller.changes.watching_file(file):
        write_atomically(file, edited.encode(encoding, "surrogateescape"))
    return ToolResult(f"Edited {path}.")


def _matches(
    workspace: Workspace, pattern: str, path: str, glob: str | None
) -> Iterator[tuple[str, str, list[Passage]]]:
    """For each file that has any: its name, its text, and the first lines that match."""
    import regex

    try:
        compiled = regex.compile(PLACEHOLDER.sub(lambda found: regex.escape(found[0]), pattern))
    except regex.error as error:
        raise ToolError(f"That is not a valid regular expression: {error}") from error
    for file in workspace.files(path, glob):
        try:
            text = workspace.redacted_text(file)
        except (ToolError, OSError):
            continue  # binary, huge or unreadable, as grep itself would pass over
        matching = (
            Passage(workspace.name(file), number, shortened(line, _MATCH_CHARS))
            for number, line in enumerate(text.split("\n"), 1)
            if compiled.search(line, timeout=_GREP_SECONDS)
        )
        if found := list(islice(matching, _MAX_MATCHES + 1)):
            yield found[0].source, text, found


def _latest_version(caller: CallingRun, file: str) -> int | None:
    """If it was ever indexed. Whoever reads the file has read that, though lines may differ."""
    find = caller.knowledge.library.every_version
    return max(find(file) or find(file, shared=True), default=None)


def _with_values(caller: CallingRun, file_text: str, text: str) -> str:
    """A model can keep a credential in its file without seeing it, but cannot move it out."""
    own = caller.vault.of_text(file_text)
    restored = caller.vault.restored(own.restored(text, Audience.PROGRAM), fit=True)
    if foreign := [found for found in placeholders_in(restored) if found not in file_text]:
        raise ToolError(f"Refused: {foreign[0]} stands for a value that is not in this file.")
    return restored


def _require_still_hidden(caller: CallingRun, as_written: str, before: str, after: str) -> None:
    """Some credentials are known only by what stands around them."""

    def found_by_the_rules(text: str) -> set[str]:
        return set(map(fingerprint_in, placeholders_in(caller.host.redactor.text(text))))

    credentials = (found for found in placeholders_in(as_written) if not is_personal(found))
    if wanted := [found for found in credentials if label_in(found) != "private-key"]:
        had = set(map(fingerprint_in, caller.vault.of_text(before).seals_for(wanted)))
        safe = found_by_the_rules(after) | (had - found_by_the_rules(before))
        if bare := [found for found in wanted if fingerprint_in(found) not in safe]:
            raise ToolError(f"Refused: {bare[0]} would no longer be recognised as a credential.")


def preview_of(caller: CallingRun, tool: str, arguments: Json) -> str | None:
    """The whole command, or the whole diff. None if the arguments say it best."""
    if tool == "shell":
        return "\n".join(f"  $ {line}" for line in arguments["command"].split("\n"))
    if tool not in ("write_file", "edit_file"):
        return None
    with suppress(ToolError, OSError):  # the tool itself will say what is wrong
        workspace = Workspace(caller)
        file = workspace.resolve(arguments["path"])
        before = workspace.redacted_text(file) if file.exists() else ""
        before, arguments = caller.vault.restored((before, arguments))
        if tool == "write_file":
            return _diff(workspace.name(file), before, arguments["content"])
        old, new = arguments["old"], arguments["new"]
        if before.count(old) == 1:
            old, new = before, before.replace(old, new)
        return _diff(workspace.name(file), old, new)
    return None


def _diff(name: str, before: str, after: str) -> str:
    old, new = (text.removesuffix("\n").split("\n") if text else [] for text in (before, after))
    lines = difflib.unified_diff(old, new, name, name, lineterm="")
    return "\n".join(lines) or f"No line of {name} changes."
