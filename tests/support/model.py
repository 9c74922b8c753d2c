"""What a file should hold after any history of calls, worked out with lists and dicts.

Every text is made of words that were coined for it, so a copy of one is easy to recognise.
"""

import itertools
from dataclasses import dataclass, field

ERASED = "[erased]"
HANDLER_STEPS = ("reserve", "quote", "note", "pay", "ask")


@dataclass(frozen=True)
class Trouble:
    """What stands in a run's way during one call of `run`, `resume` or `fork`."""

    granted: bool = True
    turns: int | None = None  # the budget
    model_fails_after: int | None = None  # that many tool results
    supplier_down: bool = False  # the handler's "quote" step raises


@dataclass(frozen=True)
class Job:
    """What a run and all its forks were asked to do."""

    word: str
    task: str
    agent: str  # "clerk" is the plain loop; "careful" catches a failed step; "careless" does not
    payments: int  # that the clerk is to make
    memory: bool
    conversation: str | None

    @property
    def steps(self):
        return ("ask", "pay") * self.payments + ("ask",) if self.agent == "clerk" else HANDLER_STEPS

    @property
    def recalls(self):
        return self.memory or self.conversation is not None

    @property
    def first_step(self):
        """The number of the first of `steps`, which follow the set-up and any recall."""
        return 2 if self.recalls else 1


@dataclass(eq=False)
class Run:
    job: Job
    taken: list = field(default_factory=list)  # the steps behind it, inherited ones too
    parent: "Run | None" = None
    aside: bool = False  # its answer is not for the conversation
    id: str | None = None
    status: str = "running"
    pause_reason: str | None = None
    answer: str | None = None
    turns: int = 0
    successor: "Run | None" = None  # the fork that resuming this failed run made
    has_text: bool = True

    @property
    def latest(self):
        return self.successor.latest if self.successor else self

    @property
    def lineage(self):
        return [self, *self.parent.lineage] if self.parent else [self]


class Model:
    def __init__(self):
        self.memories = {}  # by namespace and key
        self.documents = {}
        self.conversations = {}
        self.runs = []
        self.ledger = []
        self.words = []  # all that were coined and not forgotten
        self.jobs = {}
        self._numbers = itertools.count()

    def coin(self, kind):
        self.words.append(word := f"{kind}{next(self._numbers)}z")
        return word

    def contents(self):
        """In the shape of `office.contents`."""
        return {
            "memories": sorted((*place, text) for place, text in self.memories.items()),
            "documents": sorted(self.documents.items()),
            "messages": [
                (name, text) for name, texts in sorted(self.conversations.items()) for text in texts
            ],
            "runs": [(run.id, run.status, run.parent and run.parent.id) for run in self.runs],
        }

    def say(self, conversation, text):
        self.conversations.setdefault(conversation, []).append(text)

    def start(self, job, trouble):
        self.jobs[job.word] = job
        if job.conversation:
            self.say(job.conversation, job.task)
        self.runs.append(run := Run(job))
        return self._advance(run, trouble)

    def fork(self, parent, inherited, trouble, turns=0):
        aside = parent.aside or parent.status == "completed"
        self.runs.append(
            fork := Run(parent.job, parent.taken[:inherited], parent, aside, turns=turns)
        )
        return self._advance(fork, trouble)

    def resume(self, run, trouble):
        run = run.latest
        if run.status == "failed":
            run.successor = self.fork(run, len(run.taken), trouble, run.turns)
            return run.successor
        return self._advance(run, trouble) if run.status == "paused" else run

    def forget_word(self, word):
        self.words.remove(word)
        self.memories = {place: text for place, text in self.memories.items() if text != word}
        self.documents = {source: text for source, text in self.documents.items() if text != word}
        for texts in self.conversations.values():
            # A message that says more than the word is revised, and keeps its place.
            texts[:] = [text.replace(word, ERASED) for text in texts if text.rstrip("!") != word]
            texts[:] = [text for text in texts if text.replace(ERASED, "").strip()]

    def forget_conversation(self, name):
        """Returns the words that were said only there."""
        said = " ".join(self.conversations.pop(name)).split()
        jobs = [job.word for job in self.jobs.values() if job.conversation == name]
        self.memories = {place: text for place, text in self.memories.items() if text not in jobs}
        return [word for word in self.words if word in said and word.startswith(("job", "said"))]

    def _advance(self, run, trouble):
        job = run.job
        for step in job.steps[len(run.taken) :]:
            if stop := self._take(run, step, trouble):
                run.status = "failed" if stop == "failure" else "paused"
                run.pause_reason = None if stop == "failure" else stop
                return run
        run.status, run.pause_reason = "completed", None
        run.answer = job.word + "!" * ("failed quote" in run.taken)
        if job.conversation and not run.aside:
            self.say(job.conversation, run.answer)
        return run

    def _take(self, run, step, trouble):
        """Returns what stops the run at this step, if anything does."""
        job, payments = run.job, run.taken.count("pay")
        if step == "ask":
            if trouble.turns is not None and run.turns >= trouble.turns:
                return "budget"
            run.turns += 1
            results = payments if job.agent == "clerk" else 0
            if trouble.model_fails_after is not None and results >= trouble.model_fails_after:
                return "failure"
        elif step == "pay":
            if not trouble.granted:
                return "approval"
            self.ledger.append(f"pay {job.word} {payments}")
        elif step == "note":
            self.memories["jobs", "latest"] = job.word
        else:
            self.ledger.append(f"{step} {job.word}")
            if step == "quote" and trouble.supplier_down:
                if job.agent == "careless":
                    return "failure"
                step = "failed quote"
        run.taken.append(step)
        return None
