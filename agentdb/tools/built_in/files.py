"""Tools that read and write the workspace's files."""

from itertools import islice
from pathlib import Path

from agentdb.base.files import decode_text, sniff_encoding, write_atomically
from agentdb.base.passages import Passage, render
from agentdb.documents.filters import under_paths
from agentdb.engine.live import Live
from agentdb.tools.built_in.workspace import Workspace
from agentdb.tools.definition import Tool, ToolError, tool
from agentdb.tools.sources import Found

_MAX_LISTED = 500
_MAX_MATCHES = 100
_MATCH_CHARS = 500
_GREP_SECONDS = 2.0  # for one line: a model's pattern can take exponential time


def file_tools(live: Live) -> list[Tool]:
    host, library = live.session.host, live.parts.library
    workspace = Workspace(host, live.parts.journal.store.path)

    def read_bytes(file: Path) -> bytes:
        name, limit = workspace.name(file), host.config.limits.file_bytes
        if not file.is_file():
            raise ToolError(
                f"{name} is a folder; use list_files."
                if file.is_dir()
                else f"There is no file {name}."
            )
        if file.stat().st_size > limit:
            raise ToolError(f"{name} is over the limit of {limit:,} bytes (limits.fileBytes).")
        return file.read_bytes()

    def text_of(file: Path) -> str:
        if (text := decode_text(read_bytes(file))) is None:
            raise ToolError(f"{workspace.name(file)} is binary.")
        return host.redactor.text(text)  # before any lines are picked out of a multi-line key

    def indexed(source: str) -> int | None:
        scope = live.run.setup.scope
        entries = library.current(
            ("source = ?", [source]), *([under_paths(scope)] if scope else [])
        )
        return entries[-1] if entries else None

    def read_file(path: str, start_line: int = 1, end_line: int | None = None) -> Found:
        """Read a workspace file or a source that search returned, with numbered lines."""
        try:
            file = workspace.resolve(path)
            path, text = workspace.name(file), text_of(file)
            entry = indexed(path)
        except ToolError:  # search shows indexed text wherever it came from, so this may too
            if (entry := indexed(path)) is None:
                raise
            text = library.version(entry).text
        lines, first = text.removesuffix("\n").split("\n"), max(start_line, 1)
        if not (chosen := lines[first - 1 : end_line]):
            raise ToolError(f"That range is empty: {path} has {len(lines)} lines.")
        shown = render(Passage(path, first, "\n".join(chosen)))
        if entry is None and (retracted := library.retraction_of(path)):
            entry, reason = retracted
            host.notice_once(f"The run read {path}, which was invalidated: {reason}")
            shown = f"Do not rely on this file. It was invalidated: {reason}\n{shown}"
        return Found(shown, {path: entry} if entry else {})

    def list_files(path: str = ".", glob: str | None = None) -> str:
        """List the files under a folder of the workspace, such as those that match "*.py"."""
        names = [
            workspace.name(file) for file in islice(workspace.files(path, glob), _MAX_LISTED + 1)
        ]
        if len(names) > _MAX_LISTED:
            names[-1] = "(There are more. Name a folder or a glob.)"
        return "\n".join(names) or "No files."

    def grep(pattern: str, path: str = ".", glob: str | None = None) -> Found:
        """Find the lines in the workspace's files that match a regular expression."""
        import regex

        try:
            compiled = regex.compile(pattern)
        except regex.error as error:
            raise ToolError(f"That is not a valid regular expression: {error}") from error
        matches: list[str] = []
        for file in workspace.files(path, glob):
            try:
                lines = text_of(file).split("\n")
            except (ToolError, OSError):
                continue  # binary, huge or unreadable, as grep itself would pass over
            for number, line in enumerate(lines, 1):
                if compiled.search(line, timeout=_GREP_SECONDS):
                    if len(matches) == _MAX_MATCHES:
                        return Found("\n".join([*matches, "(There are more. Narrow the search.)"]))
                    matches.append(
                        render(Passage(workspace.name(file), number, line[:_MATCH_CHARS]))
                    )
        return Found("\n".join(matches) or "No matches.")

    def write_file(path: str, content: str) -> str:
        """Create a file in the workspace, or replace all of its content."""
        file = workspace.resolve(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, content.encode())
        return f"Wrote {len(content):,} characters to {path}."

    def edit_file(path: str, old: str, new: str) -> str:
        """Replace a piece of text that occurs exactly once in a workspace file."""
        file = workspace.resolve(path)
        data = read_bytes(file)
        if (encoding := sniff_encoding(data)) is None:
            raise ToolError(f"{path} is binary.")
        text = data.decode(encoding, "surrogateescape")
        if text.count("\r\n") * 2 > text.count("\n"):  # the model was shown Unix line ends
            old, new = (part.replace("\r\n", "\n").replace("\n", "\r\n") for part in (old, new))
        if not old or text.count(old) != 1:
            raise ToolError(
                f"`old` must occur exactly once in {path}; it occurs {text.count(old)} times."
            )
        write_atomically(file, text.replace(old, new).encode(encoding, "surrogateescape"))
        return f"Edited {path}."

    return [
        tool(readonly=True)(read_file),
        tool(readonly=True)(list_files),
        tool(readonly=True)(grep),
        tool(protected=True)(write_file),
        tool(protected=True)(edit_file),
    ]
