"""A sealed value stays with those who may have it, and arrives whole, wherever it is taken."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import bytes_on_disk, write
from support.server import Say, call

import agentdb
from agentdb.errors import UsageError
from agentdb.langgraph import Saver
from agentdb.redact import PLACEHOLDER

WIFI, EMAIL = "Tr0ub4dor&3x", "ann@mail.example"
LINK = "https://labels.example/r?sig=q7Zk29fLm3Xw81pRt5Vb"
PEM = "-----BEGIN " + f"PRIVATE KEY-----\n{'MIIEow' * 10}\n{'Zm9v' * 8}\n-----END PRIVATE KEY-----"
PERSONAL = {"observability": {"redaction": {"enabled": True}}}
KEY_FILE = Path(".agentdb/agent.db-redaction.key")


def is_stored(value):
    return value.lower().encode() in bytes_on_disk()


def shown(request):
    return PLACEHOLDER.search(request.text)[0]


@pytest.mark.parametrize("how", ["a run in a tool", "instructions"])
def test_a_documents_password_reaches_no_model(how, db, server):
    def ask():
        return db.run("Look it up").answer

    def respond(request):
        if request.results:
            return shown(request)
        return call("ask") if '"ask"' in request.text else call("search", query="guest")

    def instructions():
        return "" if how != "instructions" else db.search("guest")[0].content

    db.add_documents([f"Guest Wi-Fi password: {WIFI}"])
    server.respond = respond
    assert db.run("Go", agent=agentdb.Agent("a", instructions, tools=[ask])).answer == WIFI
    assert not any(WIFI in seen.text for seen in server.seen) and not is_stored(WIFI)


def test_a_files_password_stays_hidden_where_it_stands_alone_and_is_kept_by_an_edit(db, server):
    def respond(request):
        edit = {"path": "run.sh", "old": "login", "new": "sign_in"}
        steps = [call("read_file", path="conf.yml"), call("read_file", path="run.sh")]
        if len(request.results) == 2:
            return call(
                "edit_file", **edit | {n: f"{edit[n]} {shown(request)}" for n in ("old", "new")}
            )
        return [*steps, None, "Done."][len(request.results)]

    write("conf.yml", f"password: {WIFI}\n")
    script, server.respond = write("run.sh", f"login {WIFI}\n"), respond
    db.run("Go", grants=["edit_file"])
    assert script.read_text() == f"sign_in {WIFI}\n"
    assert WIFI not in server.seen[-1].text and not is_stored(WIFI)


def test_a_repeat_is_sealed_wherever_it_is_given(db, server):
    tools = [agentdb.tool(lambda: "Paid", name="pay", protected=True)]
    server.script(call("pay"), "No.", "Forked.", "Again.")
    run = db.run(f"password: {WIFI}", conversation="c", tools=tools, on_denied="pause")
    db.resume(run.id, tools=tools, deny={run.pending[0].id: f"Not with {WIFI}"})
    db.fork(run.id, 2, tools=tools, instruction=f"Try {WIFI}")
    db.run(f"It was {WIFI}", conversation="c")
    twice = {"password": WIFI, "again": WIFI}
    assert db.add_messages("d", [{"content": "Hi", "metadata": twice}])[0].metadata == twice
    db.graph.add_node("n", label=LINK, properties=twice)
    assert db.graph.node("n").properties == twice and LINK not in db.graph.export()
    assert not is_stored(WIFI)


def test_a_private_key_arrives_whole_in_arguments_files_and_typed_answers(db, server):
    @dataclass
    class Answer:
        key: str

    def respond(request):
        key = shown(request) if request.results else ""
        return [
            call("account"),
            Say(
                calls=[("use", {"key": key}), ("write_file", {"path": "k", "content": f"{key}\nb"})]
            ),
            None,
            json.dumps({"key": key}),
        ][len(request.results)]

    def account():
        return {"private_key": PEM}

    def use(key: str):
        got.append(key)

    got, server.respond = [], respond
    run = db.run("Go", tools=[account, use], grants=["use", "write_file"], output=Answer)
    assert got == [PEM] == [run.output.key] and Path("k").read_text() == f"{PEM}\nb"


def test_a_handler_gets_back_a_secret_of_the_hosts(open_db, monkeypatch):
    def handler(_, context):
        context.memory.set("k", secret)
        got.extend([context.step("sign", lambda: header), context.memory.get("k")])
        return "Done."

    monkeypatch.setenv("SHOP_API_KEY", secret := "q7Zk29fLm3Xw81pRt5Vb")
    got, header = [], f"Authorization: Bearer acct42.{secret}"
    open_db().run("Go", agent=agentdb.Agent("a", handler=handler))
    assert got == [header, secret] and not is_stored(secret)


def test_a_results_limit_counts_what_the_model_gets(db, server):
    def links():
        return "\n".join(f"{LINK}{number}{'x7Qz' * 250}" for number in range(500))

    server.script(call("links"), "Done.")
    db.run("Go", tools=[links])
    assert 30_000 < len(server.seen[-1].results[0]) < 41_000


def test_a_phrase_is_erased_across_a_sealed_value(db):
    db.remember(f"The password: {WIFI} opens the cellar at six", key="k")
    assert db.forget(matching=f"{WIFI} opens the cellar").complete
    assert db.memory.long_term.get("k") == "The password: [erased] at six"


def test_a_graph_does_not_bring_back_what_was_erased(db):
    from langgraph.graph import START, MessagesState, StateGraph

    graph = StateGraph(MessagesState).add_node("n", lambda _: {}).add_edge(START, "n")
    graph, thread = graph.compile(Saver(db)), {"configurable": {"thread_id": "t"}}
    graph.invoke({"messages": [f"password: {WIFI} now"]}, thread)
    placeholder = PLACEHOLDER.search(str(db.sql("SELECT body FROM payloads")))[0]
    db.forget(matching=WIFI)
    graph.invoke({"messages": [placeholder]}, thread)
    assert WIFI not in str(graph.get_state(thread).values)


def test_without_the_key_nothing_is_missed_in_silence_and_nothing_is_lost(open_db, tmp_path):
    with open_db(**PERSONAL) as db:
        db.for_user(EMAIL).remember("Hers")
        db.remember(f"password: {WIFI}", key="old")
    kept = KEY_FILE.rename(tmp_path / "key")
    with open_db(**PERSONAL) as db:
        db.remember(LINK, key="new")
        erasure = db.forget(matching=WIFI)
        assert erasure.locked_values and not erasure.complete
        for act in (lambda: db.forget(user=EMAIL), lambda: db.for_user(EMAIL).remember("More")):
            with pytest.raises(UsageError, match="REDACTION_KEY"):
                act()
    kept.replace(KEY_FILE)
    memory = open_db(**PERSONAL).memory.long_term
    assert (memory.get("old"), memory.get("new")) == (f"password: {WIFI}", LINK)


def test_a_snapshot_of_a_file_in_memory_gets_its_key(open_db):
    db = open_db(path=":memory:")
    db.remember(LINK, key="link")
    db.snapshot("kept.db")
    assert open_db(path="kept.db").memory.long_term.get("link") == LINK


def test_no_cut_goes_through_a_placeholder(db, server):
    links = [{"parcel": number, "url": f"{LINK}{number}"} for number in range(200)]
    db.add_documents([json.dumps(links, separators=(",", ":"))])
    db.add_documents([{"id": "page.md", "text": f"# Labels at {LINK}\n\nSee there."}])
    for lead in range(350, 375, 8):
        server.script("Done.")
        db.run(f"{'parcel ' * 60}"[:lead] + f" {LINK} and more words to cut off", memory=True)
    read = [db.search("parcel url", 50), db.memory.episodic.items(), db.graph.whole()]
    assert all(read) and "[RE" not in repr(read)
