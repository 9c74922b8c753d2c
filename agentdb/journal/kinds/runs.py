"""The entries of a run that are not steps: how it began, stopped, ended and was judged."""

from typing import Annotated, Literal

from agentdb.base.passages import Span
from agentdb.base.records import Attached, Json, Record
from agentdb.base.roles import DataObject, Key, Name, Ours, Quoted, Reference, Role, Text
from agentdb.journal.kinds.entry import Facts, Kind
from agentdb.journal.kinds.steps import Plan, SettingsFacts, Setup, StepFacts

Mode = Literal["standard", "plan", "explore", "iterate"]
PauseReason = Literal["budget", "approval", "plan", "unknown_outcome", "result", "interrupt"]
WaitsFor = Literal["approval", "result", "unknown_outcome"]


class RunFacts(Facts, frozen=True):
    mode: Mode
    trial: bool = False  # an eval's run, which neither sees earlier answers nor leaves its own
    batch: Ours | None = None  # a keyed fingerprint of the task's id; empty if it has none
    parent_run: Ours | None = None
    parent_step: int | None = None
    depth: int = 0  # how many runs it is a child of
    fork_of: Ours | None = None
    fork_at: int | None = None
    resumes: bool | None = None  # whether a fork was made by `resume`; format 1 does not say
    distils: Literal["asked", "unasked"] | None = None  # the latter by `memory.distill`
    program: bool = False  # another program takes its steps, through the relay
    anonymous: bool = False  # nothing says whose it is, so it is shown no other run
    key_salt: Reference | None = None  # its id was made of that and of the caller's key


class Instruction(Record, frozen=True):
    at: int  # it is given to the first model call from this step on
    text: Text


class NewSetup(Record, frozen=True):
    at: int  # it replaces the run's set-up from this step on
    setup: Setup


class Rewrite(Record, frozen=True):
    """How a fork changes another program's requests."""

    at: int
    model: Name | None = None
    instruction: Text | None = None  # it follows the system prompt
    result: Text | None = None  # of the tool call at that step
    call_id: Ours = ""  # that call's, if it alone has it and the program sends it back
    replaces: Text | None = None  # the result that it had
    function: Ours | None = None  # its name, if it was a recorded one
    place: int = 0  # how many results stood before it in the request


class Start(Record, frozen=True):
    task: Text
    original_task: Text | None = None  # of the outermost run, in a child
    conversation: Key | None = None
    instructions: tuple[Instruction, ...] = ()  # a fork's, with those it inherits
    result: Text | None = None  # what a fork puts in place of its first tool step's result
    correlation_id: Key | None = None  # the caller's; in a child, else the outermost run's id
    aside: bool = False  # a fork whose answer is not added to the conversation
    digest: Ours | None = None  # in a batch: of the task's line, by which a second go finds it
    setups: tuple[NewSetup, ...] = ()  # of a fork with today's prompt, with those it inherits
    resumed_at: tuple[int, ...] = ()  # where the failed runs that a fork goes on from had failed
    attachments: tuple[Attached, ...] = ()
    distils: Key | None = None  # the conversation that it draws facts from
    keys: tuple[Ours, ...] = ()  # the vendors' variables that a program was given, by name
    rewrites: tuple[Rewrite, ...] = ()  # of a program's fork, with those it inherits


class RunEntry(Kind[RunFacts, Start], frozen=True, tag="run"):
    """The start of a run: its task, its mode, and its parent or the run that it forks."""


class KeySalt(Record, frozen=True):
    salt: Ours


class KeySaltEntry(Kind[Facts, KeySalt], frozen=True, tag="key_salt"):
    """With a caller's key, it gives the id of that key's run. A file makes one for each user."""


class IntentFacts(Facts, frozen=True):
    step: int


class Intended(Record, frozen=True):
    """Only a recorded function's intent has this, since its step has no number yet."""

    arguments: DataObject


class IntentEntry(Kind[IntentFacts, Intended], frozen=True, tag="intent"):
    """That a tool with effects is about to run."""


class PauseFacts(Facts, frozen=True):
    reason: PauseReason
    ceiling: Ours | None = None  # of the budget: usd, tokens or turns
    raise_to: float | None = None  # a ceiling that would let the run go on
    grant: Ours | None = None  # the tool that waits for one
    unknown_outcome: bool = False  # that tool's call may have run already


class PendingCall(Record, frozen=True, omit_defaults=False):
    """A call that waits. Its id covers all that is shown here, and a decision holds only for it."""

    id: Ours
    tool: Text
    arguments: DataObject
    run_id: Ours  # the run to resume. In a pause's payload, the run or child whose step it is
    step: int
    waits_for: WaitsFor = "approval"
    reason: Text | None = None  # what its tool waits for, or why it needs another look
    since: Ours = ""
    call_id: Ours = ""  # what its tool's context has. `id` differs once it needs another look
    user: Text | None = None  # with `agent`: filled in when it is read
    agent: Ours = ""


class Pause(Record, frozen=True):
    message: Quoted
    plan: Plan | None = None
    sealed: Ours | None = None  # formats 1 and 2 have this in place of seals
    flags: tuple[Ours, ...] | None = None  # format 1 has these in place of the facts
    pending: tuple[PendingCall, ...] = ()


class PauseEntry(Kind[PauseFacts, Pause], frozen=True, tag="pause"):
    """Why a run stopped, and what it needs in order to go on."""


class ResumeEntry(Kind[SettingsFacts, None], frozen=True, tag="resume"):
    """The settings with which a run went on."""


class VerdictFacts(Facts, frozen=True):
    step: int
    approved: bool


class Verdict(Record, frozen=True):
    call_id: Ours
    by: Text | None = None
    reason: Text | None = None
    arguments: DataObject | None = None  # with which it was approved, in place of the model's
    result: Text | None = None  # of a call that was answered from outside


class VerdictEntry(Kind[VerdictFacts, Verdict], frozen=True, tag="verdict"):
    """That someone approved, denied or answered one tool call. It allows nothing by itself."""


class CancelEntry(Kind[Facts, None], frozen=True, tag="cancel"):
    """That the run was ended for good, before it had an outcome."""


class Citation(Record, frozen=True):
    source: Text
    start_line: int
    end_line: int
    cited: bool  # if not, the answer cited nothing, and this is something that the run read
    verified: bool  # the run really read these lines
    entry: Reference | None
    place: Text = ""  # such as "page 3", in a document that has pages, slides, sheets or cells

    @property
    def span(self) -> Span:
        return Span(self.source, self.start_line, self.end_line)


class Claim(Record, frozen=True):
    text: Text
    sources: list[Citation]


class Finding(Record, frozen=True):
    title: Text
    summary: Text
    claims: list[Claim]
    confidence: float  # the share of claims that the run can back


class FindingEntry(Kind[StepFacts, Finding], frozen=True, tag="finding"):
    """A completed run's answer, as claims with their sources."""


class WorkLog(Record, frozen=True):
    totals: Annotated[Json, Role.OURS]
    children: list[Ours]
    steps: Annotated[list[Json], Role.OURS]


class WorkLogEntry(Kind[StepFacts, WorkLog], frozen=True, tag="worklog"):
    """The figures of each of a run's steps, and their totals."""


class OutcomeFacts(StepFacts, frozen=True, omit_defaults=False):
    steps: int = 0
    tokens: int = 0
    cost_usd: float | None = None
    baseline: float | None = None  # the quality of the agent's baseline at that time
    failed_step: int | None = None  # the step whose failure ended the run, if one's did


class Ending(Record, frozen=True):
    answer: Quoted | None = None
    error: Text | None = None


class OutcomeEntry(Kind[OutcomeFacts, Ending], frozen=True, tag="outcome"):
    """The answer with which a run completed, or the error with which it failed."""


class Remainder(Record, frozen=True):
    task: Text | None = None
    answer: Text | None = None
    error: Text | None = None


class RemainderEntry(Kind[Facts, Remainder], frozen=True, tag="remainder"):
    """What is left of a `run` or an `outcome`, as its name says, once a text is cut out of it."""


class CutEntry(Kind[Facts, None], frozen=True, tag="cut"):
    """That this file has only the start of the run: the steps that a shared fork inherits."""


class ProvenanceFacts(Facts, frozen=True):
    decision_id: Ours
    reads: tuple[Reference, ...]


class Provenance(Record, frozen=True):
    sources: list[Citation]


class ProvenanceEntry(Kind[ProvenanceFacts, Provenance], frozen=True, tag="provenance"):
    """What a run's answer rests on."""


class ScoreFacts(Facts, frozen=True):
    score: float | bool
    outcome: Reference | None = None


class Comment(Record, frozen=True):
    comment: Text


class ScoreEntry(Kind[ScoreFacts, Comment], frozen=True, tag="score"):
    """A run's score, from feedback or from an eval."""


class AuthorshipFacts(Facts, frozen=True):
    wrote: Reference


class AuthorshipEntry(Kind[AuthorshipFacts, None], frozen=True, tag="authorship"):
    """That a tool or a step of the run wrote an entry through the Python API."""


class AlertFacts(Facts, frozen=True):
    value: int | float
    expected: int | float


class AlertEntry(Kind[AlertFacts, None], frozen=True, tag="alert"):
    """That a run's cost, quality or frequency stood out."""


class PublicationFacts(Facts, frozen=True):
    endpoint: Ours  # a keyed fingerprint of its address


class Publication(Record, frozen=True):
    id: Text


class PublicationEntry(Kind[PublicationFacts, Publication], frozen=True, tag="publication"):
    """A stage of sending a finding for review."""
