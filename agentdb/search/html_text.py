"""The readable text of an HTML page, with each word left on its line so citations fit the file.

`html.parser` is not used: on markup that is never closed, it takes quadratic time in some versions
of Python, and gives another text in others.
"""

import re
from collections.abc import Iterator
from html import unescape
from typing import Literal, NamedTuple

from agentdb.base.text import one_line, start_of

_HIDDEN = {"script", "style", "template", "noscript", "svg"}
_INLINE = {
    *("a", "abbr", "b", "cite", "code", "em", "font", "i", "kbd", "mark", "q", "s", "samp"),
    *("small", "span", "strong", "sub", "sup", "time", "tt", "u", "var", "wbr"),
}
_TITLE_CHARS = 1000

_OPENING = re.compile(
    r"<(?:(?P<start>(?=[a-zA-Z]))|(?P<end>/)|(?P<comment>!--)|(?P<cdata>!\[CDATA\[)|(?P<other>[!?]))"
)
_VALUE = r"""=+\s*(?:"[^"]*+"|'[^']*+'|[^\s>]*)"""  # a quoted one may hold ">"
# What follows each kind of opening, up to the end of its markup.
_REST = {
    "start": re.compile(rf"(?P<name>[^\s/>]++)(?>(?:{_VALUE}|[^=/>]+|/(?!>))*)(?P<empty>/?)>"),
    "end": re.compile(r"\s*+(?P<name>[a-zA-Z][^\s/>]*+)?[^>]*+>"),
    "comment": re.compile(r".*?--\s*>", re.DOTALL),
    "cdata": re.compile(r".*?]\s*]\s*>", re.DOTALL),
    "other": re.compile(r"[^>]*+>"),
}
# In these elements, "<" opens nothing but their own end tag.
_CODE = {
    name: re.compile(rf".*?(?=</\s*{name}\s*>|\Z)", re.DOTALL | re.IGNORECASE)
    for name in ("script", "style")
}
_ENDLESS_REFERENCE = re.compile(r"&#[0-9]{100,};?")  # `unescape` raises on thousands of digits


class _Token(NamedTuple):
    kind: Literal["text", "start", "end"]
    value: str  # the text, or the tag's name
    position: int


def html_to_text(html: str) -> tuple[str, str]:
    """The page's title and its text."""
    parts: list[str] = []
    title: list[str] = []
    inside: list[str] = []  # the open elements that are hidden or a title, each name once
    html_line, text_line, counted = 1, 1, 0
    for kind, value, position in _tokens(html):
        if kind == "start" and (value in _HIDDEN or value == "title") and value not in inside:
            inside.append(value)
        elif kind == "end" and value in inside:
            del inside[inside.index(value) :]
        if kind != "text":
            parts.append("" if value in _INLINE else " ")
        elif inside in ([], ["title"]):
            text = unescape(_ENDLESS_REFERENCE.sub("\ufffd", value))
            html_line, counted = html_line + html.count("\n", counted, position), position
            missing = max(html_line - text_line, 0)
            parts += ["\n" * missing, text]
            text_line += missing + text.count("\n")
            if inside:
                title.append(text)
    lines = "".join(parts).split("\n")
    text = "\n".join(re.sub(r"[ \t\xa0]+", " ", line).strip() for line in lines)
    # The title is indexed with every chunk, and an unclosed one is the whole page. All of it is
    # in the text.
    return start_of(one_line("".join(title)), _TITLE_CHARS), text.rstrip()


def _tokens(html: str) -> Iterator[_Token]:
    """Tags and the text between them. Markup that is never closed counts as text."""
    unclosed = set()  # kinds whose end was looked for in vain, and so is not looked for again
    done = 0
    for opening in _OPENING.finditer(html):
        kind = str(opening.lastgroup)
        if opening.start() < done or kind in unclosed:
            continue
        if not (rest := _REST[kind].match(html, opening.end())):
            unclosed.add(kind)
            continue
        if done < opening.start():
            yield _Token("text", html[done : opening.start()], done)
        done = rest.end()
        name = (rest.groupdict().get("name") or "").lower()
        if kind == "start":
            yield _Token("start", name, opening.start())
        if name and (kind == "end" or rest["empty"]):
            yield _Token("end", name, opening.start())
        elif name in _CODE and (code := _CODE[name].match(html, done)):
            done = code.end()
    if done < len(html):
        yield _Token("text", html[done:], done)
