"""A PDF: each page's text, and then what is filled in or noted on it."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pypdf

from agentdb.base.text import brief
from agentdb.search.chunking import joined
from agentdb.search.formats.pdf_layout import Layout
from agentdb.search.formats.shown import Doubt, Unreadable, box

_PACKING, _LEAST_LIMIT = 100, 2_000_000  # its pages may unpack to so many times its size
_DRAWS = re.compile(rb"(/[^\s/]{1,127})\s+Do\b")
_SAY_NOTHING = ("/Link", "/Popup", "/Highlight", "/Underline")
_IS_HIDDEN, _IS_A_PASSWORD = 1 << 1, 1 << 13  # among the flags of a note, and of a field
_LIMITED = ("zlib", "lzw", "run_length", "brotli", "array_based_stream")


def read_pdf(path: Path, most_bytes: int, doubt: Doubt) -> str:
    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every flaw that it mends
    limit = min(max(_PACKING * path.stat().st_size, _LEAST_LIMIT), _PACKING * most_bytes)
    too_large = Unreadable(f"unpacked, its pages are over the limit of {limit:,} bytes")
    limits: Any = {f"{name}_maximum_output_length": min(limit, most_bytes) for name in _LIMITED}
    try:
        with pypdf.apply_configuration(**limits):
            reader, drawn = pypdf.PdfReader(path), _Drawn()
            for number, page in enumerate(reader.pages, 1):
                contents = page.get_contents()
                if (
                    drawn.add(number, page, contents.get_data() if contents is not None else b"")
                    > limit
                ):
                    raise too_large
            pages, struck = [], []
            for number, page in enumerate(reader.pages, 1):
                layout = Layout(page)
                pages.append("\n".join([layout.text, *_written_on(page, doubt)]))
                struck += [number] if layout.seems_struck else []
            form: Any = reader.root_object.get("/AcroForm")
            if form is not None and "/XFA" in form.get_object():
                doubt("its form is of the kind XFA, so values may be missing")
    except pypdf.errors.LimitReachedError:
        raise too_large from None
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("it has a password") from None
    empty = [number for number, page in enumerate(pages, 1) if not page.strip()]
    if len(empty) == len(pages):
        raise Unreadable("the PDF holds no text; it may be a scan")
    if empty:
        doubt(f"these pages hold no text, and may be scans: {', '.join(map(str, empty))}")
    if pictured := sorted(drawn.pages_with_pictures - set(empty)):
        doubt(f"pictures cannot be read, on the pages {_listed(pictured)}")
    if struck:
        doubt(f"text may be struck out, and reads as if it stood, on the pages {_listed(struck)}")
    return joined((f"page {number}", page) for number, page in enumerate(pages, 1))


def _listed(pages: list[int]) -> str:
    return brief(", ".join(map(str, pages)), 80)


class _Drawn:
    """How much the pages draw. A part counts each time, since it is read each time."""

    def __init__(self) -> None:
        self.pages_with_pictures: set[int] = set()
        self._total = 0
        self._parts: dict[int, tuple[int, bool]] = {}

    def add(self, number: int, page: Any, commands: bytes) -> int:
        size, has_a_picture = self._measured(page, commands)
        self.pages_with_pictures.update([number] if has_a_picture else [])
        self._total += size
        return self._total

    def _measured(self, holder: Any, commands: bytes) -> tuple[int, bool]:
        size, has_a_picture = len(commands), False
        parts = _inherited(_inherited(holder, "/Resources") or {}, "/XObject") or {}
        for name, count in Counter(_DRAWS.findall(commands)).items() if parts else ():
            if (part := _inherited(parts, name.decode("latin-1"))) is None:
                continue
            if id(part) not in self._parts:
                is_a_picture = part.get("/Subtype") == "/Image"
                self._parts[id(part)] = (0, is_a_picture)  # for one that draws itself
                if not is_a_picture:
                    self._parts[id(part)] = self._measured(part, part.get_data())
            own_size, is_pictured = self._parts[id(part)]
            size, has_a_picture = size + count * own_size, has_a_picture or is_pictured
        return size, has_a_picture


def _written_on(page: Any, doubt: Doubt) -> Iterator[str]:
    for note in (each.get_object() for each in _inherited(page, "/Annots") or ()):
        kind = _inherited(note, "/Subtype")
        if _has_flag(note, "/F", _IS_HIDDEN) or _has_flag(note, "/Ff", _IS_A_PASSWORD):
            doubt("its hidden fields and notes are left out")
            continue
        if kind == "/Widget":
            yield from _filled_in(note)
            continue
        if kind not in ("/Link", "/Popup") and (text := _inherited(note, "/Contents")):
            yield f"Note: {text}"
        if kind == "/StrikeOut":
            doubt(f"text on page {page.page_number + 1} is struck out, and reads as if it stood")
        elif kind not in _SAY_NOTHING and "/Contents" not in note:
            doubt(f"it has marks of the kind {str(kind)[1:]}, which cannot be read")


def _has_flag(note: Any, name: str, flag: int) -> bool:
    return isinstance(flags := _inherited(note, name), int) and bool(flags & flag)


def _filled_in(field: Any) -> Iterator[str]:
    label, value = (
        _inherited(field, "/TU") or _inherited(field, "/T") or "",
        _inherited(field, "/V"),
    )
    if _inherited(field, "/FT") == "/Btn":
        state = _inherited(field, "/AS") or value or "/Off"
        is_a_choice = "/T" not in field and state != "/Off"  # one of a group's buttons
        if is_a_choice or "/T" in field:
            yield f"{label}: {state[1:]}" if is_a_choice else box(is_ticked=state != "/Off") + label
    elif value and not isinstance(value, dict):
        options = (each.get_object() for each in _inherited(field, "/Opt") or ())
        shown = {pair[0]: pair[1] for pair in options if isinstance(pair, list)}
        chosen = value if isinstance(value, list) else [value]
        yield f"{label}: {', '.join(str(shown.get(each, each)) for each in chosen)}"


def _inherited(holder: Any, name: str) -> Any:
    """Also resolves a reference."""
    for _ in range(32):
        if name in holder:
            return holder[name]
        if "/Parent" not in holder:
            break
        holder = holder["/Parent"]
    return None
