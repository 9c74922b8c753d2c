"""The numbers that Word puts before clauses and headings. The file has only the rules for them."""

import re
from collections.abc import Sequence

from agentdb.search.formats.package import Element, attribute, name_of
from agentdb.search.formats.shown import Doubt, numeral

_KINDS = {"decimal": "1", "lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i"}
_KINDS |= {"upperRoman": "I"}
_LEVELS = 9


class Numbering:
    def __init__(self, rules: list[Element], doubt: Doubt) -> None:
        self._doubt = doubt
        self._lists = {attribute(rule, "numId"): rule for rule in rules if name_of(rule) == "num"}
        self._schemes = {
            attribute(rule, "abstractNumId"): rule
            for rule in rules
            if name_of(rule) == "abstractNum"
        }
        self._by_style = {attribute(s.find("{*}styleLink")): s for s in self._schemes.values()}
        self._counts: dict[Element, dict[int, int]] = {}  # lists of one scheme count together
        self._has_begun: set[tuple[str | None, int]] = set()

    def next_label(self, id: str | None, level: str | None, styles: Sequence[str | None]) -> str:
        """Call it for each paragraph, in order. It is empty for one that is in no list."""
        if id is None or (own := self._lists.get(id)) is None:
            return ""
        if (scheme := self._schemes.get(attribute(own.find("{*}abstractNumId")))) is None:
            return ""
        if style := attribute(scheme.find("{*}numStyleLink")):
            scheme = self._by_style.get(style, scheme)
        rules = [*scheme.iterfind("{*}lvl"), *own.iterfind("{*}lvlOverride/{*}lvl")]
        levels = {int(attribute(rule, "ilvl") or 0): rule for rule in rules}
        of_its_style = (n for n, rule in levels.items() if _setting(rule, "pStyle") in styles)
        at = int(level) if level else next(of_its_style, 0)
        if at not in levels or at >= _LEVELS:
            return ""
        counts = self._counts.setdefault(scheme, {})
        for above in range(at):
            counts.setdefault(above, _start_of(levels.get(above)))
        counts[at] = counts[at] + 1 if at in counts else _start_of(levels[at])
        for override in own.iterfind("{*}lvlOverride") if (id, at) not in self._has_begun else ():
            if attribute(override, "ilvl") == str(at) and (
                start := _setting(override, "startOverride")
            ):
                counts[at] = int(start)
        self._has_begun.add((id, at))
        for below in range(at + 1, _LEVELS):
            counts.pop(below, None)
        return self._label(levels, at, counts)

    def _label(self, levels: dict[int, Element], at: int, counts: dict[int, int]) -> str:
        if _setting(levels[at], "numFmt") == "bullet":
            return "-"

        def written(place: re.Match[str]) -> str:
            level = int(place[1]) - 1
            count, kind = counts.get(level, 1), _setting(levels.get(level), "numFmt") or "decimal"
            if kind in ("none", "decimalZero"):
                return "" if kind == "none" else f"{count:02}"
            if kind not in _KINDS:
                self._doubt(f"its numbers of the kind {kind} stand as digits")
            is_legal = levels[at].find("{*}isLgl") is not None
            return numeral(count, "1" if is_legal else _KINDS.get(kind, "1"))

        return re.sub(r"%([1-9])", written, (_setting(levels[at], "lvlText") or "")[:100])


def _setting(rule: Element | None, name: str) -> str | None:
    return None if rule is None else attribute(rule.find(f"{{*}}{name}"))


def _start_of(rule: Element | None) -> int:
    return int(_setting(rule, "start") or 1)
