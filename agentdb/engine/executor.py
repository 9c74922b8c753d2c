"""Take the steps that touch the world: recall, model calls, tool calls and child runs."""

from collections.abc import Sequence
from functools import partial

from agentdb.agents.setup import LoadedAgent
from agentdb.base.shapes import Mismatch, shape_of
from agentdb.engine.control import StreamEvent
from agentdb.engine.model_step import ModelCall
from agentdb.engine.recall_step import recall_for
from agentdb.engine.run import Run, ToolRequest
from agentdb.engine.session import Session
from agentdb.engine.side_by_side import side_by_side
from agentdb.engine.steps import Done
from agentdb.engine.tool_calls import StartChild, ToolCalls
from agentdb.engine.transcript import Transcript
from agentdb.journal.kinds.steps import ReadingFacts, StepFacts, ToolEntry
from agentdb.runs.output import read_output


class LiveExecutor:
    def __init__(self, session: Session, agent: LoadedAgent, start_child: StartChild) -> None:
        self.session = session
        self._agent = agent
        self._start_child = start_child
        self._router = session.router(agent.definition.model)

    def recall(self, run: Run) -> Done:
        return recall_for(run, self._router.window)

    def ask(self, run: Run, transcript: Transcript, stream: bool) -> Done:
        streams = stream and not run.record.facts.parent_run
        # It can name other models and addresses, so it is never taken from the file.
        extra_body = (self._agent.definition.settings | self.session.settings).extra_body
        return ModelCall(self.session, self._router, run, transcript, streams, extra_body).take()

    def validate(self, run: Run, answer: str, *, streamed: bool) -> Done:
        assert run.setup.output is not None
        shape = self.session.output_for(self._agent.definition, run.setup)
        try:
            text = run.exactly(answer)
            run.output = [read_output(text, shape or shape_of(run.setup.output.schema))]
        except Mismatch as mismatch:
            if streamed and self.session.emit:
                self.session.emit(StreamEvent("retry", run.record.id))
            return Done(str(mismatch), StepFacts(), "error")
        return Done(None, StepFacts())

    def use_tool(self, run: Run, requests: Sequence[ToolRequest]) -> ToolEntry:
        return ToolCalls(self.session, self._agent, run, self._start_child).take_first(requests)

    def children(self, run: Run, tasks: Sequence[str]) -> Done:
        agent, attachments = run.record.agent, run.start.attachments
        starts = [
            partial(self._start_child, run, n, agent, t, attachments) for n, t in enumerate(tasks)
        ]
        outputs = side_by_side(starts, self.session.cancel, len(starts))
        reads = {reading.entry for child in outputs for reading in child.readings if reading.entry}
        return Done(outputs, ReadingFacts(reads=tuple(sorted(reads))))
