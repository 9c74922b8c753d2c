"""What `forget` must leave alone, what it must report, and what must not come back."""

import base64
import io
import json
import random
import re
import shutil
from pathlib import Path

import pexpect
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from support import (
    COMMAND,
    assert_sound,
    bytes_on_disk,
    cli,
    cli_json,
    column,
    configure,
    results,
    write,
)
from support.erasure import payloads_of
from support.server import Say, call

import agentdb
from agentdb.errors import NotFoundError, UsageError
from agentdb.langgraph import Saver, Store

NAME = "Zorblattings"
STEM = b"zorblat"


def chat(db, thread, *messages):
    reply = AIMessage("zzz", tool_calls=[{"name": "qqq", "args": {}, "id": "jjj"}])
    graph = StateGraph(MessagesState).add_node("node", lambda _: {"messages": [reply]})
    compiled = graph.add_edge(START, "node").compile(Saver(db))
    return compiled.invoke({"messages": list(messages)}, {"configurable": {"thread_id": thread}})


# Find


@pytest.mark.parametrize(
    ("text", "spared", "found"),
    [
        ("Ted", "They United, and started it", "Ask TED's team"),
        ("Don", "I don't know", "Don't-care Don"),
        ("Jose", "Jose\u0301 signs", "jose_luis signs"),
        ("10425", "9104250 or 3.10425 or 10425.5", "7,10425,3"),
        ("10425", "v10425x", "It came to 10425.0."),
        ("425", "10,425 of them", "Room 425, floor 4"),
        ("1234", "550e8400-1234-41d4-a716-446655440000", "PIN 1234-5"),
        ("1234", "lc_550e8400-1234-41d4-a716-446655440000_1", "PIN_1234"),
        ("10.0.0.1", "10001, 10.0.0.15, 110.0.0.1 and [10, 0, 0, 1]", "at 10.0.0.1:80."),
        ("4111 1111", "94111 11112", "41111111"),
        ("ann@x.com", "jo.ann@x.com and ann@x.com.au", "<ann@x.com>."),
        (
            "Annabel",
            base64.b64encode(b"to Annabelle").decode(),
            base64.b64encode(b"to Annabel.").decode(),
        ),
        ("Bob", "data:image/png;base64,iVBOR/Bob+w0KGgo=", "https://x.test/Bob/1"),
        ("\u7530\u4e2d", "\u7530\u3093\u307c\u306e\u4e2d", "ID\u7530\u4e2d\u3055\u3093"),
    ],
)
def test_a_text_matches_whole_words_only(text, spared, found, db):
    db.add_messages("c", [{"content": f"Note {spared}"}, {"content": f"Note {found}"}])
    db.forget(matching=text)
    first, second = (message.content for message in db.memory.messages("c"))
    assert first == f"Note {spared}" and second.count("[erased]") == 1


def test_one_character_is_too_little_in_any_script(db):
    with pytest.raises(UsageError, match="two in a script without spaces"):
        db.forget(matching="\u4e2d")


def test_a_number_that_only_holds_the_digits_stays_a_number(db):
    db.remember("Orders", key="k", metadata={"a": 9104250, "b": 10425, "c": True})
    db.forget(matching="10425")
    db.forget(matching="true")
    assert db.memory.long_term.items()[0].metadata == {"a": 9104250, "b": "[erased]", "c": True}


@pytest.mark.untraced
def test_no_word_of_ours_or_of_a_frameworks_matches(db, server):
    """The user's own words here are one letter, thrice. Every other word in the file is tried."""
    db.index(write("zzz/qqq.md", "# Qqq\n\nQqq zzz www."))
    db.remember("qqq zzz", key="kkk")
    db.graph.add_edge("qqq", "rrr", "zzz")
    db.graph.add_node("nnn")
    db.memory.preference.set("ppp", "qqq")
    for agent in ("researcher", "reviewer", "auditor", "architect", "researcher"):
        run = db.run("qqq zzz", agent=agent, provider="local", conversation="ccc", memory=True)
    db.feedback(run.id, 0.9)
    for mode in ("explore", "iterate", "plan"):
        db.run("qqq zzz", provider="local", mode=mode, memory=True)
    calls = [(tool, {"query": query}) for tool in ("search", "recall") for query in ("qqq", "jjj")]
    calls += [("read_file", {"path": f"zzz/{name}.md"}) for name in ("qqq", "jjj")]
    calls += [("remember", {"text": "vvv"}), ("graph", {"node": "qqq"}), ("search", {"jjj": 1})]
    calls += [("record_decision", {"decision": "qqq"}), ("grep", {"pattern": "jjj"}), ("jjj", {})]
    calls += [("list_files", {"glob": "*.jjj"}), ("write_file", {"path": "jjj", "content": "jjj"})]
    agent = agentdb.Agent("aaa", "qqq", tools=sorted({tool for tool, _ in calls} - {"jjj"}))
    for options in ({}, {"grants": ["write_file"]}, {"on_denied": "pause"}):
        server.script(Say(calls=calls), *["qqq"] * ("on_denied" not in options))
        db.run("qqq", agent=agent, **options)
    chat(db, "ttt", HumanMessage("qqq"))
    Store(db).put(("qqq",), "zzz", {"jjj": "qqq"})
    bodies = " ".join(column(db, "SELECT body FROM payloads"))
    words = {word.lower() for word in re.findall(r"(?<![\w\\])[A-Za-z]{3,}\b", bodies)}
    tried = [word for word in words if len(set(word)) > 1]
    matching = {word for word in (*tried, "Ann") if db.forget(matching=word, dry_run=True).erased}
    # The keys of the graph's input, and of a node's properties, are in users' JSON.
    assert len(tried) > 400 and matching == {"messages", "path"}


def test_a_programs_protocol_does_not_match_but_its_users_json_does(db, server, monkeypatch):
    import httpx
    from support.recording import completion

    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.script(completion("Hi."))
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 512}
    with db.record() as recording:
        url = f"{recording.openai_base_url}/chat/completions"
        httpx.post(url, json=body | {"metadata": {NAME: 1}})
    counts = {w: db.forget(matching=w, dry_run=True).erased for w in ("Max", "user", "512", NAME)}
    assert counts == {"Max": 0, "user": 0, "512": 0, NAME: 1}


def test_binary_data_in_a_thread_does_not_match(db):
    noise = random.Random(1).randbytes(3000)
    encoded = base64.b64encode(noise).decode()
    image = {"type": "image", "base64": f"{encoded[:400]}/Bob+{encoded[405:]}"}
    chat(db, "t", HumanMessage([image], additional_kwargs={"raw": noise + b" Bob "}))
    before = payloads_of(db)
    assert db.forget(matching="Bob").complete and payloads_of(db) == before


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photos_metadata_matches_and_its_pixels_do_not(format, db):
    from PIL import Image

    def photo(artist):
        exif, file = Image.Exif(), io.BytesIO()
        exif[0x013B] = artist
        Image.frombytes("L", (200, 200), random.Random(1).randbytes(40_000)).save(
            file, format, exif=exif
        )
        data = file.getvalue()
        return agentdb.Attachment(data[:-999] + b" Bob " + data[-994:], f"image/{format.lower()}")

    db.add_messages("c", [{"content": "Look", "attachments": [photo(a)]} for a in ("Bobby", "Bob")])
    assert db.forget(matching="Bob").erased == 1
    assert [b"Bobby" in data for data in column(db, "SELECT data FROM attachment_bytes")] == [True]


@pytest.mark.parametrize("word", ["architect", "default", "search", "Task"])
def test_a_users_text_matches_though_it_is_one_of_our_words(word, db):
    db.run("Go", agent="architect", provider="local", memory=False)
    db.remember(word)
    assert db.forget(matching=word).complete and db.memory.long_term.items() == []
    assert_sound(db)


def test_a_short_prefix_and_a_key_that_is_gone_name_nothing(db):
    for n in range(300):
        db.for_user("ann").remember(f"Fact {n}")
    db.remember("A host", key="cb:host")
    db.forget("cb:host")
    before, id = payloads_of(db), db.for_user("ann").memory.long_term.items()[0].id
    for name in ("4", "cb:host", id[:7], f"{id[:8]}:host", ""):
        for act in (db.forget, lambda name: db.invalidate(name, by="ops", reason="Wrong")):
            with pytest.raises(NotFoundError):
                act(name)
    assert payloads_of(db) == before and db.forget(id[:8]).erased == 1


@pytest.mark.parametrize("name", ["id", "conversation", "matching", "user"])
def test_an_argument_that_is_none_is_refused(name, db):
    db.for_user("dan").remember("Dan's own")
    other = {"matching": "own"} if name == "user" else {"user": "dan"}
    with pytest.raises(UsageError, match=f"{name} is None"):
        db.forget(**{name: None}, **other)
    assert db.verify().erased == 0


# Erase


def test_one_of_many_similar_runs_goes_and_the_others_keep_their_words(db, server):
    server.respond = lambda r: "Your refund is on its way." if r.results else call("list_files")
    runs = [db.run(f"Where is the refund for order {1000 + n}?", memory=True).id for n in range(12)]
    erasure = db.forget(runs[0])
    assert b"order 1000" not in bytes_on_disk() and erasure.shown_to
    assert column(db, "SELECT answer FROM runs") == [None] + ["Your refund is on its way."] * 11
    assert column(db, "SELECT count(result) FROM tool_calls") == [11]
    assert column(db, "SELECT count(reply) FROM model_calls WHERE reply != ''") == [11]


def test_any_version_of_a_key_takes_them_all(db):
    db.remember(f"{NAME} signs", key="signer")
    db.remember("Bo counts", key="signer", namespace="other")
    assert db.forget(db.remember("Quixwarbler signs", key="signer").id).complete
    assert STEM not in bytes_on_disk() and b"quixwar" not in bytes_on_disk()
    assert column(db, "SELECT content FROM memories") == ["Bo counts"]


def test_a_run_owns_only_what_it_added(db, server):
    db.graph.add_edges((f"n{n}", "knows", f"m{n}") for n in range(500))
    older = db.remember("Tea is at four")

    def unlink() -> str:
        """Remove an edge."""
        db.graph.add_edges([("run", "adds", NAME), ("run", "drops", "this")])
        db.graph.remove_edge("run", "drops", "this")
        return str(db.graph.remove_edge("n7", "knows", "m7"))

    server.script(call("unlink"), call("remember", text="Tea is at four"), "Done.")
    run = db.run("Tidy up", tools=[unlink], memory=True)
    db.snapshot("one.db", run=run.id)
    assert b'"m499"' not in bytes_on_disk("one.db")
    assert b'"source":"user"' not in bytes_on_disk("one.db")
    db.forget(run.id)
    assert column(db, "SELECT count(*) FROM graph_edges") == [499] and STEM not in bytes_on_disk()
    assert db.memory.long_term.items() == [older]


def test_a_memory_goes_with_the_steps_that_wrote_it(db, server):
    server.script(call("remember", text=f"{NAME} is vegan", key="diet"), "Noted.")
    run = db.run("Note what I eat", memory=True)
    assert db.forget("diet").shown_to == [run.id] and STEM not in bytes_on_disk()


def test_a_text_is_cut_out_of_a_task_an_answer_and_a_memory(db, server):
    fact = db.remember(f"{NAME} is allergic to nuts", key="allergy")
    Store(db).put(("people",), "1", {"name": NAME, "likes": "tea"})
    server.script(f"{NAME} must avoid nuts.")
    run = db.run(f"What must {NAME} avoid?")
    db.forget(matching=NAME)
    db.forget(matching="avoid")
    assert STEM not in bytes_on_disk() and b"avoid" not in bytes_on_disk()
    assert db.sql("SELECT task, answer FROM runs") == [
        {"task": "What must [erased] [erased]?", "answer": "[erased] must [erased] nuts."}
    ]
    (hit,) = db.recall("allergic", tiers=["long_term"])
    assert (hit.id, hit.content) == (fact.id, "[erased] is allergic to nuts")
    assert Store(db).get(("people",), "1").value == {"name": "[erased]", "likes": "tea"}
    db.forget(run.id)
    db.forget(fact.id)
    assert b"nuts" not in bytes_on_disk() and db.verify().valid


def test_a_run_that_was_shown_another_part_of_a_document_still_replays(db, server):
    filler = "\n".join(f"Line {n} says nothing at all." for n in range(400))
    db.index(write("long.md", f"# Staff\n\n{NAME} signs.\n\n{filler}\n\nThe walrus sleeps."))
    server.script(call("search", query="walrus"), "Asleep.", call("search", query="signs"), "Yes.")
    far, near = (db.run(task, memory=False).id for task in ("The walrus?", "Who signs?"))
    assert db.forget(matching=NAME).shown_to == [near]
    assert results(db) == {far: "identical", near: "unavailable"}
    assert db.forget("long.md").shown_to == [far, near] and b"walrus sleeps" not in bytes_on_disk()


def test_a_fact_outlives_another_part_of_its_message_or_is_distilled_again(db, server):
    db.add_messages("c", [{"content": "My number is 555 0134, and I am allergic to nuts"}])
    reply = json.dumps({"facts": [{"text": "The user is allergic to nuts", "messages": [1]}]})
    server.script(reply, reply)
    run = db.distill("c").run_id
    assert db.forget(matching="555 0134").shown_to == [run] and b"555 0134" not in bytes_on_disk()
    assert len(db.memory.long_term.items()) == 1 and not db.distill("c").messages
    assert db.forget(matching="555 0134", derived=True).complete
    assert db.memory.long_term.items() == [] and db.distill("c").added == 1
    erasure = db.forget(db.memory.long_term.items()[0].id, derived=True)
    assert [item.kind for item in erasure.others] == ["message"] and not db.distill("c").messages


def test_deleting_a_thread_takes_its_bytes(db):
    chat(db, "one", HumanMessage(NAME))
    chat(db, "two", HumanMessage("Hello"))
    Saver(db).delete_thread("one")
    assert STEM not in bytes_on_disk() and len(chat(db, "two")["messages"]) == 3


# Report


@pytest.mark.parametrize("how", ["id", "key", "matching", "user"])
def test_a_run_that_may_have_repeated_it_is_named_until_its_words_go(how, db, server):
    alice = db.for_user("alice")
    fact = alice.remember("Alice has diabetes", key="health")

    def look_up() -> str:
        """Read her record."""
        return alice.memory.long_term.get("health")

    server.script(call("look_up"), "She is diabetic.", "As I said: diabetic.", "Blue.")
    first = db.run("Is she ill?", tools=[look_up], memory=True)
    second, other = db.run("Is she ill?", memory=True), db.run("Name a colour", memory=False)
    named = {
        "id": {"id": fact.id},
        "key": {"id": "health", "user": "alice"},
        "matching": {"matching": "diabetes"},
        "user": {"user": "alice"},
    }[how]
    erasure = db.forget(**named)
    assert first.id in erasure.shown_to and not erasure.complete
    assert b"diabetes" not in bytes_on_disk() and db.result(first.id).answer == "She is diabetic."
    assert db.forget(**named, derived=True).complete and b"diabetic" not in bytes_on_disk()
    assert db.result(second.id).answer is None and results(db)[other.id] == "identical"


def test_a_run_whose_steps_were_pruned_is_named_too(open_db, server):
    db = open_db(server.entry(), observability={"retention": {"maxEntries": 1}})
    fact = db.remember("Alice has diabetes")
    server.script("She is diabetic.", "Blue.")
    run, _ = db.run("Has Alice diabetes?"), db.run("Name a colour", memory=False)
    assert db.verify().pruned and db.forget(fact.id).shown_to == [run.id]
    assert db.forget(fact.id, derived=True).complete and b"diabetic" not in bytes_on_disk()


def test_a_copy_is_found_though_what_it_quotes_was_pruned(db, server):
    db.remember(f"{NAME} signs the cheques", key="signer")
    server.script("Someone does.")
    db.run("Who signs the cheques?")
    db.memory.long_term.delete("signer")
    assert db.prune().memories == 1 and STEM in bytes_on_disk()
    db.forget(matching=NAME)
    assert STEM not in bytes_on_disk()


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_at_a_terminal_the_command_asks_about_what_runs_wrote(answer, db, server):
    configure()
    db.remember("Alice has diabetes", key="health")
    server.script("She is diabetic.")
    run = db.run("How is Alice's health?")
    with pexpect.spawn(COMMAND, ["forget", "health"], encoding="utf-8") as child:
        child.expect("Erase it for good")
        assert run.id[:8] in child.before
        child.sendline("yes")
        child.expect("Erase that too")
        child.sendline(answer)
        child.expect(pexpect.EOF)
    assert (child.exitstatus, b"diabetic" in bytes_on_disk()) == (
        (0, False) if answer == "yes" else (1, True)
    )
    again = cli("forget", "health", "--yes", code=2).stderr
    assert "--derived" in again and "erased earlier" in again
    assert cli_json("forget", "health", "--derived", "--yes")["complete"]


def test_every_reader_copes_with_a_run_that_lost_a_step_in_its_middle(history):
    db, runs = history
    assert db.forget(matching="thirty days").shown_to
    for run in runs.values():
        for read in (db.trace, db.result, db.replay):
            read(run.id)
        db.diff(run.id, runs["cited"].id)


# Keep out


@pytest.mark.parametrize("named", [{"id": "docs/staff.md"}, {"matching": NAME}], ids=str)
def test_indexing_the_same_file_again_keeps_it_out(named, db, heard):
    page = write("docs/staff.md", f"{NAME} signs. Tea is at four.")
    write("CONVENTIONS.md", f"Ask {NAME} first.")
    db.run("Who signs?", sources=["docs"], provider="local")
    db.forget("CONVENTIONS.md", derived=True)
    db.forget(**named, derived=True)
    kept = column(db, "SELECT text FROM documents")
    for path in (page, Path("CONVENTIONS.md")):
        write(path, path.read_text())  # it is touched, but says the same
    db.run("Who signs?", sources=["docs"], provider="local")
    assert STEM not in bytes_on_disk() and column(db, "SELECT text FROM documents") == kept
    assert kept or "was erased" in heard
    write(page, f"{NAME} signs again.")
    db.index("docs")
    assert column(db, "SELECT text FROM documents") == [f"{NAME} signs again."]


@pytest.mark.parametrize("named", [{"conversation": "chat"}, {"matching": NAME}, {}], ids=str)
def test_importing_the_same_history_again_keeps_it_out(named, db):
    said = [{"content": f"I am {NAME}"}, {"content": "Yes"}]
    ann = db.for_user("ann")
    ann.import_messages(write("chat.json", json.dumps(said)))
    db.forget(**named, user="ann")
    assert ann.import_messages("chat.json") == {"chat": 0}
    grown = write("chat.json", json.dumps([*said, {"content": "Yes"}]))
    assert ann.import_messages(grown) == {"chat": 1} and STEM not in bytes_on_disk()
    assert db.for_user("bob").import_messages(grown) == {"chat": 3}


@pytest.mark.parametrize("named", [("--matching", NAME), ("--user", "ann"), ("last",)], ids=str)
def test_a_batch_does_not_run_an_erased_line_again(named):
    configure()
    tasks = write("tasks.jsonl", json.dumps({"task": f"Who is {NAME}?", "user": "ann"}))
    cli("batch", tasks)
    cli("forget", *named, "--derived", "--yes")
    assert cli_json("batch", tasks)["erased"] == 1 and STEM not in bytes_on_disk()


def test_under_another_key_it_says_that_it_cannot_keep_anything_out(
    db, open_db, heard, monkeypatch
):
    db.add_documents([{"id": "a", "text": NAME}])
    db.forget("a")
    monkeypatch.setenv("AGENTDB_REDACTION_KEY", "another")
    open_db(path=shutil.copy(db.path, "copy.db")).add_documents(["Other words"])
    assert "under another redaction key" in heard


@pytest.mark.parametrize("redacting", [(False, True), (True, False)])
@pytest.mark.parametrize("how", ["user", "conversation", "id"])
def test_a_name_is_found_whether_or_not_it_was_redacted(how, redacting, open_db):
    name = "ann@example.org"
    for enabled in redacting:
        db, text = open_db(observability={"redaction": {"enabled": enabled}}), f"{NAME} {enabled}"
        if how == "conversation":
            db.add_messages(name, [{"content": text}])
        else:
            (db.for_user(name) if how == "user" else db).remember(text, key=name)
    assert db.forget(**{how: name}).complete and STEM not in bytes_on_disk()


def test_an_earlier_erasure_of_a_similar_text_is_not_taken_up_again(db, server):
    db.remember("The server is at 10.0.0.1")
    server.script("It is the usual box")
    run = db.run("Where is the server?")
    db.forget(matching="10.0.0.1")
    db.remember("The zip code is 10001")
    db.forget(matching="10001", derived=True)
    assert db.result(run.id).answer == "It is the usual box"
