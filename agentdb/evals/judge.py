"""Ask a model for a score. Each question is a run, so it is recorded, budgeted and replayable."""

import re
from string import Template

from agentdb.agents.setup import template
from agentdb.base.text import shortened
from agentdb.host import Host

CRITERIA = {
    "faithfulness": "What share of the answer's claims does the context support?",
    "relevance": "How directly and fully does the answer address the question?",
    "context_recall": "What share of the expected answer's facts does the context hold?",
}
_CONTEXT_CHARS = 8000
_NUMBER = r"(?<![\w.,-])(\d+(?:[.,]\d+)?|\.\d+)"
_SCORE = re.compile(_NUMBER + r"\**(?: *(%)| *(?:/|out of) *(\d+(?:\.\d+)?))?", re.IGNORECASE)
_LABEL = re.compile(r"\b(?:score|rating)\b[\s\"'*]*(?:[:=]|is|of)", re.IGNORECASE)


def question_for(host: Host, metric: str, *, context: str, **texts: str) -> str:
    shown = shortened(context, _CONTEXT_CHARS) or "(none)"
    return Template(template(host, "judge_task")).safe_substitute(
        texts, metric=metric, criterion=CRITERIA[metric], context=shown
    )


def read_score(reply: str) -> float | None:
    """From 0 to 1, out of "0.8", "8/10" or "80%". None where the reply gives no one clear score."""
    if labels := list(_LABEL.finditer(reply)):
        found = list(_SCORE.finditer(reply, labels[-1].end()))[:1]
    else:
        found = list(_SCORE.finditer(reply))
        found = [match for match in found if match[2] or match[3]] or found
        first = _SCORE.match(reply.strip().lstrip("*"))
        found = [first] if first and len(found) > 1 and "." in first[1] else found
    if len(found) != 1:
        return None
    number, percent, scale = found[0].groups()
    value = float(number.replace(",", "."))
    most = 100 if percent else float(scale) if scale else 1 if value <= 1 else 10
    return round(value / most, 4) if 0 <= value <= most and most else None
