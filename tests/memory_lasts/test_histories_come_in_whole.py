"""Histories in the formats of other tools, and the days of their messages."""

import json
import random
import zipfile
from datetime import UTC, date, datetime

import pytest
from support import column, write

from agentdb.errors import UsageError
from agentdb.memory.dates import periods_of

AT, UNIX = "2026-03-01T10:00:00.000Z", 1772359200
CALL = 'weather({"city": "Oslo"})'


def chatgpt(id):
    def node(role, parent, content, **more):
        message = {"author": {"role": role, "name": more.pop("name", None)}, "create_time": UNIX}
        return {"parent": parent, "message": message | {"content": content, **more}}

    def text(part):
        return {"content_type": "text", "parts": [part]}

    code = {"content_type": "code", "text": '{"city": "Oslo"}'}
    mapping = {
        "root": {"parent": None, "message": None},
        "s": node("system", "root", text("")),
        "old": node("user", "s", text("Rain in Olso?")),
        "a": node("user", "s", text("Rain in Oslo?")),
        "b": node("assistant", "a", code, recipient="weather"),
        "c": node("tool", "b", text("Dry"), name="weather"),
        "d": node("assistant", "c", text("No."), recipient="all"),
    }
    return {"title": "Weather", "conversation_id": id, "mapping": mapping, "current_node": "d"}


BLOCKS = [
    ("user", [{"type": "text", "text": "Rain in Oslo?"}]),
    ("assistant", [{"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Oslo"}}]),
    (
        "user",
        [{"type": "tool_result", "tool_use_id": "t", "content": [{"type": "text", "text": "Dry"}]}],
    ),
    ("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "No."}]),
]


def claude(id):
    senders = {"user": "human", "assistant": "assistant"}
    messages = [
        {"sender": senders[r], "text": "", "content": c, "created_at": AT} for r, c in BLOCKS
    ]
    return {"uuid": id, "name": "Weather", "chat_messages": messages}


def claude_code(id):
    lines = [
        {"type": r, "sessionId": id, "timestamp": AT, "message": {"role": r, "content": c}}
        for r, c in BLOCKS
    ]
    return [{"type": "summary", "summary": "Weather"}, *lines]


def codex(id):
    items = [
        {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "Rain in Oslo?"}],
        },
        {"type": "reasoning", "summary": []},
        {
            "type": "function_call",
            "name": "weather",
            "arguments": '{"city":"Oslo"}',
            "call_id": "t",
        },
        {"type": "function_call_output", "call_id": "t", "output": "Dry"},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "No."}],
        },
    ]
    lines = [{"timestamp": AT, "type": "response_item", "payload": item} for item in items]
    echo = {"type": "event_msg", "payload": {"type": "agent_message", "message": "No."}}
    return [{"type": "session_meta", "payload": {"id": id}}, *lines, echo]


def openai(id):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    messages = [
        {"sender": "user", "text": "Rain in Oslo?"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "t", "function": function}]},
        {"role": "tool", "tool_call_id": "t", "content": "Dry"},
        {"role": "assistant", "content": None, "refusal": "No."},
    ]
    return {"id": id, "messages": [message | {"timestamp": UNIX * 1000} for message in messages]}


@pytest.mark.parametrize("form", [chatgpt, claude, claude_code, codex, openai])
def test_each_format_comes_in_whole_apart_and_once(form, db, heard):
    chats = [form("one"), form("two")]
    is_lines = isinstance(chats[0], list)
    text = (
        "\n".join(map(json.dumps, chats[0] + chats[1])) if is_lines else json.dumps(chats, indent=1)
    )
    file = write("history.json", text)
    assert db.import_messages(file) == {"one": 4, "two": 4}
    assert db.import_messages(file) == {"one": 0, "two": 0}
    messages = db.memory.messages("two")
    assert [(m.role, m.content, m.at) for m in messages] == [
        ("user", "Rain in Oslo?", AT),
        ("assistant", CALL, AT),
        ("tool", "Dry", AT),
        ("assistant", "No.", AT),
    ]
    assert messages[1].metadata["tool_calls"][0]["arguments"] == {"city": "Oslo"}
    assert ("Left out of" in heard) is (form is not openai)


def test_an_export_may_stay_in_its_archive(db):
    with zipfile.ZipFile("export.zip", "w") as archive:
        archive.writestr("data/conversations.json", json.dumps([chatgpt("one")]))
    assert db.import_messages("export.zip") == {"one": 4}
    assert db.memory.messages("one")[2].speaker == "weather"


def test_chats_without_names_stay_apart_and_what_is_not_read_is_named(db, heard):
    chat = [{"from": "Ada", "text": "Hi", "date": "2026-03-01", "mood": "glad"}]
    assert db.import_messages(write("h.json", json.dumps([chat, chat]))) == {"h-1": 1, "h-2": 1}
    (message,) = db.memory.messages("h-2")
    assert (message.speaker, message.at[:10]) == ("Ada", "2026-03-01") and '"mood"' in heard


@pytest.mark.parametrize("seed", range(8))
def test_a_growing_history_is_never_doubled_or_thinned(seed, db):
    chance, history = random.Random(seed), []
    for minute in range(12):
        for _ in range(chance.randrange(3) + (not history)):
            at = {"at": f"2026-03-01T10:{minute:02}"} if seed % 2 else {}
            history.append({"content": chance.choice(["ok", "no"]), **at})
        db.import_messages(write("h.json", json.dumps(history)))
        assert column(db, "SELECT content FROM messages") == [m["content"] for m in history]


def test_importing_again_brings_back_nothing_that_was_erased(db):
    texts = ["Hello", "I am Zorblat", "My secret", "Fine", "Bye"]
    file = write("h.json", json.dumps([{"content": text} for text in texts]))
    db.import_messages(file)
    db.forget(matching="zorblat")
    db.forget(matching="my secret")
    assert db.import_messages(file) == {"h": 0}


@pytest.mark.parametrize("gone", range(3))
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("how", ["forget", "invalidate"])
def test_nor_one_that_went_by_its_id(how, timed, gone, db):
    history = [{"content": f"Line {n}", "at": f"2026-03-0{n + 1}" * timed} for n in range(4)]
    db.import_messages(write("h.json", json.dumps(history[:3])))
    grounds = {"by": "ops", "reason": "Wrong"} if how == "invalidate" else {}
    getattr(db, how)(db.memory.messages("h")[gone].id, **grounds)
    assert db.import_messages(write("h.json", json.dumps(history))) == {"h": 1}
    kept = [message["content"] for n, message in enumerate(history) if n != gone]
    assert [message.content for message in db.memory.messages("h")] == kept


def test_a_chat_keeps_its_name_as_the_export_grows_and_speakers_are_told_apart(db):
    def chat(id, speaker):
        return {"id": id, "messages": [{"speaker": speaker, "content": "Yes", "at": AT}]}

    assert db.import_messages(write("h.json", json.dumps([chat("a", "Ada")]))) == {"a": 1}
    grown = json.dumps([chat("b", "Ada"), chat("a", "Ada"), chat("a", "Bo")])
    assert db.import_messages(write("h.json", grown)) == {"a": 1, "b": 1}


@pytest.mark.parametrize("broken", ["current_node", "parent"])
def test_a_broken_link_loses_no_message(broken, db):
    chat = chatgpt("one")
    (chat if broken == "current_node" else chat["mapping"][chat["current_node"]])[broken] = "lost"
    db.import_messages(write("h.json", json.dumps([chat])))
    assert {"Rain in Oslo?", "No."} <= {message.content for message in db.memory.messages("one")}


@pytest.mark.parametrize(
    ("given", "field", "read"),
    [
        ({"date": 20260301}, "at", "2026-03-01T00:00:00.000Z"),
        ({"Role": "assistant"}, "role", "assistant"),
        ({"createdAt": AT}, "at", AT),
        ({"role": "gpt"}, "role", "assistant"),
        ({"role": {"name": "assistant"}}, "role", "assistant"),
        ({"speaker": "Assistant"}, "role", "assistant"),
        ({"sender": "ChatGPT"}, "role", "assistant"),
        ({"tool_calls": {"function": {"name": "f"}}}, "content", "Hi\nf({})"),
        ({"tool_calls": '[{"function": {"name": "f"}}]'}, "content", "Hi\nf({})"),
        ({"role": "assistant", "content": None}, "content", ""),
    ],
)
def test_odd_fields_are_read_for_what_they_mean(given, field, read, db):
    thought = {"type": "reasoning", "summary": []}
    (message,) = db.add_messages("c", [thought, {"content": "Hi"} | given])
    assert getattr(message, field) == read


@pytest.mark.parametrize("given", [{"at": True}, {"at": 1e30}, {"at": "inf"}, {"tool_calls": 3}])
def test_fields_that_mean_nothing_are_refused_by_the_messages_number(given, db):
    with pytest.raises(UsageError, match="Message 1"):
        db.add_messages("c", [{"content": "Hi"} | given])


@pytest.mark.parametrize("flag", ["isCompactSummary", "isMeta", "isSidechain"])
def test_what_a_coding_agent_wrote_in_the_users_place_is_not_the_users(flag, db):
    line = {"type": "user", "sessionId": "s", flag: True, "message": {"content": "I guess Rome"}}
    db.import_messages(write("s.jsonl", json.dumps(line)))
    assert column(db, "SELECT role FROM messages") == ["system"]


def test_json_lines_are_read_as_index_reads_them(db):
    file = write("h.jsonl", '// a log\n{"content": "One"},\n{"content": "Two",}\n')
    assert db.import_messages(file) == {"h": 2}
    with pytest.raises(UsageError, match="line 2"):
        db.import_messages(write("bad.jsonl", '{"content": "One"}\n{"content": \n'))


def test_only_the_same_statement_merges(db):
    texts = ["The link does 100 Mb/s", "The link does 100 MB/s", "It uses 5 mW", "It uses 5 MW"]
    assert [db.remember(text).content for text in texts * 2] == texts * 2
    assert column(db, "SELECT count(*) FROM memories") == [4]


@pytest.mark.parametrize(
    ("question", "first", "last"),
    [
        ("yesterday?", "2026-04-29", "2026-04-29"),
        ("the day before yesterday", "2026-04-28", "2026-04-28"),
        ("three days ago", "2026-04-27", "2026-04-27"),
        ("last Monday", "2026-04-27", "2026-04-27"),
        ("last week", "2026-04-20", "2026-04-26"),
        ("last month", "2026-03-01", "2026-03-31"),
        ("on 3rd June, 2023", "2023-06-03", "2023-06-03"),
        ("on June 3, 2023", "2023-06-03", "2023-06-03"),
        ("in May 2023", "2023-05-01", "2023-05-31"),
        ("2026-02-07", "2026-02-07", "2026-02-07"),
    ],
)
def test_the_days_that_a_question_names(question, first, last):
    (period,) = periods_of(question, date(2026, 4, 30))
    assert (str(period.first), str(period.last)) == (first, last)
    assert periods_of("What may I march to on 31 February?", date(2026, 4, 30)) == []


@pytest.mark.parametrize("days", [3, 300])
def test_yesterday_is_the_persons_own_and_ranks_first(days, open_db, server, clock):
    clock.now = datetime(2026, 4, 30, 23, 0, tzinfo=UTC)  # the morning of 1 May at +08:00
    db = open_db(server.entry(), clock=clock, memory={"historyMessages": 1})
    mornings = [date.fromordinal(date(2026, 5, 1).toordinal() - back) for back in range(days)][::-1]
    db.add_messages(
        "c",
        [
            {"content": f"I had dish{day:%j} for breakfast", "at": f"{day}T06:30+08:00"}
            for day in mornings
        ],
    )
    assert db.recall("What did I have for breakfast yesterday?")[0].day == "2026-04-30"
    server.script("Rice.")
    db.run("What did I have for breakfast yesterday?", conversation="c")
    assert "2026-04-30: I had dish120" in server.seen[0].system
    assert "Today is Friday, 2026-05-01." in server.seen[0].system


def test_a_fact_in_a_long_message_that_no_longer_fits_is_recalled(open_db, server):
    db = open_db(server.entry(contextWindow=8000))
    filler = "We talked about the weather and nothing else for quite a while. " * 20
    texts = [f"{filler}My locker code is 4711.", *[filler] * 41]
    db.add_messages(
        "c", [{"role": ["user", "assistant"][n % 2], "content": t} for n, t in enumerate(texts)]
    )
    server.script("4711")
    db.run("What is my locker code?", conversation="c")
    assert "4711" in server.seen[0].system
