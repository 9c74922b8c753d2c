"""The readable text of an HTML page, with each word left on its line so citations fit the file."""

import re
from html.parser import HTMLParser

_HIDDEN = {"script", "style", "template", "noscript", "svg"}
_INLINE = {
    *("a", "abbr", "b", "cite", "code", "em", "font", "i", "kbd", "mark", "q", "s", "samp"),
    *("small", "span", "strong", "sub", "sup", "time", "tt", "u", "var", "wbr"),
}


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self.title = ""
        self._line = 1
        self._inside: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _HIDDEN or tag == "title":
            self._inside.append(tag)
        if tag not in _INLINE:
            self.parts.append(" ")

    def handle_endtag(self, tag: str) -> None:
        if tag in self._inside:
            del self._inside[self._inside.index(tag) :]
        if tag not in _INLINE:
            self.parts.append(" ")

    def handle_data(self, data: str) -> None:
        if self._inside == ["title"]:
            self.title += data
        elif self._inside:
            return
        missing = max(self.getpos()[0] - self._line, 0)
        self.parts += ["\n" * missing, data]
        self._line += missing + data.count("\n")


def html_to_text(html: str) -> tuple[str, str]:
    """The page's title and its text."""
    reader = _Reader()
    reader.feed(html)
    reader.close()
    lines = "".join(reader.parts).split("\n")
    text = "\n".join(re.sub(r"[ \t\xa0]+", " ", line).strip() for line in lines)
    return " ".join(reader.title.split()), text.rstrip()
