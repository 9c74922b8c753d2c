"""Tools over the file itself: documents, memory, the graph and decisions."""

import msgspec

from agentdb.base.passages import GRAPH_PATH, Passage, render
from agentdb.base.text import shortened
from agentdb.journal.kinds.knowledge import Decided, DecisionEntry, DecisionFacts
from agentdb.journal.kinds.steps import DocumentFilter, Reading
from agentdb.memory.for_runs import memory_line, memory_passage, namespace_of_run, scope_of_run
from agentdb.memory.graph import Graph, Subgraph
from agentdb.memory.strategy import sentences
from agentdb.memory.tiers import DEFAULT_NAMESPACE, NewValue
from agentdb.tools.caller import CallingRun, built_in
from agentdb.tools.definition import ToolResult
from agentdb.tools.sources import Evidence

_HITS = 8
_MEMORY_CHARS = 1500
_EDGES = 60
_TASK_CHARS = 2000


@built_in(readonly=True)
def search(caller: CallingRun, query: str) -> ToolResult:
    """Search the indexed sources by keyword and meaning. Returns the best passages."""
    knowledge, setup = caller.knowledge, caller.setup
    only = setup.only or DocumentFilter()
    hits = knowledge.search(
        query,
        _HITS,
        paths=setup.scope,
        where=only.where,
        collection=only.collection,
        use_memory=setup.memory,
    )
    if not hits and knowledge.library.is_empty():
        caller.host.notice_once(
            "Nothing is indexed yet. Add --source PATH, or run `agentdb index`."
        )
        return ToolResult("Nothing was found: no source has been indexed.")
    found = [Evidence(hit.passage, hit.match, hit.entry, hit.logit) for hit in hits]
    return caller.admission().admit(query, found, None, ranked=True)


@built_in(readonly=True)
def recall(caller: CallingRun, query: str) -> ToolResult:
    """Recall facts, earlier runs, decisions and older messages of this conversation."""
    scope = scope_of_run(caller.opening)
    if not caller.opening.facts.trial:
        scope = msgspec.structs.replace(scope, tiers=[*scope.tiers, "decision"])
    hits = caller.knowledge.recall(query, _HITS, scope)
    shown = [(hit, memory_passage(hit, _MEMORY_CHARS, query)) for hit in hits]
    return ToolResult(
        "\n".join(memory_line(*pair) for pair in shown) or "Nothing is remembered about that.",
        readings=[Reading(passage.span, hit.entry) for hit, passage in shown],
    )


@built_in(atomic=True)
def remember(caller: CallingRun, text: str, key: str | None = None) -> ToolResult:
    """Store a fact for later runs. A new text for a key replaces the old one."""
    run_id, namespace = caller.opening.id, namespace_of_run(caller.opening, DEFAULT_NAMESPACE)
    value = NewValue(key, text, namespace, f"run {run_id}", run_id=run_id)
    known = caller.knowledge.journal.length()
    item = caller.knowledge.tiers.long_term.put(value)
    wrote = item.entry if item.entry > known else None  # else it was remembered already
    return ToolResult(f"Remembered as {item.id[:8]}.", wrote=wrote)


@built_in(readonly=True)
def graph(caller: CallingRun, node: str, to: str | None = None) -> ToolResult:
    """List a node's edges in the knowledge graph or, with `to`, the shortest path there."""
    whole = Graph(lambda: caller.knowledge.graph)
    with caller.knowledge.journal.vaults.left_sealed(caller.vault):
        if to:
            found = whole.path(node, to) or Subgraph([], [])
        else:
            near = whole.neighbours(node)
            found = Subgraph([whole.node(node), *near.nodes], near.edges[:_EDGES])
    if not found.edges:
        return ToolResult("No edge was found.")
    passage = Passage(GRAPH_PATH if to else "graph/neighbours", 1, sentences(found))
    return ToolResult(render(passage), reads=[edge.entry for edge in found.edges if edge.entry])


@built_in(atomic=True)
def record_decision(
    caller: CallingRun,
    decision: str,
    rationale: str = "",
    alternatives: list[str] | None = None,
    confidence: float | None = None,
) -> ToolResult:
    """Record a decision, why it was made, the options rejected, and confidence from 0 to 1."""
    run = caller.opening
    facts = DecisionFacts(confidence, run.id, run.facts.trial, private=not caller.setup.memory)
    task = shortened(run.payload.task, _TASK_CHARS)
    body = Decided(task, decision, rationale, alternatives or [], [])
    entry = caller.knowledge.decisions.put(DecisionEntry(name=run.name, facts=facts, body=body))
    return ToolResult(f"Recorded as {str(entry.id)[:8]}.", wrote=entry.seq)
