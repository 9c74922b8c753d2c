"""A PowerPoint file: each slide with its charts, diagrams, notes and comments."""

from collections.abc import Iterator

from agentdb.search.chunking import joined
from agentdb.search.formats.package import Element, Package, attribute, lines_in, name_of
from agentdb.search.formats.shown import Doubt

_OFF = ("0", "false")


def read_pptx(package: Package, doubt: Doubt) -> str:
    main, parts, seen = package.main, [], set[str]()
    lists = (package.part(name) for name in package.linked(main, "commentAuthors", "authors"))
    authors = {author.get("id"): author for some in lists for author in some}
    listed = package.part(main).iterfind("{*}sldIdLst/{*}sldId")
    ids = (next(v for k, v in slide.items() if k.endswith("}id")) for slide in listed)
    for number, slide in enumerate(dict.fromkeys(package.links(main)[id][1] for id in ids), 1):
        own = package.part(slide)
        lines = [*lines_in(own), *package.drawn_in(slide), *_behind(package, slide, own, seen)]
        if lines and own.get("show") in _OFF:
            lines.insert(0, "(This slide is hidden in the show.)")
        for notes in package.linked(slide, "notesSlide"):
            shapes = package.part(notes).iter("{*}sp")
            lines += (
                line for shape in shapes if not _is_a_number(shape) for line in lines_in(shape)
            )
        for comments in package.linked(slide, "comments"):
            lines += _comments_in(package.part(comments), authors)
        parts.append((f"slide {number}", "\n".join(lines)))
    empty = [str(number) for number, (_, text) in enumerate(parts, 1) if not text.strip()]
    if empty and len(empty) < len(parts):
        doubt(f"these slides hold no text: {', '.join(empty)}")
    return joined(parts)


def _behind(package: Package, name: str, part: Element, seen: set[str]) -> Iterator[str]:
    """What a slide's layout and master show on it. It is read for the first that has it."""
    for kind in ("slideLayout", "slideMaster"):
        name = next(iter(package.linked(name, kind)), "")
        if not name or name in seen or part.get("showMasterSp") in _OFF:
            return
        seen.add(name)
        for shape in (part := package.part(name)).iter("{*}sp", "{*}graphicFrame"):
            if shape.find(".//{*}ph") is None:  # a placeholder only asks for text
                yield from lines_in(shape)


def _is_a_number(shape: Element) -> bool:
    return attribute(shape.find(".//{*}ph"), "type") == "sldNum"


def _comments_in(part: Element, authors: dict[str, Element]) -> Iterator[str]:
    for comment in part.iter("{*}cm", "{*}reply"):
        author = authors.get(comment.get("authorId"))
        name, initials = attribute(author, "name") or "someone", attribute(author, "initials")
        own = (child for child in comment if name_of(child) in ("text", "txBody"))
        text = " ".join(line for child in own for line in lines_in(child))
        time = comment.get("dt") or comment.get("created")
        about = ", ".join(filter(None, (f"{name} ({initials})" if initials else name, time)))
        yield f"Comment by {about}: {text}"
