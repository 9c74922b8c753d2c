"""Read from a run's events the likely causes of six ways in which runs disappoint."""

from collections.abc import Iterator
from itertools import combinations

import msgspec

from agentdb.base.text import brief
from agentdb.base.words import content_words
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.journal.kinds.runs import OutcomeEntry, Pause, PauseEntry, ProvenanceEntry, ResumeEntry
from agentdb.journal.kinds.steps import ChildrenEntry, ModelEntry, PlanEntry, RecallEntry, ToolEntry
from agentdb.runs.record import RunRecord, family_of, load_record

_TITLES = {
    "no_tool_use": "No tool was used",
    "early_answer": "The answer came too early",
    "exhausted": "Context or budget ran out",
    "empty_recovery": "A resume or compaction recovered nothing",
    "ignored_evidence": "The answer ignored what was found",
    "poor_sub_questions": "The sub-questions were poor",
}
_ALIKE = 0.8
_Cause = tuple[int, str, str]  # the step, the cause, and what to try


class Symptom(msgspec.Struct, frozen=True):
    symptom: str
    title: str
    step: int
    cause: str
    advice: str


def explain_run(journal: Journal, run_id: str) -> list[Symptom]:
    record = load_record(journal, run_id)
    if record.first_removed():
        raise UsageError(f"Run {run_id} cannot be explained: text of its steps has been removed.")
    diagnoses = _Diagnoses(record)
    causes = {
        "no_tool_use": diagnoses.no_tool_use(),
        "early_answer": diagnoses.early_answer(),
        "exhausted": diagnoses.exhausted(),
        "empty_recovery": diagnoses.empty_recovery(journal),
        "ignored_evidence": diagnoses.ignored_evidence(),
        "poor_sub_questions": diagnoses.poor_sub_questions(),
    }
    likeliest = ((name, next(each, None)) for name, each in causes.items())
    return [Symptom(name, _TITLES[name], *cause) for name, cause in likeliest if cause]


class _Diagnoses:
    """Each method yields the causes of its symptom, the likeliest first."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._models = record.steps_of(ModelEntry)
        self._tools = record.steps_of(ToolEntry)
        self._answered = record.status == "completed" and bool(self._models)

    def no_tool_use(self) -> Iterator[_Cause]:
        steps = self._record.steps
        if self._record.facts.program:  # its tools, if it has any, are its own affair
            return
        if not self._answered or any(
            e.status in ("ok", "replaced") and isinstance(e, ToolEntry | ChildrenEntry)
            for e in steps
        ):
            return
        for n, tool in self._tools:
            if tool.status == "denied":
                yield n, f"Its call of {tool.name} was denied.", f"Add --grant {tool.name}."
            yield (
                n,
                f"Every call failed, the first with: {brief(_result(tool), 160)}",
                "Mend the tool, or describe its arguments better.",
            )
        n, first = self._models[0]
        if not (first.payload.input and first.payload.input.tools):
            yield n, "The model was offered no tool.", "List tools in the agent's SKILL.md."
        if first.facts.attempts[-1].without_tools:
            yield n, f"{first.name} does not support tools.", "Use a model that does."
        if any(isinstance(e, RecallEntry) and e.reads for e in steps):
            yield (
                n,
                "It answered from what was recalled into its prompt.",
                "To make it look again, add --no-memory.",
            )
        yield (
            n,
            "The model had tools and chose to answer at once.",
            "Tell the agent to look first, or use a stronger model.",
        )

    def early_answer(self) -> Iterator[_Cause]:
        used = [(n, tool) for n, tool in self._tools if tool.status == "ok"]
        if not (self._answered and used):
            return
        n, last = self._tools[-1]
        if last.payload.output.shown:
            yield (
                n,
                f"The last result of {last.name} was cut, and the rest was never read.",
                "Have the tool return less at a time.",
            )
        if len(self._tools) <= 2 and all(_is_fruitless(tool) for _, tool in self._tools):
            yield (
                n,
                f"It gave up after {len(self._tools)} call(s) that found nothing useful.",
                "Check what is indexed, or tell the agent to rephrase and retry.",
            )

    def exhausted(self) -> Iterator[_Cause]:
        record, end = self._record, len(self._record.steps)
        largest = max(self._tools, key=lambda pair: len(_result(pair[1])), default=None)
        hog = (
            f" The largest result is step {largest[0]}'s: {len(_result(largest[1])):,} characters "
            f"from {largest[1].name}."
            if largest
            else ""
        )
        pause = record.last(PauseEntry)
        if record.status == "paused" and pause and pause.facts.reason == "budget":
            said = pause.body.message if pause.body else "It met its budget."
            yield (
                end,
                f"{said} It had made {len(self._models)} model call(s).{hog}",
                "Resume with a higher ceiling.",
            )
        for n, model in self._models:
            output = model.payload.output
            if model.status != "ok" and model.facts.attempts[-1].status in (
                "context",
                "too_large",
            ):
                yield (
                    n,
                    f"The prompt does not fit the window of {model.name}.{hog}",
                    "Use a model with a larger window, or shorten the task.",
                )
            if output.reply and output.reply.stop == "length":
                yield n, "The reply was cut at the output cap.", "Raise maxOutputTokens."
            if output.compaction:
                yield (
                    n,
                    f"The history outgrew the window and was compacted.{hog}",
                    "Have tools return less, or delegate parts of the task.",
                )

    def empty_recovery(self, journal: Journal) -> Iterator[_Cause]:
        record = self._record
        if (resume := record.last(ResumeEntry)) and record.status in ("paused", "failed"):
            family = (load_record(journal, id) for id in family_of(journal, record.id))
            steps = (step for member in family for step in member.steps)
            gained = any(step.seq > resume.seq and step.status == "ok" for step in steps)
            stop = record.last(OutcomeEntry) or record.last(PauseEntry)
            if stop and not gained:
                body = stop.body
                why = body.message if isinstance(body, Pause) else body.error if body else None
                yield (
                    len(record.steps),
                    f"The last resume stopped before it took a step: {brief(why, 200)}",
                    "Resume with the flags that the pause printed.",
                )
        for n, model in self._models:
            if model.payload.output.compaction:
                before = {_call(tool): m for m, tool in self._tools if m < n}
                for m, tool in self._tools:
                    if m > n and _call(tool) in before:
                        yield (
                            m,
                            f"After compaction it repeated the {tool.name} call of step "
                            f"{before[_call(tool)]}, whose result it had lost.",
                            "Use a larger window, or have the agent `remember` what it finds.",
                        )

    def ignored_evidence(self) -> Iterator[_Cause]:
        provenance = self._record.last(ProvenanceEntry)
        found = [
            (n, t) for n, t in self._tools if t.payload.output.readings and not _is_fruitless(t)
        ]
        if not (self._answered and found and provenance and provenance.body):
            return
        cited = [source for source in provenance.body.sources if source.cited]
        if not any(source.verified for source in cited):
            n, tool = found[-1]
            first = tool.payload.output.readings[0].span.source
            how = "cites only lines that it never read" if cited else "cites none of it"
            yield (
                n,
                f"{tool.name} returned {first}, and the answer {how}.",
                f"See what it was shown, with --prompt {self._models[-1][0]}.",
            )

    def poor_sub_questions(self) -> Iterator[_Cause]:
        for n, step in enumerate(self._record.steps):
            if isinstance(step, PlanEntry):
                questions, children = step.payload.input.questions, []
            elif isinstance(step, ChildrenEntry):
                questions, children = step.payload.input.tasks, step.payload.output
            else:
                continue
            advice = "Reword the task, or override the prompt .agentdb/prompts/plan.md."
            if len(questions) == 1:
                yield n, "The task was not split: there is only one.", advice
            for a, b in combinations(questions, 2):
                left, right = set(content_words(a)), set(content_words(b))
                if len(left & right) >= _ALIKE * len(left | right):
                    yield (
                        n,
                        f'Two are nearly the same: "{brief(a, 80)}" and "{brief(b, 80)}".',
                        advice,
                    )
            empty = sum(not child.readings for child in children)
            if empty * 2 > len(children):
                yield n, f"{empty} of {len(children)} led to nothing that could be cited.", advice


def _result(tool: ToolEntry) -> str:
    return tool.payload.output.text


def _call(tool: ToolEntry) -> bytes:
    return msgspec.json.encode((tool.name, tool.payload.input.arguments), order="sorted")


def _is_fruitless(tool: ToolEntry) -> bool:
    scores = tool.payload.output.scores
    rejected = bool(scores) and not any(score.admitted for score in scores)
    return (
        tool.status == "error"
        or rejected
        or _result(tool).startswith(("Nothing ", "No matches", "No files", "No edge"))
    )
