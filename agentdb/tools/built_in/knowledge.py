"""Tools over the file itself: documents, memory, the graph and decisions."""

from dataclasses import replace

from agentdb.base.passages import GRAPH_PATH, Passage, render
from agentdb.engine.live import Live
from agentdb.engine.recall_step import memory_line, memory_passage
from agentdb.memory.graph_types import Subgraph
from agentdb.memory.recall import Scope, recall
from agentdb.memory.strategy import sentences
from agentdb.memory.tiers import DEFAULT_NAMESPACE
from agentdb.runs.payloads import Reading
from agentdb.tools.definition import Tool, tool
from agentdb.tools.sources import Evidence, Found

_HITS = 8
_MEMORY_CHARS = 1500
_EDGES = 60


def knowledge_tools(live: Live) -> list[Tool]:
    parts = live.parts

    def search(query: str) -> Found:
        """Search the indexed sources by keyword and meaning. Returns the best passages."""
        run = live.run
        hits = parts.search(query, _HITS, paths=run.setup.scope, use_memory=run.setup.memory)
        if not hits and not parts.library.current(limit=1):
            parts.host.notice_once(
                "Nothing is indexed yet. Add --source PATH, or run `agentdb index`."
            )
            return Found("Nothing was found: no source has been indexed.")
        found = [Evidence(hit.passage, hit.match, hit.entry, hit.logit) for hit in hits]
        return live.admission(run).admit(query, found, None, ranked=True)

    def recall_memory(query: str) -> Found:
        """Recall facts, earlier runs, decisions and older messages of this conversation."""
        parts.shelf.index.embed_pending()
        own, precedents = live.scope(live.run), [] if live.run.record.is_trial else ["decision"]
        scope = Scope([*own.tiers, *precedents], own.namespaces, own.before, for_run=True)
        hits = recall(parts.shelf, query, _HITS, scope)
        shown = [(hit, memory_passage(hit, _MEMORY_CHARS)) for hit in hits]
        return Found(
            "\n".join(memory_line(*pair) for pair in shown) or "Nothing is remembered about that.",
            readings=[Reading(passage.span, hit.entry) for hit, passage in shown],
        )

    def remember(text: str, key: str | None = None) -> Found:
        """Store a fact for later runs. A new text for a key replaces the old one."""
        run_id = live.run.record.id
        item = parts.memory.long_term._put(
            key, text, live.namespace(DEFAULT_NAMESPACE), source=f"run {run_id}", run_id=run_id
        )
        return Found(f"Remembered as {item.id[:8]}.", wrote=item.entry)

    def graph(node: str, to: str | None = None) -> Found:
        """List a node's edges in the knowledge graph or, with `to`, the shortest path there."""
        if to:
            found = parts.graph.path(node, to) or Subgraph([], [])
        else:
            near = parts.graph.neighbours(node)
            found = Subgraph([parts.graph.node(node), *near.nodes], near.edges[:_EDGES])
        if not found.edges:
            return Found("No edge was found.")
        passage = Passage(GRAPH_PATH if to else "graph/neighbours", 1, sentences(found))
        return Found(render(passage), reads=[edge.entry for edge in found.edges if edge.entry])

    def record_decision(
        decision: str,
        rationale: str = "",
        alternatives: list[str] | None = None,
        confidence: float | None = None,
    ) -> Found:
        """Record a decision, why it was made, the options rejected, and confidence from 0 to 1."""
        run = live.run
        fields = {
            "rationale": rationale,
            "alternatives": alternatives or [],
            "outcome": None,
            "tags": [],
        }
        marks = {"trial": run.record.is_trial, "private": not run.setup.memory}
        entry = parts.decisions._put(
            run.start.task[:2000],
            decision,
            fields,
            confidence,
            name=run.record.agent,
            facts={"during": run.record.id} | {name: True for name in marks if marks[name]},
        )
        return Found(f"Recorded as {str(entry.id)[:8]}.", wrote=entry.seq)

    return [
        tool(readonly=True)(search),
        tool(name="recall", readonly=True)(recall_memory),
        replace(tool(remember), atomic=True),
        tool(readonly=True)(graph),
        replace(tool(record_decision), atomic=True),
    ]
