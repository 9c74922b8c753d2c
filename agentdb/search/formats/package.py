"""What Word, Excel and PowerPoint files share: a zip of XML parts, with drawings and equations."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from agentdb.base.text import brief
from agentdb.search.formats.charts import rows_of_series
from agentdb.search.formats.shown import Doubt, numeral, row_of, run_together, styled, too_large
from agentdb.search.formats.symbols import in_font

Element = Any

# Parts that say how a page looks, and are never shown themselves.
_NOT_CONTENT = re.compile(
    r"docProps/|customXml/|/theme/|/glossary/|/slide(Masters|Layouts)/|Masters/|/pivot|\.rels$"
    r"|/printerSettings/|/fonts/|vbaProject|/externalLinks/|/diagrams/(?!data)|/worksheets/"
    r"|\.vml$|/$|/\w*[Ss]tyle\w*\.xml$"
)
_AROUND_MATH = {"sub": "_", "sup": "^", "lim": "_", "den": "/", "deg": "^"}
_NUMERALS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_WORD = re.compile(r"\w+")
_PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element | None, name: str = "val") -> str | None:
    """In whichever namespace."""
    pairs = () if element is None else element.attrib.items()
    return next((str(value) for key, value in pairs if key.rpartition("}")[2] == name), None)


def children_of(element: Element) -> list[Element]:
    """Of content that is there in several forms, only the first counts."""
    return list(element[:1] if name_of(element) == "AlternateContent" else element)


class Package:
    def __init__(self, archive: zipfile.ZipFile, most_bytes: int) -> None:
        """Raises for one that unpacks to more, before any of it is read."""
        self.archive, self.names = archive, set(archive.namelist())
        parts = (m for m in archive.infolist() if not re.search("/(media|embeddings)/", m.filename))
        if sum(member.file_size for member in parts) > most_bytes:
            raise too_large(most_bytes)
        self._most_bytes = most_bytes
        self._links: dict[str, dict[str, tuple[str, str]]] = {}
        self._read: set[str] = set()

    def part(self, name: str) -> Element:
        """An empty one, if there is none of that name."""
        if name not in self.names:
            return etree.Element("missing")
        if self.archive.getinfo(name).file_size > self._most_bytes:
            raise too_large(self._most_bytes)
        self._read.add(name)
        return etree.fromstring(self.archive.read(name), _PARSER)

    def links(self, part: str) -> dict[str, tuple[str, str]]:
        """By id: the kind of each part or address that it refers to, and its name."""
        if part not in self._links:
            folder, file = posixpath.split(part)
            found = self._links[part] = {}
            for link in self.part(posixpath.join(folder, "_rels", f"{file}.rels")):
                target = link.get("Target", "")
                if link.get("TargetMode") != "External":
                    target = posixpath.normpath(posixpath.join(folder, target)).lstrip("/")
                found[link.get("Id")] = (link.get("Type", "").rpartition("/")[2], target)
        return self._links[part]

    def linked(self, part: str, *kinds: str) -> list[str]:
        return list(dict.fromkeys(t for kind, t in self.links(part).values() if kind in kinds))

    @property
    def main(self) -> str:
        return self.linked("", "officeDocument")[0]

    def drawn_in(self, part: str) -> list[str]:
        """The lines of the charts and diagrams that a part refers to."""
        names = self.linked(part, "chart", "chartEx", "diagramData")
        # A chart has the values that it shows, so the workbook behind it is not missed.
        self._read.update(book for name in names for book in self.linked(name, "package"))
        return [
            line for name in names if name not in self._read for line in lines_in(self.part(name))
        ]

    def name_what_is_missing(self, text: str, doubt: Doubt) -> None:
        """Whatever part no reader has opened, or any file that is no XML."""
        known, files = set(_WORD.findall(text)), []
        for name in sorted(self.names - self._read):
            if _NOT_CONTENT.search(name):
                continue
            if not name.endswith(".xml"):
                files.append(posixpath.basename(name))
                continue
            lines = ("".join(e.itertext()) for e in self.part(name).iter("{*}t", "{*}text"))
            if any(set(_WORD.findall(line)) - known for line in lines):
                doubt(f"the text of its part {name} is not read")  # a quote would not be redacted
        if files:
            doubt(f"its pictures or objects cannot be read: {brief(', '.join(files), 80)}")


def lines_in(element: Element) -> Iterator[str]:
    """Of a slide, a shape, a chart or a diagram. What is unknown is searched for paragraphs."""
    match name_of(element):
        case "p" | "is" | "text":
            yield from filter(str.strip, run_together(_pieces_in(element)).split("\n"))
        case "tr":
            yield row_of(" ".join(lines_in(cell)) for cell in element if name_of(cell) == "tc")
        case "ser" | "series":
            yield from rows_of_series(element)
        case "txBody":
            yield from _numbered(element)
        case "lvl":
            yield row_of(point.text or "" for point in element)
        case "cNvPr":
            yield from filter(None, [element.get("descr")])
        case _:
            for child in children_of(element):
                yield from lines_in(child)


def _numbered(body: Element) -> Iterator[str]:
    """The lines of a text box, with the numbers of its lists."""
    counts: dict[int, int] = {}  # by level
    for paragraph in body.iterfind("{*}p"):
        if not (lines := list(lines_in(paragraph))):
            continue
        level = int(attribute(paragraph.find("{*}pPr"), "lvl") or 0)
        rule = paragraph.find("{*}pPr/{*}buAutoNum")
        counts = {n: count for n, count in counts.items() if n < level + (rule is not None)}
        if rule is not None:
            counts[level] = counts.get(level, int(rule.get("startAt", 1)) - 1) + 1
            kind = rule.get("type", "")
            label = numeral(counts[level], _NUMERALS.get(kind[:7], "1"))
            lines[0] = (
                f"{'(' * ('Both' in kind)}{label}{')' if 'Paren' in kind else '.'} {lines[0]}"
            )
        yield from lines


def _pieces_in(element: Element) -> Iterator[str]:
    match name_of(element):
        case "t":
            yield element.text or ""
        case "br":
            yield "\n"
        case "oMath":
            yield equation(element)
        case "r" if (style := element.find("{*}rPr")) is not None:
            is_struck = style.get("strike", "noStrike") != "noStrike"
            height, text = style.get("baseline", "0")[:1], element.findtext("{*}t") or ""
            font, signs = (attribute(style.find(f"{{*}}{n}"), "typeface") for n in ("latin", "sym"))
            text = "".join(in_font(s, signs if s >= "\uf000" and signs else font) for s in text)
            yield styled(text, struck=is_struck, raised=height not in "0-", lowered=height == "-")
        case name:
            yield (element.text or "") if name == "text" else ""
            for child in children_of(element):
                yield from _pieces_in(child)


def equation(element: Element) -> str:
    """On one line, as in x=(a+b)/2. What is unknown gives its symbols in order."""
    name, style = name_of(element), element.find(f"{{*}}{name_of(element)}Pr")

    def sign(field: str, usual: str) -> str:
        given = attribute(None if style is None else style.find(f"{{*}}{field}"))
        return usual if given is None else given

    if name == "t":
        return str(element.text or "")
    if name.endswith("Pr") or name == "del":
        return ""
    parts = list(map(equation, children_of(element)))
    if name == "d":
        return (
            sign("begChr", "(")
            + sign("sepChr", "|").join(filter(None, parts))
            + sign("endChr", ")")
        )
    text = {"m": "; ", "mr": ", ", "eqArr": "; "}.get(name, "").join(filter(None, parts))
    above = name_of(element.getparent())
    if name in _AROUND_MATH or name == "num" or (name == "e" and above in ("rad", "nary", "func")):
        text = text.strip()
        is_bare = len(text) < 2 or text.isdigit() or re.fullmatch(r"\([^()]*\)", text)
        lead = _AROUND_MATH.get(name, " " if name == "e" else "")
        return text and lead + (text if is_bare else f"({text})")
    lead = {"nary": sign("chr", "\u222b"), "rad": "\u221a"}.get(name, "")
    trail = {"acc": sign("chr", "\u0302"), "bar": "\u0305"}.get(name, "")
    is_apart = name in ("f", "sSup", "sSub", "sSubSup", "nary", "func", "rad", "limLow", "limUpp")
    return f"{' ' * (name == 'func')}{lead}{text}{trail}{' ' * is_apart}"
