"""Show a streamed answer as Markdown. Each block is printed for good once it is complete."""

import re

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from agentdb.cli.output import safe

# HTML would be dropped, and an entity could spell a character that reorders the screen.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["entity", "reference", "image"])
_BETWEEN_BLOCKS = re.compile(r"\n\n(?=\S)")
_FENCE = re.compile(r"^ *(?:```|~~~)", re.MULTILINE)


class _Rendered(Markdown):
    def __init__(self, text: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(safe(text))


class MarkdownStream:
    def __init__(self) -> None:
        self._open_block = ""
        self._live = Live(
            console=Console(), transient=True, get_renderable=lambda: _Rendered(self._open_block)
        )
        self._live.start()

    def add(self, delta: str) -> None:
        text = self._open_block + delta
        ends = (match.end() for match in _BETWEEN_BLOCKS.finditer(text))
        end = max((at for at in ends if len(_FENCE.findall(text, 0, at)) % 2 == 0), default=0)
        self._open_block = text[end:]
        if end:
            self._live.console.print(_Rendered(text[:end]), "")

    def close(self) -> None:
        rest, self._open_block = self._open_block, ""
        self._live.stop()
        self._live.console.print(_Rendered(rest))
