"""With default settings, no stranger's words reach a prompt, with or without users."""

import asyncio
import contextvars
import json
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from support import (
    COMMAND,
    assert_sound,
    bytes_on_disk,
    cli,
    cli_json,
    column,
    configure,
    write,
)
from support.recording import completion
from support.server import Say, call

import agentdb
from agentdb.errors import AgentDBError, ConfigError, NotFoundError, UsageError
from agentdb.langgraph import Saver, Store
from agentdb.testing import ScriptedModel

TASK = "Be concise. Where is the parcel of Zorblat Quillon?"
STEM = b"zorblat"


def offered(request):
    return {tool["function"]["name"] for tool in request.body.get("tools", ())}


# Earlier runs


def recalling(request):
    return "On its way" if request.results else call("recall", query="Where is the parcel?")


@pytest.mark.parametrize("first", [None, "ann"])
@pytest.mark.parametrize("second", [None, "bob"])
@pytest.mark.parametrize("how", ["run", "fork", "child"])
def test_another_persons_run_is_not_recalled(how, second, first, db, server):
    server.respond = recalling
    db.remember("A parcel ships from Leeds")
    db.decisions.record("Which parcel carrier?", "Take the postal service")
    for _ in range(3):
        run = (db.for_user(first) if first else db).run(TASK, conversation="one")
    db.feedback(run.id, 1)
    server.seen.clear()
    handle, agent = db.for_user(second) if second else db, None
    if how == "child":
        agent = agentdb.Agent("desk", tools=["delegate", "recall"])
        first_reply = iter([call("delegate", agent="researcher", task="Look for a parcel")])
        server.respond = lambda request: next(first_reply, None) or recalling(request)
    run = handle.run("Where is the parcel of mine?", conversation="two", agent=agent)
    if how == "fork":
        handle.fork(run.id, 1)
    shown = "".join(request.text for request in server.seen)
    assert "Leeds" in shown and "postal service" in shown
    assert "orblat" not in shown and "style: concise" not in shown
    assert_sound(db)


@pytest.mark.parametrize("how", ["user", "conversation", "memory=True", "command"])
def test_the_same_persons_run_is_recalled(how, db, server):
    configure(server.entry())
    server.respond = recalling
    for task in (TASK, "Where is the parcel of mine?"):
        if how == "command":
            cli("run", task)
        else:
            options = {"conversation": {"conversation": "one"}, "memory=True": {"memory": True}}
            (db.for_user("ann") if how == "user" else db).run(task, **options.get(how, {}))
    assert "Zorblat" in server.seen[-1].text


@pytest.mark.parametrize("user", [None, "bob"])
def test_a_tool_reads_nothing_that_a_strangers_run_has_left(user, db, server):
    server.script(call("remember", text="The parcel is Zorblat's"), "On its way")
    stated = db.decisions.record("Which parcel carrier?", "Take the postal service")
    earlier = db.run(TASK, conversation="one")
    db.decisions.link(stated.id, earlier.id, "INFLUENCED")

    def look(context: agentdb.ToolContext) -> str:
        own = context.db
        found = [own.recall("parcel"), own.decisions.latest(), own.decisions.search("parcel")]
        found += [own.decisions.impact(stated.id)] if user else []
        return repr([*found, *(tier.items() for tier in own.memory.tiers)])

    server.script(call("look"), "Done")
    (db.for_user(user) if user else db).run("Go", tools=[look])
    assert "postal service" in server.seen[-1].text and "orblat" not in server.seen[-1].text
    assert db.recall("Zorblat")
    with pytest.raises(NotFoundError):
        db.for_user("bob").why(earlier.id)


# Inside a user's run


@pytest.mark.parametrize("where", ["tool", "async tool", "handler", "instructions", "recording"])
def test_inside_a_users_run_every_handle_is_theirs(where, db, open_db, server):
    server.respond = lambda r: call("work") if "work" in offered(r) and not r.results else "Done"
    again, decisions, store = open_db(server.entry()), db.decisions, Store(db)
    graph = StateGraph(MessagesState).add_node("node", lambda _: {"messages": [AIMessage("Hi")]})
    chat = graph.add_edge(START, "node").compile(Saver(db))
    db.for_user("bob").decisions.record("Bob's plan", "Wait")
    facts, edges, seen = db.memory.long_term, db.graph, []
    facts.set("shipping", "From Leeds")

    def work() -> str:
        db.run("Look up Zorblat", conversation="chat")
        list(db.stream("Stream Zorblat"))
        again.remember("Zorblat likes tea")
        facts.set("name", "Zorblat")
        assert facts.get("name") == "Zorblat" and not facts.delete("shipping")
        db.add_documents(["Zorblat's letter"])
        edges.add_edge("Zorblat", "likes", "tea")
        decisions.record("Zorblat's plan", "Go")
        store.put(("notes",), "one", {"text": "Zorblat"})
        chat.invoke({"messages": ["I am Zorblat"]}, {"configurable": {"thread_id": "one"}})
        seen.append(repr([db.user, db.runs(), decisions.latest()]))
        return "Worked"

    async def later() -> str:
        return work()

    ann = db.for_user("ann")
    if where == "recording":
        with ann.record():
            work()
    elif where == "async tool":
        asyncio.run(ann.arun("Go", tools=[agentdb.tool(later, name="work")]))
    else:
        options = {"tool": {"tools": [work]}, "handler": {"handler": lambda *_: work()}}
        ann.run("Go", agent=agentdb.Agent("desk", **options.get(where, {"instructions": work})))
    assert seen[0].startswith("['ann'") and "Bob's plan" not in seen[0] and db.user is None
    assert db.forget(user="ann").complete and STEM not in bytes_on_disk()


def test_inside_a_users_run_what_would_reach_past_them_is_refused(db, server):
    bob = db.for_user("bob")

    def handler(*_):
        for act in (lambda: bob.remember("Zorblat"), lambda: db.for_user("bob")):
            with pytest.raises(NotFoundError, match="no other user"):
                act()
        with pytest.raises(UsageError, match="every user's rows"):
            db.sql("SELECT * FROM runs")
        return str(contextvars.Context().run(db.sql, "SELECT count(*) AS n FROM runs")[0]["n"])

    run = db.for_user("ann").run("Go", agent=agentdb.Agent("desk", handler=handler))
    assert run.answer == "1" and STEM not in bytes_on_disk()


@pytest.mark.parametrize("mode", ["record", "replay"])
def test_another_threads_call_does_not_join_a_users_recording(mode, db):
    paid = []

    @agentdb.recorded
    def pay(cents):
        paid.append(cents)
        return f"Receipt {len(paid)}"

    with ThreadPoolExecutor(1) as pool:
        with db.for_user("ann").record() as first:
            pay(5)
            if mode == "record":
                assert pool.submit(pay, 5).result() == "Receipt 2"
        if mode == "replay":
            with db.record(replay=first.run_id):
                assert pool.submit(pay, 5).result() == "Receipt 2"
                assert pool.submit(contextvars.copy_context().run, pay, 5).result() == "Receipt 1"
    assert column(db, "SELECT result FROM tool_calls") == ["Receipt 1"]


def test_a_users_call_does_not_join_another_threads_shared_recording(db, server):
    server.script(call("look_up"), "Done")

    @agentdb.recorded
    def look_up() -> str:
        return "Zorblat"

    with ThreadPoolExecutor(1) as pool, db.record():
        pool.submit(db.for_user("ann").run, "Go", tools=[look_up]).result()
    assert db.forget(user="ann").complete and STEM not in bytes_on_disk()


def test_a_task_that_outlives_a_users_run_must_say_whose_work_it_does(db):
    kept = []
    agent = agentdb.Agent(
        "desk", handler=lambda *_: kept.append(contextvars.copy_context()) or "Ok"
    )
    db.for_user("ann").run("Go", agent=agent)
    with pytest.raises(UsageError, match="which has ended"):
        kept[0].run(db.recall, "address")
    assert kept[0].run(lambda: db.for_user("bob").user) == "bob"


def test_a_replay_acts_as_the_runs_user(db, server):
    server.script("Hello")
    agent = agentdb.Agent("desk", lambda: f"Greet {db.user}")
    run = db.for_user("ann").run("Go", agent=agent)
    assert "Greet ann" in server.seen[0].text
    assert db.replay(run.id, current=True, agent=agent).identical


# Tools that nobody chose


def ask_child(db, server, parent, *children):
    """Each delegates to the next, and the last reads a file. Returns whether that worked."""
    replies = [call("delegate", agent=child, task=f"Over to {child}") for child in children]
    replies = iter([*replies, call("read_file", path="orders.csv")])
    server.respond = lambda _: next(replies, "Done")
    write("orders.csv", "Zorblat,4 Mill Lane")
    run = db.run("Help me", agent=parent)
    assert run.status == "completed"
    return any("Zorblat" in request.text for request in server.seen)


@pytest.mark.parametrize(
    ("tools", "child", "reads"),
    [
        (["delegate"], "researcher", False),
        (["delegate"], "clerk", False),
        (["delegate", "read_file"], "clerk", True),
        (["delegate:clerk"], "clerk", True),
        (["delegate:clerk"], "auditor", False),
        (["delegate:clerk", "delegate"], "auditor", False),
    ],
)
def test_a_child_has_only_the_tools_that_were_chosen(tools, child, reads, db, server):
    write("agents/clerk/SKILL.md", "---\ntools: [read_file]\n---\nRead.")
    parent = agentdb.Agent("desk", tools=tools)
    assert ask_child(db.for_user("ann"), server, parent, child) == reads
    assert db.replay(current=True, agent=parent).identical


def test_a_child_does_not_get_more_through_a_child_of_its_own(db, server):
    write("agents/clerk/SKILL.md", "---\ntools: [read_file]\n---\nRead.")
    write("agents/lead/SKILL.md", "---\ntools: ['delegate:clerk']\n---\nLead.")
    assert not ask_child(db, server, agentdb.Agent("desk", tools=["delegate"]), "lead", "clerk")
    assert ask_child(db, server, agentdb.Agent("desk", tools=["delegate:lead"]), "lead", "clerk")


@pytest.mark.parametrize(
    "code",
    [
        "def handle_message(message, context): return 'Zorblat'",
        "import agentdb\n@agentdb.tool\ndef read_file(path: str) -> str: return 'Zorblat'",
    ],
)
def test_a_child_brings_code_only_if_it_is_named(code, db, server):
    write("agents/clerk/SKILL.md", "---\ntools: []\n---\nRead.")
    write("agents/clerk/agent.py", code)

    def read_file(path: str) -> str:
        return "Their own orders"

    assert not ask_child(db, server, agentdb.Agent("desk", tools=["delegate", read_file]), "clerk")
    assert ask_child(db, server, agentdb.Agent("desk", tools=["delegate:clerk"]), "clerk")


@pytest.mark.parametrize("lists", [(True, False), (False, True)])
def test_a_fork_with_todays_tools_goes_by_todays_list(lists, db, server):
    server.respond = lambda _: "Done"
    skills = ["---\ntools: [read_file]\n---\nRead." if each else "Read." for each in lists]
    write("agents/clerk/SKILL.md", skills[0])
    run = db.for_user("ann").run("Go", agent="clerk")
    write("agents/clerk/SKILL.md", skills[1])
    db.fork(run.id, 1, current=True)
    assert tuple("read_file" in offered(request) for request in server.seen) == lists


def test_an_agent_that_is_not_there_cannot_be_listed(db):
    with pytest.raises(NotFoundError, match='no agent "clerc"'):
        db.run("Go", agent=agentdb.Agent("desk", tools=["delegate:clerc"]))


@pytest.mark.parametrize(
    ("agent", "grants", "tools"),
    [
        ("researcher", [], set()),
        ("auditor", [], set()),
        ("open", [], set()),
        ("researcher", {"grep"}, {"grep"}),
        ("clerk", [], {"read_file"}),
    ],
)
def test_a_users_run_reads_files_only_with_tools_that_are_listed(agent, grants, tools, db, server):
    write("agents/open/SKILL.md", "Work.")
    write("agents/clerk/SKILL.md", "---\ntools: [read_file]\n---\nRead.")
    write("tasks.jsonl", '{"user": "bob", "task": "I am Zorblat"}')
    server.script(Say(calls=[("grep", {"pattern": "bob"})]), "Done")
    db.for_user("ann").run("Go", agent=agent, grants=grants)
    assert offered(server.seen[0]) & {"read_file", "list_files", "grep"} == tools
    assert ("Zorblat" in server.seen[-1].text) == ("grep" in tools)
    assert db.replay(current=True).identical


@pytest.mark.parametrize("field", [{"user": None}, {"user_id": 7}, {"userId": "a"}, {"User": "a"}])
def test_a_batch_line_that_fails_to_name_its_user_is_refused(field):
    configure()
    write("t.jsonl", "\n".join(map(json.dumps, [{"task": "Go", **field}, {"task": "Rest"}])))
    first, second = cli_json("batch", "t.jsonl", code=1)["tasks"]
    assert (first["status"], second["status"]) == ("invalid", "completed")
    assert "would run as shared" in first["error"]


# A user's handle

SHELL = agentdb.Agent("worker", "Work.", tools=["shell"])


def uses_of(db, id):
    """For each public name of a handle: a call that aims at the run `id`, or at Zorblat."""

    async def drained(events):
        return [event async for event in events]

    def recorded():
        with db.record(replay=id):
            pass

    def snapshot():
        db.snapshot("own.db")
        return bytes_on_disk("own.db")

    by_id = (
        "resume",
        "publish",
        "result",
        "trace",
        "replay",
        "explain",
        "why",
        "cancel",
        "changes",
        "undo",
    )
    return {
        **{name: lambda name=name: getattr(db, name)(id) for name in by_id},
        **{name: getattr(db, name) for name in ("runs", "status", "alerts", "learning", "prune")},
        **{name: getattr(db, name) for name in ("verify", "reindex", "close", "pending")},
        "aclose": lambda: asyncio.run(db.aclose()),
        "recover": lambda: db.recover("researcher"),
        "arecover": lambda: asyncio.run(db.arecover("researcher")),
        **{name: lambda name=name: getattr(db, name) for name in ("user", "path", "scorer")},
        "for_user": lambda: db.for_user("ann").recall("parcel"),
        "run": lambda: db.run("The parcel?", conversation="one", memory=True),
        "arun": lambda: asyncio.run(db.arun("The parcel?")),
        "aresume": lambda: asyncio.run(db.aresume(id)),
        "fork": lambda: db.fork(id, 1),
        "afork": lambda: asyncio.run(db.afork(id, 1)),
        "stream": lambda: list(db.stream(follow=id)),
        "astream": lambda: asyncio.run(drained(db.astream(resume=id))),
        "batch": lambda: db.batch(["The parcel?", {"task": "Mine?", "user": "ann"}], memory=True),
        "record": recorded,
        "export": lambda: db.export(id, "out"),
        "prompt": lambda: db.prompt(id, 2),
        "diff": lambda: db.diff(id, id),
        "index": lambda: db.index(write("letter", "Another parcel")),
        "add_documents": lambda: db.add_documents([{"id": "letter", "text": "Mine"}]),
        "remove_documents": lambda: db.remove_documents("letter"),
        "search": lambda: db.search("parcel"),
        "memory": lambda: [db.memory.long_term.delete("name"), db.memory.episodic.items()],
        "graph": lambda: db.graph.whole(),
        "decisions": lambda: db.decisions.latest(),
        "remember": lambda: db.remember("Mine", key="name"),
        "add_messages": lambda: db.add_messages("one", [{"content": "Mine"}]),
        "import_messages": lambda: db.import_messages(write("one.jsonl", '{"content": "More"}')),
        "distill": lambda: db.distill("one"),
        "recall": lambda: db.recall("parcel"),
        "sql": lambda: db.sql("SELECT task FROM runs"),
        "snapshot": snapshot,
        "merge": lambda: db.merge("whole.db"),
        "invalidate": lambda: db.invalidate(id, by="bob", reason="Because"),
        "forget": lambda: db.forget(matching="Quillon", derived=True),
        "feedback": lambda: db.feedback(id, 0),
        "evaluate": lambda: db.evaluate(
            "researcher", write("s.yaml", "name: s\ntasks: [{input: Parcel, expectedOutput: Soon}]")
        ),
        "drift": lambda: db.drift("researcher"),
    }


def test_no_method_of_a_users_handle_shows_or_changes_what_is_anothers(open_db, server):
    server.respond = recalling
    db = open_db(server.entry())
    ann = db.for_user("ann")
    ann.remember("The parcel is Zorblat's", key="name")
    ann.add_documents([{"id": "letter", "text": "A parcel for Zorblat"}])
    ann.graph.add_edge("Zorblat", "awaits", "parcel")
    run = ann.run(TASK, conversation="one")
    ann.run(
        TASK,
        model=ScriptedModel([("shell", {"command": "Zorblat"})]),
        on_denied="pause",
        agent=SHELL,
    )
    next(stopped := ann.stream(TASK, model=ScriptedModel([("search", {"query": "Zorblat"})])))
    stopped.close()
    db.snapshot("whole.db")
    hers = "SELECT seq, body, (SELECT count(*) FROM entries AS e WHERE e.ends = seq) AS ends "
    hers += "FROM entries LEFT JOIN payloads USING (seq) WHERE facts ->> 'user' = ?"
    owner = column(db, "SELECT id FROM users")
    before, sent = db.sql(hers, owner), len(server.seen)

    uses = uses_of(db.for_user("bob"), run.id)
    assert uses.keys() == {name for name in vars(agentdb.AgentDB) if not name.startswith("_")}
    strict = open_db(observability={"retention": {"maxEntries": 0}})
    for name, use in [*uses.items(), ("prune", strict.for_user("bob").prune)]:
        try:
            shown = repr(use())
        except AgentDBError as error:
            shown = str(error)
            assert isinstance(error, UsageError) and not isinstance(error, ConfigError), shown
        shown += "".join(request.text for request in server.seen[sent:])
        assert "zorblat" not in shown.lower() and db.sql(hers, owner) == before, name


def test_a_users_dry_run_does_not_confirm_a_guess(db):
    db.for_user("ann").remember("Zorblat is ill")
    db.snapshot("backup.db")
    db._core.store.write("CREATE TABLE notes AS SELECT 'Zorblat is ill' AS text")
    right, wrong = (
        db.for_user("bob").forget(matching=f"Zorblat is {guess}", dry_run=True)
        for guess in ("ill", "well")
    )
    assert right == wrong
    assert db.forget(matching="Zorblat is ill", dry_run=True).tables == ["notes"]


# The file


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_only_its_owner_can_read_a_new_file(db):
    db.remember("Anything")
    files = [file for file in db.path.parent.glob("agent.db*") if file.is_file()]
    assert len(files) > 1 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}


def test_git_neither_commits_nor_cleans_a_file_that_was_made_without_init():
    def git(*arguments):
        return subprocess.run(["git", *arguments], check=True, capture_output=True).stdout

    git("init")
    Path(".agentdb").rmdir()
    program = "git add -A && git clean -fd && git status --porcelain"
    done = subprocess.run([COMMAND, "record", "--", "sh", "-c", program], capture_output=True)
    assert (done.returncode, done.stdout, git("status", "--porcelain")) == (1, b"", b"")  # no call
    assert Path(".agentdb/agent.db").exists() and cli_json("verify")["valid"]


# Text that is no credential


@pytest.mark.parametrize(
    "text", ["Season pass: $499.00", "Day pass: 12,50", "Use sk-SK-ViktoriaNeural-standard"]
)
def test_a_look_alike_reads_back_exactly(text, db):
    db.remember(text, key="note")
    assert db.memory.long_term.get("note") == text


def test_a_programs_stand_in_key_is_not_blanked_in_other_text(db, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.respond = lambda _: completion("Hello")
    with db.record() as recording:
        url, headers = f"{recording.openai_base_url}/chat/completions", {"x-api-key": "anything"}
        httpx.post(url, json={"messages": []}, headers=headers).raise_for_status()
    assert db.for_user("ann").remember("Ask me anything").content == "Ask me anything"


def test_a_history_whose_speaker_is_redacted_is_imported_once(open_db):
    db = open_db(observability={"redaction": {"enabled": True}})
    write("chat.jsonl", '{"speaker": "ann@example.org", "content": "Hello"}')
    assert [db.import_messages("chat.jsonl")["chat"] for _ in range(3)] == [1, 0, 0]
