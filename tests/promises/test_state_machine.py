"""Drive the public API through seeded histories, and hold the file to a model after each action.

Set AGENTDB_TEST_HISTORIES=500 for the long version. A failure prints the shortest history that
Hypothesis found. To keep it as a test, write it out like those at the end of this file.
"""

import multiprocessing
import os
import shutil
import sqlite3
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import NO_MODELS, bytes_on_disk, office, results
from support.history import PRICE
from support.model import Job, Model, Trouble

import agentdb
from agentdb.errors import UsageError

HISTORIES = int(os.environ.get("AGENTDB_TEST_HISTORIES", 8))
ACTIONS = 30  # in a history, at most

# From Python 3.12 on, a fork warns of any other thread, such as the idle server's.
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.untraced,
]

NO_TROUBLE = Trouble()
troubles = st.builds(
    Trouble,
    granted=st.sampled_from([True, True, False]),
    turns=st.sampled_from([None, None, 1, 2]),
    model_fails_after=st.sampled_from([None, None, 0, 1]),
    supplier_down=st.booleans(),
)
attempts = st.lists(troubles, min_size=1, max_size=3)
picks = st.integers(0, 7)
keys = st.sampled_from(["colour", "city"])
namespaces = st.sampled_from(["default", "team", "jobs"])
sources = st.sampled_from(["handbook", "minutes"])
conversations = st.sampled_from(["morning", "evening"])
new_runs = {
    "agent": st.sampled_from(["clerk", "careful", "careless"]),
    "payments": st.sampled_from([2, 1, 0]),
    "memory": st.booleans(),
    "conversation": st.none() | conversations,
    "topic": st.none() | picks,
    "trouble": troubles,
}


def choose(items, pick):
    """Pick 0 is the newest."""
    return items[-1 - pick % len(items)]


class History(RuleBasedStateMachine):
    def __init__(self, parent_folder, server, second_process):
        super().__init__()
        self.folder = tempfile.mkdtemp(dir=parent_folder)
        os.chdir(self.folder)
        office.set_up_office()
        self.server = server
        self.second_process = second_process
        self.config = {**NO_MODELS, "providers": [server.entry(price=PRICE)]}
        self.model = Model()
        self.db = agentdb.open(config=self.config)
        self.head = None

    def teardown(self):
        self.db.close()
        self.server.seen.clear()
        os.chdir(Path(self.folder).parent)
        shutil.rmtree(self.folder)

    # What holds after every action

    @invariant()
    def promises_hold(self):
        expected = self.model.contents()
        assert office.LEDGER.read_text().splitlines() == self.model.ledger
        assert office.contents(self.db) == expected
        verification = self.db.verify(head=self.head)
        assert verification.valid, verification
        self.head = verification.head
        here = office.read_afresh(self.folder, self.config)
        elsewhere = self.in_second_process(office.read_afresh)
        for found, verification in (here, elsewhere):
            assert found == expected
            assert verification.valid and verification.head == self.head, verification
        self.assert_replays(self.db)

    def assert_replays(self, db):
        replayed = {run.run_id: run for run in db.replay().runs}
        for run in self.model.runs:
            found = replayed[run.id]
            if run.has_text:
                assert (found.result, found.answer) == ("identical", run.answer), found
            else:
                assert found.result == "unavailable", found

    # Runs

    @initialize(**new_runs)
    def first_run(self, **choices):
        self.run(**choices)

    @rule(attempts=attempts, **new_runs)
    def run_and_resume(self, attempts, **choices):
        """`resume` by itself is seldom drawn while there is something to resume."""
        self.run(**choices)
        self.resume_run(self.model.runs[-1], attempts)

    @rule(**new_runs)
    def run(self, agent, trouble, payments=2, memory=False, conversation=None, topic=None):
        # A task that shares a word with something stored has it recalled, and so copied.
        topics = [word for word in self.model.words if word.startswith(("fact", "text"))]
        word = self.model.coin("job")
        task = f"{word} {choose(topics, topic)}" if topics and topic is not None else word
        run = self.model.start(Job(word, task, agent, payments, memory, conversation), trouble)
        options = {"agent": agent, "memory": memory, "conversation": conversation}
        self.expect(run, self.db.run(task, **options, **self.arrange(trouble)))

    def resumable(self):
        return [
            run
            for run in self.model.runs
            if run.status != "completed" and run.has_text and run.latest.has_text
        ]

    @precondition(resumable)
    @rule(pick=picks, attempts=attempts)
    def resume(self, pick, attempts):
        self.resume_run(choose(self.resumable(), pick), attempts)

    def resume_run(self, run, attempts):
        for trouble in attempts:
            resumed = self.model.resume(run, trouble)
            self.expect(resumed, self.db.resume(run.id, **self.arrange(trouble)))

    def stranded(self):
        return [run for run in self.model.runs if run.status == "paused" and not run.has_text]

    @precondition(stranded)
    @rule(pick=picks)
    def resume_without_text(self, pick):
        with pytest.raises(UsageError, match="removed"):
            self.db.resume(choose(self.stranded(), pick).id, **self.arrange(NO_TROUBLE))

    def whole_runs(self):
        return [run for run in self.model.runs if run.has_text]

    @precondition(whole_runs)
    @rule(pick=picks, steps_back=picks, trouble=troubles)
    def fork(self, pick, steps_back, trouble):
        parent = choose(self.whole_runs(), pick)
        inherited = choose(range(len(parent.taken) + 1), steps_back)
        fork = self.model.fork(parent, inherited, trouble)
        at = parent.job.first_step + inherited
        self.expect(fork, self.db.fork(parent.id, at, **self.arrange(trouble)))

    def arrange(self, trouble):
        """Bring the trouble about. Returns the options for the call that is to meet it."""
        self.server.respond = lambda request: office.reply_to(request, self.model.jobs, trouble)
        office.SUPPLIER_DOWN.unlink(missing_ok=True)
        if trouble.supplier_down:
            office.SUPPLIER_DOWN.touch()
        return {
            "tools": [office.pay],
            "grants": ["pay"] if trouble.granted else [],
            "on_denied": "pause",
            "budget_turns": trouble.turns,
        }

    def expect(self, run, result):
        run.id = run.id or result.id
        found = (result.id, result.status, result.pause_reason, result.answer)
        assert found == (run.id, run.status, run.pause_reason, run.answer), result

    # Memory, documents and conversations

    @rule(namespace=namespaces, key=keys)
    def set_memory(self, namespace, key):
        text = self.model.memories[namespace, key] = self.model.coin("fact")
        self.db.memory.long_term.set(key, text, namespace=namespace)
        assert self.db.memory.long_term.get(key, namespace=namespace) == text

    @rule(namespace=namespaces, key=keys)
    def delete_memory(self, namespace, key):
        was_there = self.model.memories.pop((namespace, key), None) is not None
        assert self.db.memory.long_term.delete(key, namespace=namespace) == was_there

    @rule(source=sources)
    def put_document(self, source):
        old = self.model.documents.get(source)
        text = self.model.documents[source] = self.model.coin("text")
        self.db.add_documents([{"id": source, "text": text}])
        assert [hit.source for hit in self.db.search(text)] == [source]
        assert old is None or self.db.search(old) == []

    @precondition(lambda self: self.model.documents)
    @rule(pick=picks)
    def remove_document(self, pick):
        source = choose(list(self.model.documents), pick)
        assert self.db.remove_documents(source) == 1
        assert self.db.search(self.model.documents.pop(source)) == []

    @rule(conversation=conversations)
    def add_message(self, conversation):
        self.model.say(conversation, text := self.model.coin("said"))
        self.db.add_messages(conversation, [{"content": text}])

    # Removing and copying

    @precondition(lambda self: self.model.words)
    @rule(pick=picks)
    def forget_word(self, pick):
        word = choose(self.model.words, pick)
        self.model.forget_word(word)
        erasure = self.db.forget(matching=word)
        self.after_erasure(erasure, [word], holds_it=lambda job: word in job.task)

    def conversations_held(self):
        return [name for name, texts in self.model.conversations.items() if texts]

    @precondition(conversations_held)
    @rule(pick=picks)
    def forget_conversation(self, pick):
        name = choose(self.conversations_held(), pick)
        words = self.model.forget_conversation(name)
        erasure = self.db.forget(conversation=name)
        self.after_erasure(erasure, words, holds_it=lambda job: job.conversation == name)

    def after_erasure(self, erasure, words, holds_it):
        on_disk = bytes_on_disk()
        assert [word for word in words if word.encode() in on_disk] == []
        for run in self.whole_runs():
            run.has_text = run.id not in erasure.unreplayable_runs
            if holds_it(run.job):
                assert not run.has_text
            elif not run.job.recalls:  # the model does not say what the others recalled
                assert run.has_text

    @rule(keep=st.integers(0, 3))
    def prune(self, keep):
        retention = {"observability": {"retention": {"maxEntries": keep}}}
        with agentdb.open(config=self.config | retention) as db:
            db.prune()
        runs, found = self.model.runs, results(self.db)
        kept = [run for age, run in enumerate(runs[::-1]) if age < keep or run.status == "paused"]
        needed = {ancestor for run in kept for ancestor in run.lineage}
        for run in self.whole_runs():
            if run not in needed:
                run.has_text = False
            elif run not in kept:  # it may go if the forks that are kept inherit nothing of its own
                run.has_text = found[run.id] == "identical"

    @rule()
    def snapshot(self):
        with self.open_snapshot() as copy:
            assert office.contents(copy) == self.model.contents()
            self.assert_replays(copy)

    @precondition(whole_runs)
    @rule(pick=picks)
    def snapshot_run(self, pick):
        shared = choose(self.whole_runs(), pick)
        with self.open_snapshot(run=shared.id) as copy:
            found = results(copy)
        assert found[shared.id] == "identical"
        assert set(found) <= {run.id for run in shared.lineage}

    def open_snapshot(self, **options):
        target = Path(tempfile.mkdtemp(dir=self.folder), "copy.db")
        assert self.db.snapshot(target, **options).valid
        copy = agentdb.open(target, config=self.config, readonly=True)
        assert copy.verify(**{"against": self.db.path} if options else {"head": self.head}).valid
        return copy

    # Other handles, other processes and another SQLite

    @rule()
    def reopen(self):
        self.db.close()
        self.db = agentdb.open(config=self.config)

    @rule(key=keys)
    def write_from_second_process(self, key):
        text = self.model.memories["default", key] = self.model.coin("fact")
        self.in_second_process(office.remember_afresh, key, text)

    def in_second_process(self, function, *arguments):
        return self.second_process.submit(function, self.folder, self.config, *arguments).result()

    @rule(own_handle=st.booleans(), parent_closes=st.booleans())
    def fork_process(self, own_handle, parent_closes):
        """The child writes before and after a second process does."""
        pipe, childs_end = multiprocessing.Pipe()
        child = multiprocessing.get_context("fork").Process(
            target=office.remember_on_request,
            args=(childs_end, None if own_handle else self.db, self.config),
            daemon=True,
        )
        child.start()
        childs_end.close()

        def write_from_child(key):
            text = self.model.memories["default", key] = self.model.coin("fact")
            pipe.send((key, text))
            assert pipe.poll(60) and pipe.recv() == "stored"

        with pipe:
            try:
                write_from_child("first")
                if parent_closes:
                    self.db.close()
                self.write_from_second_process("second")
                write_from_child("third")
                pipe.send(None)
                child.join(60)
                assert child.exitcode == 0
            finally:
                child.kill()
        if parent_closes:
            self.db = agentdb.open(config=self.config)

    @rule(then_write=st.booleans())
    def read_through_sqlite3(self, then_write):
        with closing(sqlite3.connect(self.db.path)) as connection:
            last = connection.execute("SELECT hash FROM entries ORDER BY seq DESC").fetchone()
        assert last == (self.db.sql("SELECT hash FROM entries ORDER BY seq DESC")[0]["hash"],)
        if then_write:  # in turn, and at once: the checks between actions refresh SQLite's cache
            for key in ("first", "second"):
                self.set_memory("team", key)
                self.write_from_second_process(key)


@pytest.fixture
def new_history(project, server):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second_process:
        yield lambda: History(project.parent, server, second_process)


def test_any_history_keeps_the_promises(new_history):
    chosen = settings(
        max_examples=HISTORIES,
        stateful_step_count=ACTIONS,
        suppress_health_check=list(HealthCheck),
        report_multiple_bugs=False,
    )
    run_state_machine_as_test(new_history, settings=chosen)


# Histories that are always tried, whatever the seed brings


@pytest.fixture
def state(new_history):
    history = new_history()
    yield history
    history.teardown()


def test_a_caught_failure_outlasts_a_pause(state):
    state.run("careful", Trouble(supplier_down=True, granted=False))
    state.promises_hold()
    state.resume(0, [NO_TROUBLE])
    state.promises_hold()


@pytest.mark.parametrize("agent", ["clerk", "careless"])
def test_resuming_a_failed_run_again_pays_nothing_again(agent, state):
    failure = Trouble(model_fails_after=0, supplier_down=True)
    state.run(agent, failure, conversation="morning")
    state.resume(0, [failure, Trouble(granted=False), NO_TROUBLE, NO_TROUBLE])
    state.promises_hold()


def test_a_read_through_sqlite3_loses_no_later_write(state):
    state.set_memory("team", "city")
    state.read_through_sqlite3(then_write=True)
    state.promises_hold()


@pytest.mark.parametrize("own_handle", [False, True])
def test_closing_after_a_fork_loses_no_write(own_handle, state):
    state.set_memory("team", "city")
    state.fork_process(own_handle, parent_closes=True)
    state.promises_hold()


def test_a_recalled_fact_is_forgotten_with_its_copies(state):
    state.set_memory("default", "city")
    state.run("clerk", Trouble(turns=1), memory=True, topic=0)
    state.fork(0, 0, NO_TROUBLE)
    state.snapshot_run(0)
    state.forget_word(1)
    state.resume_without_text(0)
    state.snapshot()
    state.promises_hold()


def test_a_fork_that_is_kept_keeps_the_steps_it_inherits(state):
    state.run("clerk", NO_TROUBLE)
    state.fork(0, 0, NO_TROUBLE)  # at the very end, so it takes no step of its own
    state.prune(keep=1)
    state.promises_hold()
