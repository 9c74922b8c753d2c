"""Scores, and what is learned from them: a good episode is a pattern, a bad one an antipattern."""

from statistics import mean

import msgspec
from msgspec.structs import replace

from agentdb.errors import UsageError
from agentdb.journal.kinds.knowledge import MemoryEntry
from agentdb.journal.kinds.runs import Comment, OutcomeEntry, ScoreEntry, ScoreFacts
from agentdb.memory.knowledge import Knowledge
from agentdb.memory.tiers import Item, NewValue
from agentdb.observe.alerts import judge_quality
from agentdb.observe.status import totals_of
from agentdb.runs.record import load_record

_GOOD, _BAD = 0.8, 0.4
_TREND_RUNS, _STEADY = 10, 0.05


class Feedback(msgspec.Struct, frozen=True):
    run_id: str
    score: float
    learned: str | None  # pattern or antipattern


class Learning(msgspec.Struct, frozen=True):
    agent: str
    bands: dict[str, int]  # high, middle and low
    trend: str | None  # improving, steady or declining; None under two scores
    patterns: list[Item]
    antipatterns: list[Item]


def score_run(
    knowledge: Knowledge, run_id: str, score: float, source: str, comment: str | None = None
) -> Feedback:
    """A new score replaces the run's last one, and what was learned from that."""
    if not 0 <= score <= 1:
        raise UsageError(f"A score is from 0 to 1, not {score:g}.")
    journal, record = knowledge.journal, load_record(knowledge.journal, run_id)
    if (outcome := record.last(OutcomeEntry)) is None:
        raise UsageError(f"Run {run_id} is {record.status}. Only one that has ended takes a score.")
    body = Comment(knowledge.host.accept_text(comment, "comment")) if comment else None
    kind = "pattern" if score >= _GOOD else "antipattern" if score < _BAD else None
    with journal.store.transaction():
        last = journal.store.value("SELECT entry FROM scores WHERE run_id = ?", (run_id,))
        facts = ScoreFacts(score, outcome.seq)
        journal.append(ScoreEntry(run_id=run_id, name=source, ends=last, facts=facts, body=body))
        knowledge.tiers.pattern.hide(run_id, record.agent)
        episode = knowledge.tiers.episodic.peek(run_id, record.agent)
        if kind and episode:
            text = f"Feedback: {comment}\n{episode.content}" if comment else episode.content
            stored = journal.get(episode.entry, MemoryEntry)
            metadata = {"kind": kind, "score": score}
            new = NewValue(run_id, text, record.agent, episode.source, metadata, run_id=run_id)
            knowledge.tiers.pattern.put(replace(new, facts=stored.facts, seals=stored.seals))
    if not record.facts.trial:
        judge_quality(journal, knowledge.host, record, outcome.seq)
    return Feedback(run_id, score, kind if episode else None)


def learning_of(knowledge: Knowledge, agent: str) -> Learning:
    rows = knowledge.journal.store.rows(
        f"SELECT score FROM scores CROSS JOIN {totals_of(knowledge.journal)} AS t "
        "ON t.entry = outcome_entry WHERE agent = :agent ORDER BY t.entry",
        {"agent": agent, "user": knowledge.journal.user_id},
    )
    scores = [score for (score,) in rows]
    high, low = sum(s >= _GOOD for s in scores), sum(s < _BAD for s in scores)
    trend = None
    if half := min(len(scores) // 2, _TREND_RUNS):
        change = mean(scores[-half:]) - mean(scores[-2 * half : -half])
        trend = "steady" if abs(change) <= _STEADY else "improving" if change > 0 else "declining"
    items = knowledge.tiers.pattern.items(agent)
    good, bad = (
        [i for i in items if i.metadata.get("kind") == k] for k in ("pattern", "antipattern")
    )
    return Learning(
        agent, {"high": high, "middle": len(scores) - high - low, "low": low}, trend, good, bad
    )
