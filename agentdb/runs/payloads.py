"""The shapes of a run's payloads. They are part of the file format."""

from typing import Literal

from agentdb.base.passages import Passage, Span
from agentdb.base.records import Record, ToolSpec
from agentdb.providers.exchange import Reply

Mode = Literal["standard", "plan", "explore", "iterate"]
# Raise it when the order of steps changes, and keep the old order replayable. Version 1 takes a
# reply that was cut at the output cap as it is.
LOOP_VERSION = 2


class Instruction(Record, frozen=True):
    at: int  # it is given to the first model call from this step on
    text: str


class NewSetup(Record, frozen=True):
    at: int  # it replaces the run's set-up from this step on
    setup: "Setup"


class Start(Record, frozen=True):
    """The payload of the entry that begins a run."""

    task: str
    original_task: str | None = None  # of the outermost run, in a child
    conversation: str | None = None
    instructions: tuple[Instruction, ...] = ()  # a fork's, with those it inherits
    result: str | None = None  # what a fork puts in place of its first tool step's result
    correlation_id: str | None = None  # the caller's; in a child, else the outermost run's id
    aside: bool = False  # a fork whose answer is not added to the conversation
    digest: str | None = None  # in a batch: of the task's line, by which a second go finds it
    setups: tuple[NewSetup, ...] = ()  # of a fork with today's prompt, with those it inherits
    resumed_at: tuple[int, ...] = ()  # where the failed runs that a fork goes on from had failed


class Setup(Record, frozen=True):
    """Step 0: everything that the loop needs, so that a replay reads no config."""

    version: int
    prompt: str
    wording: dict[str, str]
    tools: tuple[ToolSpec, ...]
    readonly_tools: tuple[str, ...]
    sub_questions: int
    revisions: int
    memory: bool
    scope: tuple[str, ...] = ()  # `search` looks only under these paths
    handler: str | None = None  # the digest of the agent's code, if that replaces the loop
    given: tuple[str, ...] = ()  # the tools that the caller passed
    sources: str = ""  # how the prompt describes the caller's sources

    def system(self, recalled: "Recalled") -> str:
        return "\n\n".join(filter(None, (self.prompt, recalled.prompt)))


class Recalled(Record, frozen=True):
    prompt: str = ""  # follows the system prompt
    facts: tuple[Passage, ...] = ()
    history: tuple[int, ...] = ()  # the entries of the conversation's last messages


class Compaction(Record, frozen=True):
    """How a history is shortened. The numbers are positions in it."""

    at: int = 0  # its length when this was decided
    cleared: int = 0  # tool results before here are replaced by a note
    dropped: int = 0  # messages before here go, but for the task and later words of the user
    cap: int = 0  # the remaining results before `at` are cut to this many characters


class ModelOutput(Record, frozen=True):
    reply: Reply | None = None
    failure: str | None = None
    errors: tuple[str | None, ...] = ()  # one for each attempt in the entry's facts
    compaction: Compaction | None = None


class Reading(Record, frozen=True):
    """Lines that a model was shown, and the entry that holds them, if one does."""

    span: Span
    entry: int | None = None


class Scored(Record, frozen=True):
    citation: str
    relevance: float | None
    entailment: float | None
    admitted: bool


class ToolOutput(Record, frozen=True):
    text: str
    shown: int | None = None  # how many characters the model sees, if not all
    total: int | None = None  # how many there were
    readings: tuple[Reading, ...] = ()
    scores: tuple[Scored, ...] = ()


class ChildOutput(Record, frozen=True):
    run_id: str
    answer: str | None
    error: str | None = None
    readings: tuple[Reading, ...] = ()


class Plan(Record, frozen=True):
    questions: tuple[str, ...]
    calls: int  # with the next two: an estimate for carrying it out
    tokens: int
    cost_usd: float | None


class Citation(Record, frozen=True):
    source: str
    start_line: int
    end_line: int
    cited: bool  # if not, the answer cited nothing, and this is something that the run read
    verified: bool  # the run really read these lines
    entry: int | None


class Ending(Record, frozen=True):
    answer: str | None = None
    error: str | None = None
