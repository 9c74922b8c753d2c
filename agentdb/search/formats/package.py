"""What Word, Excel and PowerPoint files share: a zip of XML parts, with drawings and equations."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from lxml import etree

from agentdb.base.text import brief, counted
from agentdb.search.formats.shown import Doubt, row_of, run_together, styled, too_large

Element = Any

# Parts that say how a page looks, and are never shown themselves.
_NOT_CONTENT = re.compile(
    r"docProps/|customXml/|/theme/|/glossary/|/slide(Masters|Layouts)/|Masters/|/pivot|\.rels$"
    r"|/printerSettings/|/fonts/|vbaProject|/externalLinks/|/diagrams/(?!data)|/worksheets/"
    r"|\.vml$|/$|/\w*[Ss]tyle\w*\.xml$"
)
_AROUND_MATH = {"sub": "_", "sup": "^", "lim": "_", "den": "/", "deg": "^"}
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
            if lost := next((line for line in lines if set(_WORD.findall(line)) - known), None):
                doubt(f'its part {name} is not read, which says "{brief(lost, 40)}"')
        if files:
            named = brief(", ".join(files), 80)
            doubt(f"it has {counted(len(files), 'picture or object')} that cannot be read: {named}")


def lines_in(element: Element) -> Iterator[str]:
    """Of a slide, a shape, a chart or a diagram. What is unknown is searched for paragraphs."""
    match name_of(element):
        case "p" | "is" | "text":
            yield from filter(str.strip, run_together(_pieces_in(element)).split("\n"))
        case "tr":
            yield row_of(" ".join(lines_in(cell)) for cell in element if name_of(cell) == "tc")
        case "ser" | "series":
            name = "".join(value.text or "" for value in element.iterfind("{*}tx//{*}v"))
            for lead, kinds in (("", ("cat", "xVal")), (name, ("val", "yVal"))):
                values = [
                    v.text or "" for k in kinds for v in element.iterfind(f"{{*}}{k}//{{*}}v")
                ]
                yield from [row_of([lead, *values])] if values else []
        case "lvl":
            yield row_of(point.text or "" for point in element)
        case "cNvPr":
            yield from filter(None, [element.get("descr")])
        case _:
            for child in children_of(element):
                yield from lines_in(child)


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
            is_raised = style.get("baseline", "0")[:1] not in "0-"
            yield styled(element.findtext("{*}t") or "", struck=is_struck, raised=is_raised)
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
