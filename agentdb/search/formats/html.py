"""The readable text of an HTML page, with each word left on its line so citations fit the file.

`html.parser` is not used: on markup that is never closed, it takes quadratic time in some versions
of Python, and gives another text in others.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import unescape
from typing import Literal, NamedTuple

from agentdb.base.text import one_line, start_of
from agentdb.search.formats.shown import LOWERED, RAISED, STRUCK, Doubt, box, numeral, run_together
from agentdb.search.table_headers import TABLE_END, rule_under

_HIDDEN = {"script", "style", "template", "noscript", "annotation", "datalist", "rp", "desc"}
_VOID = {
    "area",
    "base",
    "br",
    "col",
    "embed",
    "hr",
    "img",
    "input",
    "link",
    "meta",
    "source",
    "wbr",
}
_NOT_TEXT = {"img", "iframe", "object", "embed", "canvas", "video", "audio", "progress", "meter"}
# A start tag ends these, if they are still open.
_ENDS = {"td": {"td", "th", "p"}, "th": {"td", "th", "p"}, "tr": {"td", "th", "tr", "p"}}
_ENDS |= {"li": {"li", "p"}, "option": {"option"}, "dt": {"dt", "dd"}, "dd": {"dt", "dd"}}
_SECOND_PART = {"msup": "^", "msub": "_", "mfrac": "/", "msubsup": "_"}
_ATTRIBUTE = re.compile(r"""([^\s=/>]+)(?:\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]*)))?""")
_WIDEST = 100  # columns
_INLINE = {
    *("a", "abbr", "b", "cite", "code", "em", "font", "i", "kbd", "mark", "q", "s", "samp"),
    *(
        "small",
        "span",
        "strong",
        "sub",
        "sup",
        "del",
        "ins",
        "strike",
        "time",
        "tt",
        "u",
        "var",
        "wbr",
    ),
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
    attributes: str = ""  # of a start tag, as they are written


@dataclass
class _Element:
    name: str
    is_hidden: bool = False
    closing: str = ""  # what is written at its end
    count: int = 0  # of its items, its rows or its parts so far
    kind: str = "1"  # of a list's numbers
    column: int = 0
    covered: dict[int, int] = field(default_factory=dict)  # by column: a tall cell's last row
    is_data: bool = False  # a row with a plain cell after its first, unlike a header


def html_to_text(html: str, doubt: Doubt = lambda _: None) -> tuple[str, str]:
    """The page's title and its text."""
    page, parts, title = _Page(doubt), list[str](), list[str]()
    html_line, text_line, counted = 1, 1, 0
    for kind, value, position, attributes in _tokens(html):
        if kind == "text":
            text = "" if page.is_hidden else unescape(_ENDLESS_REFERENCE.sub("\ufffd", value))
            title += [text] if page.is_in_the_title else []
        else:
            _add_to_last_line(parts, page.ended_by(value) if kind == "start" else page.end(value))
            text = (
                page.start(value, attributes) if kind == "start" else " " * (value not in _INLINE)
            )
        if kind == "text" or text.strip():
            html_line, counted = html_line + html.count("\n", counted, position), position
            missing = max(html_line - text_line, 0)
            parts.append("\n" * missing)
            text_line += missing + text.count("\n")
        parts.append(text)
    lines = run_together(parts).split("\n")
    text = "\n".join(re.sub(r"[ \t\xa0]+", " ", line).strip() for line in lines)
    if re.search(r"\{[^{}]{0,300}line-through", html):
        doubt("its style sheet strikes out some text, which reads as if it stood")
    # The title is indexed with every chunk, and an unclosed one is the whole page. All of it is
    # in the text.
    return start_of(one_line("".join(title)), _TITLE_CHARS), text.rstrip()


def _add_to_last_line(parts: list[str], closing: str) -> None:
    """Else the bar that ends a row would seem to open a column of the next."""
    if not closing:
        return
    space: list[str] = []
    while parts and not parts[-1].strip() and len(space) < 100:
        space.append(parts.pop())
    words = (last := parts.pop() if parts else "").rstrip()
    parts += [words, closing, last[len(words) :] + "".join(reversed(space))]


class _Page:
    """The elements that are open. Each method gives what a tag shows besides its text."""

    def __init__(self, doubt: Doubt) -> None:
        self._doubt = doubt
        self._open = [_Element("")]
        self._named: dict[str, list[_Element]] = defaultdict(list)

    @property
    def is_hidden(self) -> bool:
        return self._open[-1].is_hidden

    @property
    def is_in_the_title(self) -> bool:
        return bool(self._named["title"]) and not self._named["svg"]

    def ended_by(self, name: str) -> str:
        """Call it before `start`."""
        shown = ""
        while self._open[-1].name in _ENDS.get(
            name, () if name in _INLINE or name in _VOID else ("p",)
        ):
            shown += self._close_last()
        return shown

    def start(self, name: str, written: str) -> str:
        shown = ""
        given = {
            m[1].lower(): unescape(m[2] or m[3] or m[4] or "") for m in _ATTRIBUTE.finditer(written)
        }
        style = given.get("style", "").lower().replace(" ", "")
        is_unseen = given.get("hidden", "until-found") != "until-found" or "display:none" in style
        is_unseen |= "visibility:hidden" in style
        is_unseen |= name == "title" and bool(self._named["svg"])
        element = _Element(name, self.is_hidden or is_unseen or name in _HIDDEN)
        if not element.is_hidden:
            shown += ("" if name in _INLINE else " ") + self._opening_of(element, given)
            if name in ("del", "s", "strike") or "line-through" in style:
                shown, element.closing = shown + STRUCK[0], STRUCK[1] + element.closing
        elif is_unseen and name != "title" and not self.is_hidden:
            self._doubt("its hidden parts are left out")
        if name not in _VOID:
            self._open.append(element)
            self._named[name].append(element)
        return shown

    def end(self, name: str) -> str:
        shown, count = [], len(self._named[name])
        while count and len(self._named[name]) == count:
            shown.append(self._close_last())
        return "".join(shown)

    def _close_last(self) -> str:
        self._named[(element := self._open.pop()).name].pop()
        return element.closing

    def _rule_off_a_header(self, table: _Element, row: _Element, cell: str) -> None:
        """So that the chunks of a long table can each be given it."""
        row.count += 1
        row.is_data |= cell == "td" and row.count > 1 and not self._named["thead"]
        is_a_header = row.count > 1 and not row.is_data
        struck = STRUCK[1] * (STRUCK[1] in row.closing)
        row.closing = f"{struck} |" + f" {rule_under(table.column)}" * is_a_header
        if is_a_header and TABLE_END not in table.closing:
            table.closing = f" {TABLE_END}{table.closing}"

    def _opening_of(self, element: _Element, given: dict[str, str]) -> str:
        name, parent = element.name, self._open[-1]
        if parent.name in _SECOND_PART:
            parent.count += 1
            element.closing = ")" if name == "mrow" else ""
            sign = ["", _SECOND_PART[parent.name], "^"][min(parent.count, 3) - 1]
            return sign + "(" * (name == "mrow")
        match name:
            case "sup" | "sub":
                marks = RAISED if name == "sup" else LOWERED
                element.closing = marks[1]
                return marks[0]
            case "ol" if "reversed" in given:
                self._doubt("its lists that count down are left without numbers")
                element.kind = ""
            case "msqrt":
                element.closing = ")"
                return "\u221a("
            case "ol":
                element.count, element.kind = (
                    _number(given.get("start"), 1) - 1,
                    given.get("type") or "1",
                )
            case "li" if parent.name == "ol" and parent.kind:
                parent.count = _number(given.get("value"), parent.count + 1)
                return f"{numeral(parent.count, parent.kind[0])}. "
            case "tr" | "td" | "th" if tables := self._named["table"]:
                bars = _in_a_table(tables[-1], element, given)
                if parent.name == "tr":
                    self._rule_off_a_header(tables[-1], parent, name)
                return bars
            case "input" if given.get("type", "").lower() in ("checkbox", "radio"):
                return box(is_ticked="checked" in given)
            case "input" if given.get("type", "").lower() not in ("hidden", "password"):
                return one_line(given.get("value", "")) + " "
            case "option":
                return box(is_ticked="selected" in given)
            case "img" if "alt" in given:  # an empty one says that it is only for looks
                return one_line(given["alt"]) + " "
            case _ if name in _NOT_TEXT:
                self._doubt(f"it has <{name}> elements, which cannot be read")
        return ""


def _in_a_table(table: _Element, element: _Element, given: dict[str, str]) -> str:
    """Each column has its bar, so an empty or a merged cell moves no other."""
    if element.name == "tr":
        table.count, table.column, element.closing = table.count + 1, 0, " |"
        return ""
    first = table.column
    while table.covered.get(table.column, 0) >= table.count > 0:
        table.column += 1
    bars, width = table.column - first + 1, min(max(_number(given.get("colspan"), 1), 1), _WIDEST)
    for column in range(table.column, min(table.column + width, _WIDEST)):
        table.covered[column] = table.count + _number(given.get("rowspan"), 1) - 1
    table.column, element.closing = table.column + width, " |" * (width - 1)
    return "| " * bars


def _number(text: str | None, usual: int) -> int:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else usual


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
            yield _Token("start", name, opening.start(), html[rest.end("name") : done])
        if name and (kind == "end" or rest["empty"]):
            yield _Token("end", name, opening.start())
        elif name in _CODE and (code := _CODE[name].match(html, done)):
            done = code.end()
    if done < len(html):
        yield _Token("text", html[done:], done)
