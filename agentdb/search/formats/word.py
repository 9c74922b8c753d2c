"""A Word file as Markdown. A note or a comment follows the paragraph that refers to it."""

import re
from collections.abc import Iterator

from agentdb.base.text import one_line
from agentdb.search.formats.numbering import Numbering
from agentdb.search.formats.package import (
    Element,
    Package,
    attribute,
    children_of,
    equation,
    name_of,
)
from agentdb.search.formats.shown import Doubt, box, run_together, styled
from agentdb.search.formats.symbols import in_font

_LIKE_MARKDOWN = re.compile(r" *(?:#|```|~~~|<|[-=+]{2})")  # would change how later lines are read
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOT_SHOWN = ("del", "moveFrom", "instrText", "pPr", "rPr", "sdtPr", "tcPr", "rt")
_BOXES = {0x2610: box(is_ticked=False), 0x2611: box(is_ticked=True), 0x2612: box(is_ticked=True)}
_WIDEST = 1000  # columns


def read_docx(package: Package, doubt: Doubt) -> str:
    document, main = _Document(package, doubt), package.main
    margins = (document.blocks_of(name) for name in package.linked(main, "header", "footer"))
    blocks = [*dict.fromkeys(b for some in margins for b in some), *document.blocks_of(main)]
    return "\n\n".join(blocks)


class _Document:
    def __init__(self, package: Package, doubt: Doubt) -> None:
        self._package, self._doubt, self._part = package, doubt, ""

        def items(kind: str) -> list[Element]:
            return [
                item for name in package.linked(package.main, kind) for item in package.part(name)
            ]

        self._styles = {attribute(style, "styleId"): style for style in items("styles")}
        self._numbering = Numbering(items("numbering"), doubt)
        kinds = ("footnote", "endnote", "comment")
        self._notes = {(k, attribute(note, "id")): note for k in kinds for note in items(f"{k}s")}
        self._counts = dict.fromkeys(kinds, 0)
        self._asides: list[str] = []  # of the block that is being read

    def blocks_of(self, part: str) -> list[str]:
        self._part, blocks = part, []
        for block in self._blocks_in(self._package.part(part)):
            blocks += [block, *self._asides]
            self._asides.clear()
        return list(filter(str.strip, [*blocks, *self._package.drawn_in(part)]))

    def _blocks_in(self, parent: Element) -> Iterator[str]:
        for element in children_of(parent):
            match name_of(element):
                case "p":
                    yield self._paragraph(element)
                case "tbl":
                    yield self._table(element)
                case "oMathPara" | "oMath":
                    yield equation(element)
                case name if name not in _NOT_SHOWN:
                    yield from self._blocks_in(element)

    def _paragraph(self, paragraph: Element) -> str:
        own = paragraph.find("{*}pPr")
        styles = self._styles_from(None if own is None else own.find("{*}pStyle"))
        layers = [own, *(style.find("{*}pPr") for style in styles)]
        text = run_together(self._pieces_in(paragraph, styles)).translate(_BOXES).strip()
        list_id, level = (
            attribute(_first(layers, f"{{*}}numPr/{{*}}{n}")) for n in ("numId", "ilvl")
        )
        label = self._numbering.next_label(
            list_id, level, [attribute(s, "styleId") for s in styles]
        )
        names = (attribute(style.find("{*}name")) or "" for style in styles)
        titles = (re.fullmatch(r"title|heading ([1-9])", name.lower()) for name in names)
        outline = attribute(_first(layers, "{*}outlineLvl")) or "9"
        depth = next((int(title[1] or 1) for title in titles if title), (int(outline) + 1) % 10)
        if not text:
            return ""
        if depth:
            return one_line(f"{'#' * min(depth, 6)} {label} {text}")
        lines = (f"\\{line}" if _LIKE_MARKDOWN.match(line) else line for line in text.split("\n"))
        return " ".join(filter(None, (label, "\n".join(lines))))

    def _table(self, table: Element) -> str:
        """The places that merged cells cover stay empty, so each value is under its own header."""
        lines = []
        for row in _nearest(table, "tr"):
            if row.find("{*}trPr/{*}del") is not None:
                continue
            cells = [""] * _count(row.find("{*}trPr/{*}gridBefore"), 0)
            for cell in _nearest(row, "tc"):
                cells.append(one_line(" ".join(self._blocks_in(cell))))
                cells += [""] * (_count(cell.find("{*}tcPr/{*}gridSpan"), 1) - 1)
            lines.append("|" + "".join(f" {cell} |" if cell else " |" for cell in cells))
        return "\n".join([*lines[:1], "|---|", *lines[1:]] if lines[1:] else lines)

    def _pieces_in(self, parent: Element, styles: list[Element]) -> Iterator[str]:
        """What is unknown is searched for text."""
        for element in children_of(parent):
            match name := name_of(element):
                case "t":
                    yield element.text or ""
                case "r":
                    yield self._run(element, styles)
                case "oMath":
                    yield equation(element)
                case "hyperlink":
                    yield self._link(element, run_together(self._pieces_in(element, styles)))
                case "txbxContent":
                    self._asides += list(self._blocks_in(element))
                case "docPr":
                    self._asides += filter(None, [element.get("descr")])
                case "footnoteReference" | "endnoteReference" | "commentReference":
                    yield self._mark_of_note(name.removesuffix("Reference"), element)
                case "checkBox":
                    state = _first([element], "{*}checked", "{*}default")
                    yield box(is_ticked=_is_on(state))
                case "ddList":
                    chosen = element.findall("{*}listEntry")[_count(element.find("{*}result"), 0) :]
                    yield "".join(attribute(entry) or "" for entry in chosen[:1])
                case "sym":
                    sign = chr(int(attribute(element, "char") or "FFFD", 16))
                    yield in_font(sign, attribute(element, "font"))
                case "textpath":  # a watermark, or other lettering
                    self._asides += filter(None, [element.get("string")])
                case _ if name in _SIGNS:
                    yield _SIGNS[name]
                case _ if name not in _NOT_SHOWN:
                    yield from self._pieces_in(element, styles)

    def _run(self, run: Element, styles: list[Element]) -> str:
        own = run.find("{*}rPr")
        inherited = [*self._styles_from(None if own is None else own.find("{*}rStyle")), *styles]
        layers = [own, *(style.find("{*}rPr") for style in inherited)]
        if _is_on(_first(layers, "{*}vanish")):
            self._doubt("its hidden text is left out")
            return ""
        text = "".join(self._pieces_in(run, styles))
        if run.find("{*}t") is not None:
            text = in_font(text, attribute(_first(layers, "{*}rFonts"), "ascii"))
        is_struck = any(_is_on(_first(layers, f"{{*}}{name}")) for name in ("strike", "dstrike"))
        height = None if text.startswith("[^") else attribute(_first(layers, "{*}vertAlign"))
        is_raised, is_lowered = height == "superscript", height == "subscript"
        return styled(text, struck=is_struck, raised=is_raised, lowered=is_lowered)

    def _link(self, link: Element, text: str) -> str:
        _, address = self._package.links(self._part).get(attribute(link, "id") or "", ("", ""))
        return f"[{text}]({address})" if text and address and text not in address else text

    def _mark_of_note(self, kind: str, reference: Element) -> str:
        if (note := self._notes.pop((kind, attribute(reference, "id")), None)) is None:
            return ""
        self._counts[kind] += 1
        mark = f"[^{'e' * (kind == 'endnote')}{self._counts[kind]}]"
        lead = f"Comment by {attribute(note, 'author') or 'someone'}" if kind == "comment" else mark
        self._asides.append(f"{lead}: {' '.join(list(self._blocks_in(note)))}")
        return "" if kind == "comment" else mark

    def _styles_from(self, reference: Element | None) -> list[Element]:
        """That one, the one that it is based on, and so on."""
        styles: list[Element] = []
        while (
            reference is not None and (style := self._styles.get(attribute(reference))) is not None
        ):
            if style in styles:
                break
            styles.append(style)
            reference = style.find("{*}basedOn")
        return styles


def _first(layers: list[Element | None], *paths: str) -> Element | None:
    found = (layer.find(path) for layer in layers if layer is not None for path in paths)
    return next((element for element in found if element is not None), None)


def _nearest(parent: Element, name: str) -> Iterator[Element]:
    for child in parent:
        yield from [child] if name_of(child) == name else _nearest(child, name)


def _is_on(switch: Element | None) -> bool:
    return switch is not None and attribute(switch) not in ("0", "false", "off")


def _count(element: Element | None, usual: int) -> int:
    return min(int(attribute(element) or usual), _WIDEST)
