"""Reasoning that a model writes into its text, where its server does not take it out."""

import re

from agentdb.wire.streams import Delta

_OPENING, _CLOSING = "<think>", "</think>"
_LONE_CLOSING = re.compile(rf"^{_CLOSING}\s*$", re.MULTILINE)


class ThoughtSplitter:
    """Tells a thought at the start of a text from the answer, however the text is cut up."""

    def __init__(self) -> None:
        self._held = ""  # it may turn out to be part of a tag
        self._place = "start"

    def feed(self, piece: str) -> list[Delta]:
        text, self._held, thought = self._held + piece, "", ""
        if self._place == "start":
            if text.lstrip().startswith(_OPENING):
                text, self._place = text.lstrip().removeprefix(_OPENING), "thought"
            elif _OPENING.startswith(text.lstrip()):
                text, self._held = "", text
            else:
                self._place = "answer"
        if self._place == "thought":
            thought, closing, text = text.partition(_CLOSING)
            if closing:
                self._place = "gap"
            elif (at := thought.rfind("<")) >= 0 and _CLOSING.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
        if self._place == "gap" and (text := text.lstrip()):
            self._place = "answer"
        return [delta for delta in (Delta("reasoning", thought), Delta("text", text)) if delta.text]

    def close(self) -> list[Delta]:
        rest = Delta("reasoning" if self._place == "thought" else "text", self._held)
        return [rest] if rest.text else []


def without_thought(text: str) -> str:
    splitter = ThoughtSplitter()
    return "".join(d.text for d in (*splitter.feed(text), *splitter.close()) if d.kind == "text")


def split_unopened_thought(text: str) -> tuple[str, str] | None:
    """The thought and the answer, where a chat template has put the opening tag in the prompt."""
    if not (closing := _LONE_CLOSING.search(text)):
        return None
    thought = text[: closing.start()]
    is_quoted = _OPENING in thought or thought.count("```") % 2
    return None if is_quoted else (thought, text[closing.end() :].lstrip())
