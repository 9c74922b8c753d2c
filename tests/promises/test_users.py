"""Three users and shared data, with the same keys and ids. Nothing of one reaches another."""

import json
import random
import re
import threading

import pytest
from langgraph.graph import START, MessagesState, StateGraph
from support import bytes_on_disk, column, results, write
from support.media import png
from support.server import Say, call

import agentdb
from agentdb.errors import AgentDBError
from agentdb.langgraph import Saver, Store

CHAT = {"configurable": {"thread_id": "chat"}}
USERS = ("ann", "bob", "cyd")
BRIEF = agentdb.Agent("brief", "Be brief.")
CALLS = [
    ("search", {"query": "the note"}),
    ("recall", {"query": "the note"}),
    ("graph", {"node": "me"}),
    ("read_file", {"path": "profile"}),
    ("grep", {"pattern": "note"}),
    ("list_files", {}),
    ("delegate", {"agent": "auditor", "task": "Find the note"}),
    ("write_file", {"path": "a", "content": "b"}),
    ("edit_file", {"path": "a", "old": "b", "new": "c"}),
    ("shell", {"command": "true"}),
    ("fetch_url", {"url": "none"}),
    ("peek", {}),
]


def owners_in(value):
    """Each word of a user's starts with their name and zz. So does their name itself."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return set(re.findall(r"(ann|bob|cyd)zz", text))


def everything_read(db, ids):
    """What each way of reading gives, errors included. `ids` may be anybody's."""
    reads = [
        *(lambda tier=tier: tier.items() for tier in db.memory.tiers),
        *(lambda: db.search("the note", 50), lambda: db.recall("the note", 50)),
        *(
            lambda: db.memory.messages("chat"),
            db.memory.preferences,
            db.graph.whole,
            db.graph.search,
        ),
        lambda: db.decisions.search("the note", 50),
        lambda: [saved.checkpoint for saved in Saver(db).list(CHAT)],
        lambda: [item.value for item in Store(db).search(("notes",), limit=50)],
    ]
    if db.user:
        reads += [db.runs, db.status, db.alerts, db.learning, db.decisions.latest, db.replay]
        reads += [db.pending]
        by_id = [db.trace, db.result, db.why, db.explain, db.decisions.impact, db.decisions.edges]
        by_id += [
            db.memory.long_term.get,
            lambda id: db.prompt(id, 2),
            lambda id: db.diff(id, "last"),
            db.changes,
            lambda id: db.undo(id, dry_run=True),
            lambda id: list(db.stream(follow=id)),
        ]
        by_id += [lambda id: db.forget(id, dry_run=True)]
        reads += [lambda read=read, id=id: read(id) for read in by_id for id in ids]
        reads += [
            lambda: db.forget(matching="note", dry_run=True),
            lambda: db.sql("SELECT * FROM runs"),
        ]
    found = []
    for read in reads:
        try:
            found.append(read())
        except AgentDBError as error:
            found.append(error)
    return repr(found)


class World:
    def __init__(self, db, server, chance, open_db):
        self.db, self.server, self.chance, self.open_db = db, server, chance, open_db
        self.ids, self.words = [], 0
        server.respond = self.respond

    def handle(self, who):
        return self.db.for_user(f"{who}zz") if who in USERS else self.db

    def note(self):
        self.words += 1
        return f"the note {self.who}zz{self.words}"

    def respond(self, request):
        assert owners_in(request.text) <= {self.who}
        if "Be brief" in request.system:
            is_paying = '"pay"' in request.text and not request.results
            return call("pay", why=self.note()) if is_paying else self.note()
        if "numbered messages" in request.text:
            return f'{{"facts": [{{"text": "{self.note()}", "messages": [1]}}]}}'
        if "numbered facts" in request.text:
            last = re.findall(r"\\n(\d+)\. ", request.text)[-1]
            return f'{{"{last}": {{"action": "replace", "old": [1]}}}}'
        if (
            request.body["messages"][-1]["role"] == "tool"
            or "Find the note" in request.body["messages"][-1]["content"]
        ):
            return self.note()
        writes = [
            ("remember", {"text": self.note(), "key": "k"}),
            ("record_decision", {"decision": self.note()}),
        ]
        return Say(calls=[*CALLS, *writes])

    def act(self, who, action):
        self.who, db = who, self.handle(who)
        getattr(self, action)(db)

    def run(self, db):
        def peek(context: agentdb.ToolContext):
            assert context.user == db.user
            context.db.remember(self.note(), namespace="tool")
            return everything_read(context.db, ())

        seen = len(self.server.seen)
        *events, end = db.stream(self.note(), conversation="chat", tools=[peek], on_denied="deny")
        assert end.run.status == "completed", end.run
        assert owners_in([events, end, self.server.seen[seen:]]) <= {self.who}
        assert not next(event for event in events[::-1] if event.tool == "peek").is_error
        # Whoever scores or forks it, what comes of that is still that user's.
        self.db.feedback(end.run.id, 0.9, comment=self.note())
        self.ids += [end.run.id, end.run.decision_id]
        if self.chance.random() < 0.3:
            self.ids.append(self.db.fork(end.run.id, 2, tools=[peek], instruction=self.note()).id)

    def nest(self, db):
        """A tool runs an agent and writes, on handles that name no user."""

        def ask_another():
            with self.open_db(self.server.entry()) as second:
                for handle in (self.db, second):
                    self.ids.append(handle.run(self.note(), agent=BRIEF).id)
                    handle.remember(self.note())
                    assert owners_in(everything_read(handle, ())) <= {self.who}
            return "Asked"

        def handler(_, context):
            return context.step("ask", ask_another)

        run = db.run(self.note(), agent=agentdb.Agent("nesting", handler=handler))
        assert run.answer == "Asked", run

    def approve(self, db):
        """The operator decides, and the run goes on as its user."""

        @agentdb.tool(protected=True)
        def pay(why: str):
            self.db.remember(self.note())

        run = db.run(self.note(), agent=BRIEF, tools=[pay], on_denied="pause")
        approve = {run.pending[0].id: self.chance.choice([True, {"why": self.note()}])}
        options = {"agent": BRIEF, "tools": [pay], "approve": approve}
        for other in (self.handle(who) for who in USERS if who != self.who):
            with pytest.raises(AgentDBError):
                other.resume(run.id, **options)
        assert self.db.resume(run.id, by=self.note(), **options).status == "completed"

    def wait(self, db):
        """One call gets its result from the operator. The other is left waiting."""

        def pay(why: str):
            raise agentdb.Wait(self.note())

        options = {"agent": BRIEF, "tools": [pay]}
        answered, left = (db.run(self.note(), **options) for _ in range(2))
        results = {answered.pending[0].id: self.note()}
        for other in (self.handle(who) for who in USERS if who != self.who):
            with pytest.raises(AgentDBError):
                other.resume(answered.id, results=results, **options)
            with pytest.raises(AgentDBError):
                other.cancel(left.id)
        assert self.db.resume(answered.id, results=results, **options).status == "completed"
        self.ids += [answered.id, left.id]

    def run_once(self, db):
        task = self.note()
        first, again = (db.run(task, agent=BRIEF, key="k") for _ in range(2))
        assert first.id == again.id and first.id not in self.ids
        self.ids.append(first.id)

    def change_a_file(self, db):
        """The project's files are everybody's, so none is left there."""
        path = write("draft.txt", self.note())

        def handler(_, context):
            return context.call_tool("write_file", path=str(path), content=self.note())

        agent = agentdb.Agent("writer", tools=["write_file"], handler=handler)
        run = db.run(self.note(), agent=agent, grants=["write_file"])
        assert db.changes(run.id), run
        path.unlink()
        self.ids.append(run.id)

    def record(self, db):
        """Another user's recording is open meanwhile, on another thread."""
        other, both = self.chance.choice([u for u in USERS if u != self.who]), threading.Barrier(2)

        def program(handle, note):
            with handle.record():
                both.wait(30)
                assert agentdb.recorded(lambda text: text)(note) == note
                both.wait(30)

        thread = threading.Thread(target=program, args=(self.handle(other), f"{other}zz0"))
        thread.start()
        program(db, self.note())
        thread.join()

    def import_history(self, db):
        db.import_messages(
            write(".agentdb/history.json", json.dumps([{"content": self.note()}])), "chat"
        )

    def run_a_graph(self, db):
        def node(state):
            assert owners_in(state) <= {self.who}
            Store(db).put(("notes",), "k", {"text": self.note()})
            return {"messages": [self.note()]}

        graph = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
        graph.compile(Saver(db)).invoke({"messages": [self.note()]}, CHAT)

    def merge(self, db):
        with self.open_db(self.server.entry(), path=f".agentdb/other-{self.words}.db") as other:
            theirs = other.for_user(db.user) if db.user else other
            theirs.remember(self.note(), key="merged")
            self.ids.append(theirs.run(self.note(), agent=BRIEF).id)
        assert self.db.merge(other.path, knowledge=True).runs

    def remember(self, db):
        for tier in ("long_term", "short_term", "preference", "residual", "project"):
            key = self.chance.choice(["k", None]) if tier != "preference" else "k"
            self.ids.append(db.memory.tier(tier).set(key, self.note()).id)

    def document(self, db):
        db.add_documents([{"id": "profile", "text": self.note()}, self.note()])
        db.add_documents([{"id": "links.md", "text": f"# {self.note()}\n[me](me.md)"}])

    def message(self, db):
        image = agentdb.Attachment(png(comment=self.note()), "image/png")
        self.ids.append(
            db.add_messages("chat", [{"content": self.note(), "attachments": [image]}])[0].id
        )
        assert db.distill("chat").status == "completed"

    def decide(self, db):
        earlier = db.decisions.search("the note", 1)
        made = db.decisions.record(
            self.note(), self.note(), caused_by=earlier[0].id if earlier else None
        )
        self.ids.append(made.id)
        db.graph.add_node("me", label=self.note())
        db.graph.add_edge("me", "likes", self.note())

    def remove(self, db):
        db.memory.long_term.delete("k")
        db.remove_documents("profile")
        self.db.invalidate(db.remember(self.note()).id, by="ops", reason=self.note())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.untraced
def test_no_word_of_one_reaches_another_and_erasing_one_spares_the_rest(
    seed, open_db, server, heard
):
    db, chance = open_db(server.entry(), models=seed == 0), random.Random(seed)
    write("readme.txt", "A note for all")
    world = World(db, server, chance, open_db)
    actions = ["run", "run", "remember", "document", "message", "decide", "remove"]
    actions += ["nest", "approve", "record", "import_history", "run_a_graph", "merge"]
    actions += ["wait", "run_once", "change_a_file"]
    history = [(who, action) for who in (*USERS, "all") for action in actions]
    for who, action in chance.sample(history, len(history)):
        world.act(who, action)

    for who in (*USERS, "all"):
        found = everything_read(world.handle(who), chance.sample(world.ids, 25))
        assert owners_in(found) == {who} - {"all"} and "allzz" in found
    for who in USERS:
        assert db.snapshot(f"{who}.db", user=f"{who}zz").valid
        assert owners_in(bytes_on_disk(f"{who}.db")) == {who}
        copy = open_db(path=f"{who}.db", readonly=True)
        assert set(results(copy).values()) <= {"identical", "record-only"}
        for table in (
            "runs",
            "memory_history",
            "messages",
            "documents",
            "decisions",
            "graph_edges",
        ):
            query = (
                "SELECT coalesce(facts ->> '$.origin.hash', hash) FROM entries "
                f"WHERE seq IN (SELECT entry FROM {table} WHERE user = '{who}zz') ORDER BY seq"
            )
            assert column(copy, query) == column(db, query) != []

    gone, *others = chance.sample(USERS, 3)
    before = [everything_read(world.handle(who), ()) for who in others]
    theirs = {run["id"] for run in world.handle(gone).runs(limit=100)}
    assert db.forget(user=f"{gone}zz").complete
    assert owners_in(bytes_on_disk()) == set(others) and db.verify().valid
    assert {id for id, result in results(db).items() if result == "unavailable"} == theirs
    after = [everything_read(world.handle(who), ()) for who in others]
    assert [set(re.findall(r"\w+zz\d+", text)) for text in after] == [
        set(re.findall(r"\w+zz\d+", text)) for text in before
    ]
    db.forget(user=[f"{who}zz" for who in others])
    assert owners_in(bytes_on_disk()) == set()
