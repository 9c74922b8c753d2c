"""The steps of a run. Each has an `input`, which a replay compares, and an `output`."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from agentdb.base.passages import Passage, Span
from agentdb.base.records import (
    Attached,
    Attempt,
    Completion,
    Json,
    Message,
    Record,
    ToolSpec,
    Usage,
    sum_costs,
)
from agentdb.base.roles import (
    Data,
    DataObject,
    Name,
    Needed,
    Ours,
    Quoted,
    Reference,
    Role,
    Text,
    unless,
)
from agentdb.host.settings import Ceilings, Settings
from agentdb.journal.kinds.entry import Facts, Kind
from agentdb.journal.kinds.knowledge import Recollection


class StepFacts(Facts, frozen=True):
    stage: Ours | None = None
    duration_ms: int | None = None


class ReadingFacts(StepFacts, frozen=True):
    reads: tuple[Reference, ...] = ()


class SettingsFacts(StepFacts, frozen=True):
    """For the audit trail only. Nothing reads authority back from it."""

    primary: tuple[Name, ...] = ()  # the provider and the model
    budget: Ceilings | None = None
    reads: tuple[Reference, ...] = ()  # by a function that gave the instructions
    named: tuple[Ours, ...] = ()  # "provider" and "model", if the caller chose them


class Output(Record, frozen=True):
    """The form that an answer must have."""

    schema: Annotated[Json, Role.SCHEMA]
    retries: int
    given: bool = False  # by the run's caller, and not by its agent
    is_type: bool = False  # what the caller gave was a type, and no mere schema


class DocumentFilter(Record, frozen=True):
    where: DataObject = {}  # noqa: RUF012
    collection: Text | None = None


class UsersParts(Record, frozen=True):
    """Which parts of a set-up are users' text. The rest is agentdb's own wording."""

    lines: tuple[tuple[int, int], ...] = ()  # of the prompt, from 0: the first and last of ranges
    wording: tuple[Ours, ...] = ()
    tools: tuple[Ours, ...] = ()


class Setup(Record, frozen=True):
    """Everything that the loop needs, so that a replay reads no config."""

    version: int  # of the loop
    prompt: Text
    wording: dict[str, Text]
    tools: tuple[ToolSpec, ...]
    readonly_tools: tuple[Ours, ...]
    sub_questions: int
    revisions: int
    memory: bool
    scope: tuple[Text, ...] = ()  # `search` looks only under these paths
    handler: Ours | None = None  # the digest of the agent's code, if that replaces the loop
    given: tuple[Ours, ...] = ()  # the tools that the caller passed
    sources: Text = ""  # how the prompt describes the caller's sources
    in_code: bool = False  # its agent is an `Agent` in the caller's program, and no folder
    output: Output | None = None
    settings: Settings | None = None  # the agent's, with `given_settings` over them
    given_settings: Settings | None = None  # the caller's
    provider_settings: Settings | None = None  # the primary's; each call uses the host's own
    only: DocumentFilter | None = None  # `search` looks only in these documents
    barred: tuple[Ours, ...] = ()  # what its agent has, but nobody chose for this run
    protected: tuple[Ours, ...] = ()  # the tools that may need a grant
    is_bare: bool = False  # its prompt lacks our wording on sources and citations
    theirs: UsersParts | None = None  # formats 1 and 2 do not say

    @property
    def all_settings(self) -> Settings:
        return (self.provider_settings or Settings()) | (self.settings or Settings())


class SetupStep(Record, frozen=True):
    output: Setup


class SetupEntry(Kind[SettingsFacts, SetupStep], frozen=True, tag="setup"):
    """Step 0: the loop's version, the prompt, the loop's wording and the tools' schemas."""


class EarlierWork(Record, frozen=True):
    """The tool calls and results of an earlier turn of a conversation."""

    after: Needed  # the message that they follow
    steps: tuple[Needed, ...]


class Recalled(Record, frozen=True):
    prompt: Quoted = ""  # it follows the system prompt
    memories: tuple[Passage, ...] = msgspec.field(default=(), name="facts")
    history: tuple[Needed, ...] = ()  # the conversation's last messages
    work: tuple[EarlierWork, ...] = ()


class MemoryRequest(Record, frozen=True):
    """What a handler asked of memory. It is empty for the recall at the start of a run."""

    get: Data = None
    set: Data = None
    delete: Data = None
    search: Data = None
    value: Data = None
    tier: Data = None
    namespace: Data = None
    top_k: Annotated[Any, Role.OURS] = None
    metadata: Data = None
    ttl: Annotated[Any, Role.OURS] = None


class RecallFacts(StepFacts, frozen=True, omit_defaults=False):
    reads: tuple[Reference, ...] = ()
    hints: tuple[Reference, ...] = ()  # residual signals, which the run does not rest on


class RecallStep(Record, frozen=True):
    input: MemoryRequest
    output: Recalled | list[Text | Recollection]


class RecallEntry(Kind[RecallFacts, RecallStep], frozen=True, tag="recall"):
    """A step that reads memory."""


class RememberStep(Record, frozen=True):
    input: MemoryRequest
    output: Ours | bool  # the new memory's id, or whether there was one to delete


class RememberEntry(Kind[StepFacts, RememberStep], frozen=True, tag="remember"):
    """A handler's step that writes memory."""


class Page(Record, frozen=True):
    before: Reference
    limit: int


class HistoryStep(Record, frozen=True):
    input: Page
    output: list[Needed]


class HistoryEntry(Kind[ReadingFacts, HistoryStep], frozen=True, tag="history"):
    """A handler's step that reads older messages."""


class Added(Record, frozen=True):
    """A message that is new in a prompt: its text, or else the step or the entry that has it."""

    text: Quoted | None = None
    step: int | None = None
    entry: Needed | None = None
    attachments: tuple[Attached, ...] = ()  # with `text`


class Prompt(Record, frozen=True, kw_only=True):
    continues: int | None = None  # the model step whose messages come first
    tools: tuple[Ours, ...] | None = None  # None: the same as there
    typed: bool = False  # with `tools`: the model is asked for the run's output type
    system: Text | None = None  # a handler's own, in place of the set-up's
    adds: tuple[Added, ...]
    digest: Ours  # of the whole prompt so far, but for the text that model steps hold themselves
    salted: bool = (
        False  # the digest covers the earlier steps' salts, so it tells nothing once one goes
    )


class Compaction(Record, frozen=True):
    """How a history is shortened. The numbers are positions in it."""

    at: int = 0  # its length when this was decided
    cleared: int = 0  # tool results before here are replaced by a note
    dropped: int = 0  # messages before here go, but for the task and later words of the user
    cap: int = 0  # the remaining results before `at` are cut to this many characters


class ModelOutput(Record, frozen=True):
    reply: Completion | None = None
    failure: Text | None = None
    errors: tuple[Text | None, ...] = ()  # one for each attempt in the entry's facts
    compaction: Compaction | None = None


class ModelFacts(StepFacts, frozen=True, omit_defaults=False):
    provider: Name = ""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None
    estimated: bool = False
    counted_by: Ours = ""
    attempts: tuple[Attempt, ...] = ()
    lane: int | None = None  # which of a program's agents made it, from 1

    @classmethod
    def from_attempts(cls, attempts: Sequence[Attempt], counted_by: str = "") -> "ModelFacts":
        """The totals of a call's attempts, under the provider of the last."""
        return cls(
            provider=attempts[-1].provider,
            **msgspec.structs.asdict(sum((attempt.usage for attempt in attempts), Usage())),
            cost_usd=sum_costs(attempt.cost_usd for attempt in attempts),
            estimated=any(attempt.estimated for attempt in attempts),
            counted_by=counted_by,
            attempts=tuple(attempts),
        )


class Part(Record, frozen=True):
    """Some items of a list: new ones, or else those that an earlier step has in that same list."""

    new: Annotated[Any, Role.PROTOCOL] = None
    step: int | None = None
    start: int = 0
    count: int = 0


class SentEvent(Record, frozen=True):
    """An event of a stream. docs/file-format.md says how it refers to the reply."""

    data: Annotated[Any, Role.PROTOCOL] = None
    name: Name = ""  # from its `event:` line
    text: Annotated[Text | None, unless(r"\[DONE\]")] = None  # data that is no JSON object
    cuts: tuple[int, ...] = ()  # in a cut stream: the length of each piece of its text


class Delivery(Record, frozen=True):
    """How a reply reached a program."""

    status: int = 200
    headers: dict[str, Text] = msgspec.field(default_factory=dict)  # those that a client acts on
    text: Text | None = None  # a body that is no JSON object
    error: Data = None  # the event that a stream failed with
    cut: Literal["client", "upstream", "unfinished"] | None = None
    pieces: tuple[int, ...] = ()  # in format 2, in place of the `cuts` of events
    events: tuple[SentEvent, ...] = ()  # of a stream, with the pieces of each text joined
    media_type: Name | None = None  # of `text` or `events`
    is_binary: bool = False  # each character of `text` is a byte


class Exchange(Record, frozen=True):
    """Another program's call. Its fields and its reply are lists of objects of one field each."""

    api: Ours  # a wire format, "gemini", "embeddings", "retrieval" or "other"
    fields: tuple[Part, ...]
    messages: tuple[Part, ...]
    reply: tuple[Part, ...]  # whole, even if it was streamed
    delivery: Delivery
    attachments: tuple[Attached, ...] = ()
    vendor: Ours = ""  # whose upstream it went to. Format 2 does not say
    path: Annotated[str, Role.FRAMEWORK] = ""  # below that upstream, of a call of a model
    line: Text = ""  # of any other request: its method, its vendor and its path
    betas: Name = ""  # the features that it asked of Anthropic, without which it is refused


class ModelStep(Record, frozen=True, kw_only=True):
    input: Prompt | None = None  # None for another program's call, and for an abandoned one
    output: ModelOutput
    exchange: Exchange | None = None


class ModelEntry(Kind[ModelFacts, ModelStep], frozen=True, tag="model"):
    """A model call with all its attempts. It stores only the messages added since the last call."""

    @property
    def message(self) -> Message:
        """What the model said. It is empty if the call failed."""
        reply = self.payload.output.reply
        return reply.message if reply else Message("assistant")


class Reading(Record, frozen=True):
    """Lines that a model was shown, and the entry that holds them, if one does."""

    span: Span
    entry: Reference | None = None


class Scored(Record, frozen=True):
    citation: Text
    relevance: float | None
    entailment: float | None
    admitted: bool


class Failure(Record, frozen=True):
    classes: tuple[Ours, ...]  # each as MODULE:NAME, from the exception's own to `Exception`
    message: Text
    args: Data = None
    attributes: Data = None
    members: tuple["Failure", ...] = ()  # of an exception group

    @property
    def name(self) -> str:
        return re.split(r"[:.]", self.classes[0])[-1] if self.classes else "Exception"


class ToolInput(Record, frozen=True):
    tool: Text  # a model may call one that does not exist
    arguments: Data
    id: Ours


class ToolOutput(Record, frozen=True):
    text: Text
    shown: int | None = None  # how many characters the model sees, if not all
    total: int | None = None  # how many there were
    readings: tuple[Reading, ...] = ()
    scores: tuple[Scored, ...] = ()
    attachments: tuple[Attached, ...] = ()
    value: Data = None  # a list of what a recorded function returned, unless that is the text
    failure: Failure | None = None  # what it raised
    arguments: DataObject | None = None  # with which it ran, if an approver changed them


class ToolFacts(ReadingFacts, frozen=True):
    asked_by: int | None = None  # the model step
    wrote: Reference | None = None
    granted_by: Ours | None = None
    after_unknown_outcome: Ours | None = None
    intent: Ours | None = None  # the id of a recorded function's
    within: Ours | None = None  # the intent of the recorded function that called this one
    quotes: bool = False  # outside its passages, the result is agentdb's wording
    lane: int | None = None


class ToolStep(Record, frozen=True):
    input: ToolInput
    output: ToolOutput


class ToolEntry(Kind[ToolFacts, ToolStep], frozen=True, tag="tool"):
    """A tool call and its outcome."""


class ValidationStep(Record, frozen=True):
    input: Record
    output: Quoted | None  # what is wrong with the answer, if anything
    accepted: Data = None  # a list of the answer as its type's own code has made it


class ValidationEntry(Kind[StepFacts, ValidationStep], frozen=True, tag="validation"):
    """Whether the answer before it has the run's output type."""


class Questions(Record, frozen=True):
    questions: tuple[Text, ...]


class Plan(Record, frozen=True):
    questions: tuple[Text, ...]
    calls: int  # with the next two: an estimate for carrying it out
    tokens: int
    cost_usd: float | None


class PlanStep(Record, frozen=True):
    input: Questions
    output: Plan


class PlanEntry(Kind[StepFacts, PlanStep], frozen=True, tag="plan"):
    """A plan, with an estimate of its cost."""


class ApprovalStep(Record, frozen=True):
    input: Record
    output: bool


class ApprovalEntry(Kind[StepFacts, ApprovalStep], frozen=True, tag="approval"):
    """That the plan was approved."""


class ChildTasks(Record, frozen=True):
    tasks: tuple[Text, ...]


class ChildOutput(Record, frozen=True):
    run_id: Ours
    answer: Quoted | None
    error: Text | None = None
    readings: tuple[Reading, ...] = ()


class ChildrenStep(Record, frozen=True):
    input: ChildTasks
    output: list[ChildOutput]


class ChildrenEntry(Kind[ReadingFacts, ChildrenStep], frozen=True, tag="children"):
    """Child runs that ran side by side."""


class ValueInput(Record, frozen=True):
    name: Data


class ValueStep(Record, frozen=True):
    input: ValueInput
    output: Data
    generated: Ours | None = None  # in place of the output: a time or an id that we made


class ValueEntry(Kind[ReadingFacts, ValueStep], frozen=True, tag="value"):
    """A handler's own step."""


class FailureFacts(ReadingFacts, frozen=True):
    of: Ours = ""  # the kind of step that failed


class FailureStep(Record, frozen=True):
    input: Data
    output: Failure


class FailureEntry(Kind[FailureFacts, FailureStep], frozen=True, tag="failure"):
    """A step that raised an exception. It stands in the place of that step."""
