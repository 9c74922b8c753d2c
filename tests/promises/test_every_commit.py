"""Kill a real process just before and just after each commit of a run, an index and a forget.

Each test states how many commits its work makes. When a change adds or saves one on purpose,
correct the number.
"""

import itertools
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support import NO_MODELS, bytes_on_disk, column, results, write
from support.commits import count_commits, kill_at
from support.history import PRICE
from support.server import call

import agentdb
from agentdb.errors import NotFoundError

# From Python 3.12 on, a fork warns of any other thread, such as the idle server's.
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
    pytest.mark.on_disk,
    pytest.mark.untraced,
]


class Trial:
    """Some work on the project's file, which can be begun again from the same state."""

    def __init__(self, config, work, commits):
        self._config = config
        self._work = work
        self._commits = commits
        with self._open() as db:
            self._chain_at_start = chain(db)
        # By another process: closing the file in this one would drop an open handle's locks.
        subprocess.run(["cp", "-R", ".agentdb", "../start"], check=True)

    @contextmanager
    def undisturbed(self):
        """The file after the whole work."""
        self._reset()
        assert count_commits(self._open_and_work) == self._commits
        with self._open() as db:
            yield db

    def crashes(self):
        """The file as each kill leaves it, once it is known to hold what was committed."""
        for commit, side in itertools.product(range(1, self._commits + 1), ("before", "after")):
            print(f"Killing {side} commit {commit}")
            self._reset()
            newest_entry = kill_at(self._open_and_work, commit, side)
            with self._open() as db:
                assert db.verify().valid, db.verify()
                committed = chain(db)
                assert len(committed) == max(newest_entry, len(self._chain_at_start))
                assert committed[: len(self._chain_at_start)] == self._chain_at_start
                yield db
                assert db.verify().valid, db.verify()
                assert chain(db)[: len(committed)] == committed

    def _open(self):
        return agentdb.open(config=self._config)

    def _open_and_work(self):
        with self._open() as db:
            self._work(db)

    def _reset(self):
        shutil.rmtree(".agentdb")
        shutil.copytree("../start", ".agentdb")


def chain(db):
    return column(db, "SELECT hash FROM entries ORDER BY seq")


def state_of(db):
    """What a user can read in the file, less the ids and times, which differ in every go."""
    queries = (
        "SELECT agent, task, status, answer, input_tokens, output_tokens FROM runs",
        "SELECT tool, arguments FROM tool_calls",
        "SELECT step, status, reply FROM model_calls",
        "SELECT agent, task, decision FROM decisions",
        "SELECT relation FROM decision_edges",
        "SELECT tier, namespace, content, valid_to IS NULL FROM memory_history",
        "SELECT conversation_id, role, content FROM messages",
        "SELECT source, text FROM documents",
        "SELECT source FROM document_versions",
        "SELECT source, content, (SELECT count(*) FROM vectors WHERE item = c.item) FROM chunks c",
        "SELECT source, relation, target FROM graph_edges",
        "SELECT count(*) FROM vectors",
    )
    return {query: sorted(map(repr, db.sql(query))) for query in queries}


def sources_found(db, query):
    return [hit.source for hit in db.search(query)]


# A run

LEDGER = Path(".agentdb/ledger")  # in that folder, so that it is reset with the file


@agentdb.tool
def pay(payee: str) -> str:
    """Pay an invoice."""
    with LEDGER.open("a") as ledger:
        print(payee, file=ledger)
    return "Paid."


def paid():
    return LEDGER.read_text().split()


def play_clerk_and_courier(request):
    clerk = (
        call("pay", payee="printer"),
        call("remember", text="The printer is paid monthly", key="printer"),
        call("delegate", agent="courier", task="Send the parcel"),
        "All settled.",
    )
    courier = (call("pay", payee="post"), "Sent.")
    return (courier if request.system.startswith("Deliver.") else clerk)[len(request.results)]


def settle(db):
    options = {"agent": "clerk", "conversation": "office", "tools": [pay], "memory": True}
    return db.run("Settle the invoices", **options)


def go_on_settling(db):
    """Go on as a careful person would. Returns the answer given, if a question was asked."""
    begun = db.runs(agent="clerk")
    result = db.resume(begun[0]["id"], tools=[pay]) if begun else settle(db)
    if result.pause_reason != "unknown_outcome":
        return None
    took_effect = any(payee in result.pause_message for payee in paid())
    choice = "skip" if took_effect else "retry"
    db.resume(result.id, tools=[pay], on_unknown=choice)
    return choice


def test_a_run_killed_at_any_commit_goes_on_to_the_same_end(server):
    write("agents/clerk/SKILL.md", "Keep the books.")
    write("agents/courier/SKILL.md", "Deliver.")
    write(LEDGER, "")
    server.respond = play_clerk_and_courier
    config = {**NO_MODELS, "providers": [server.entry(price=PRICE)]}
    trial = Trial(config, settle, commits=19)
    with trial.undisturbed() as db:
        expected = state_of(db)
        assert column(db, "SELECT answer FROM runs ORDER BY entry") == ["All settled.", "Sent."]
        assert len(server.seen) == 6
    server.seen.clear()

    choices, calls_repeated = [], 0
    for db in trial.crashes():
        choices.append(go_on_settling(db))
        assert paid() == ["printer", "post"]
        assert state_of(db) == expected
        assert list(results(db).values()) == ["identical", "identical"]
        assert db.recall("printer monthly")[0].content == "The printer is paid monthly"
        calls_repeated += len(server.seen) - 6
        server.seen.clear()

    # A payment is in doubt twice: just after its intent, and just before its outcome.
    assert list(filter(None, choices)) == ["retry", "skip", "retry", "skip"]
    # A model call is made again only if the kill came just before its own commit.
    assert calls_repeated == 6


# An index

BEFORE = {
    "kept.md": "# Kept\n\nBackups last thirty days.",
    "edited.md": "# Edited\n\nDeploys freeze on Thursdays. See [backups](kept.md).",
    "removed.md": "# Removed\n\nThe pager rota changes weekly. See [deploys](edited.md).",
}
AFTER = {
    "kept.md": BEFORE["kept.md"],
    "edited.md": "# Edited\n\nDeploys freeze on Fridays. See [invoices](added.md).",
    "added.md": "# Added\n\nInvoices are payable within a fortnight.",
}


def index_then_edit_the_folder(config):
    for folder, files in (("docs", BEFORE), ("edited-docs", AFTER)):
        for name, text in files.items():
            write(f"{folder}/{name}", text)
    time.sleep(2.1)  # only files this old get the stamp by which a later index skips them
    with agentdb.open(config=config) as db:
        db.index("docs")
    shutil.rmtree("docs")
    Path("edited-docs").rename("docs")


@pytest.mark.parametrize(("embedder", "commits"), [("none", 8), ("onnx", 10)])
def test_an_index_killed_at_any_commit_is_completed_by_the_next(embedder, commits):
    config = {**NO_MODELS, "providers": [], "embedder": {"provider": embedder}}
    index_then_edit_the_folder(config)
    trial = Trial(config, lambda db: db.index("docs"), commits)
    with trial.undisturbed() as db:
        expected = state_of(db)
        assert sorted(column(db, "SELECT text FROM documents")) == sorted(AFTER.values())

    for db in trial.crashes():
        # Even half done, search agrees with the documents that the file holds.
        for word in ("Backups", "Thursdays", "Fridays", "pager", "payable"):
            holders = column(db, "SELECT source FROM documents WHERE instr(text, ?)", word)
            assert [hit.source for hit in db.search(word) if word in hit.content] == holders
        db.index("docs")
        assert state_of(db) == expected
        assert sources_found(db, "Fridays")[0] == "docs/edited.md"
        assert "docs/removed.md" not in sources_found(db, "pager rota")
        if embedder == "onnx":  # no word of this query is in any document
            assert sources_found(db, "billing deadline")[0] == "docs/added.md"


# A forget

NAME = "Quillfeather"


def fill_with_a_name(db, server, everywhere):
    """The name is in one conversation and its run, or else `everywhere`."""
    db.add_documents([{"id": "backups", "text": "Backups last thirty days."}])
    db.remember("Deploys freeze on Fridays", key="freeze")
    server.script("Thirty days.", f"Welcome, {NAME}.")
    db.run("How long do backups last?", agent="researcher", memory=False)
    db.add_messages("visit", [{"content": f"My name is {NAME}."}])
    db.run("Greet me", agent="researcher", conversation="visit")
    if everywhere:
        db.add_documents([{"id": "guests", "text": f"The guest list has {NAME} on it."}])
        db.remember(f"{NAME} takes tea", key="drink")


@pytest.mark.parametrize(
    ("selection", "commits"),
    [({"matching": NAME}, 2), ({"conversation": "visit"}, 3)],
    ids=["matching", "conversation"],
)
def test_a_forget_killed_at_any_commit_is_completed_by_the_next(selection, commits, server):
    config = {**NO_MODELS, "providers": [server.entry(price=PRICE)]}
    name = NAME.lower().encode()
    with agentdb.open(config=config) as db:
        fill_with_a_name(db, server, everywhere="matching" in selection)
        untouched = state_of(db)
        # Begun from an open file, so that old pages with the name lie in the log as well.
        trial = Trial(config, lambda db: db.forget(**selection), commits)
        assert name in bytes_on_disk(f"{db.path}-wal")
    with trial.undisturbed() as db:
        expected = state_of(db)

    for db in trial.crashes():
        assert state_of(db) in (untouched, expected)
        with suppress(NotFoundError):  # the answer once a conversation is wholly gone
            db.forget(**selection)
        assert name not in bytes_on_disk()
        assert state_of(db) == expected
        assert db.search(NAME) == [] and db.recall(NAME) == []
        assert sources_found(db, "backups") == ["backups"]
        assert list(results(db).values()) == ["identical", "unavailable"]
