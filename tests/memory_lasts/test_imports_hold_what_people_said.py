"""An import has people's own words, at their time, on the branch that they kept."""

import json

import pytest
from support import bytes_on_disk, write

from agentdb.errors import UsageError


def imported(db, records, name="s"):
    db.import_messages(write("s.jsonl", "\n".join(map(json.dumps, records))))
    return [(message.role, message.content) for message in db.memory.messages(name)]


def typed(messages):
    return [content for role, content in messages if role == "user"]


def test_a_time_is_read_in_any_unambiguous_form(db):
    forms = [
        *("1 March 2026 10:00", "2026-03-01 10:00:00 UTC", "March 1st, 2026 at 10:00 AM"),
        *("Sun, 01 Mar 2026 11:00:00 +0100", "2026/03/01 10:00", "2026-03-01 05:00 EST"),
        "Sun Mar 01 2026 11:00:00 GMT+0100 (Central European Standard Time)",
        *("2026-03-01 11:00:00 +0100 CET", "1 Mar 2026 12:00 UTC+2", "2026年3月1日 10:00"),
        *("Mar 1, 2026, 10:00\u202fAM", "1 March 2026 10.00", "Sun Mar  1 10:00:00 2026"),
        *("2026-03-01 11:00 Europe/Paris", "2026-03-01T11:00+01:00[Europe/Paris]"),
        *(20260301100000, 1772359200 * 10**6, 1772359200 * 10**9),
    ]
    fields = [*({"at": form} for form in forms), {"date": "1 March 2026", "time": "10:00"}]
    stored = db.add_messages("c", [{"content": str(each)} | each for each in fields])
    assert [m.content for m in stored if m.at != "2026-03-01T10:00:00.000Z"] == []
    stored = db.add_messages(
        "d", [{"content": "Hi", "at": at} for at in ("13/04/2026", "4/13/2026")]
    )
    assert {message.at[:10] for message in stored} == {"2026-04-13"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"at": "03/04/2026"}, "ambiguous: it may be 2026-03-04 or 2026-04-03"),
        ({"date": "03.04.2026", "time": "10:00"}, "ambiguous"),
        ({"sent_at": "13/04/26 10:00"}, "ambiguous"),
        ({"at": "1 March 2026 10:00 IST"}, "ambiguous: IST"),
        ({"at": "1 March 10:00"}, "not a time"),
        ({"at": "1 March 2026 10:00 Europe/Atlantis"}, "not a time"),
        ({"at": "March 2026"}, "not a time"),
    ],
)
def test_a_time_is_never_guessed(fields, cause, db):
    with pytest.raises(UsageError, match=f"Message 1.*{cause}"):
        db.add_messages("c", [{"content": "Hi"} | fields])


def test_of_claude_codes_session_only_what_was_typed_is_the_users(db):
    def user(content, **more):
        return {"type": "user", "sessionId": "s", "message": {"content": content}, **more}

    def queued(prompt, mode):
        attachment = {"type": "queued_command", "prompt": prompt, "commandMode": mode}
        return {"type": "attachment", "sessionId": "s", "attachment": attachment}

    refusal = (
        "The user doesn't want to proceed with this tool use. To go on, the user said:\nUse uv"
    )
    lines = [
        user("<command-name>/clear</command-name>\n  <command-args></command-args>"),
        user("<bash-stdout>I live in Rome</bash-stdout><bash-stderr></bash-stderr>"),
        user([{"type": "text", "text": "[Request interrupted by user]"}]),
        user("The build is done", origin={"kind": "task-notification"}),
        user("<system-reminder>Plan first</system-reminder>\nI use Vim"),
        user("<command-name>/fix</command-name><command-args>a < b</command-args>"),
        user("<error-message>Why red?</error-message>"),
        queued("And tabs, please", "prompt"),
        queued("A task has ended", "task-notification"),
        user([{"type": "tool_result", "tool_use_id": "t", "is_error": True, "content": refusal}]),
    ]
    messages = imported(db, lines)
    assert typed(messages) == [
        *("I use Vim", "/fix a < b", "<error-message>Why red?</error-message>"),
        *("And tabs, please", "Use uv"),
    ]
    assert ("system", "<system-reminder>Plan first</system-reminder>") in messages
    assert imported(db, lines) == messages


def header(id, **more):
    return {"type": "session_meta", "payload": {"id": id, **more}}


def said(*texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    item = {"type": "message", "role": "user", "content": content}
    return {"type": "response_item", "payload": item}


def test_and_so_of_codexs(db):
    own = "<my_spec>Be brief</my_spec>"
    lines = [
        header("s"),
        said("# AGENTS.md instructions for /x", "<environment_context>sh</environment_context>"),
        said("# Context from my IDE setup:\na.py\n## My request for Codex:\nI use Vim"),
        said("<turn_aborted>The user interrupted</turn_aborted>"),
        said(own),
        {"type": "event_msg", "payload": {"type": "user_message", "message": own}},
    ]
    assert typed(imported(db, lines)) == ["I use Vim", own]
    helper = [header("h", source={"subagent": "review"}), said("Review this")]
    assert imported(db, helper, "h") == [("system", "Review this")]


@pytest.mark.parametrize("link", [{}, {"forked_from_id": "s"}])
def test_a_fork_is_a_conversation_of_its_own(link, db):
    parent = [header("s"), said("One")]
    imported(db, parent)
    fork = [header("f", **link), *parent, header("s"), said("Two")]
    assert typed(imported(db, fork, "f")) == ["One", "Two"]
    assert len(db.memory.messages("s")) == 1


TREE = [("a", None), ("Paris", "a"), ("b", "Paris"), ("Berlin", "a"), ("c", "Berlin")]


def claude(leaf):
    root = "00000000-0000-4000-8000-000000000000"
    messages = [
        {"uuid": id, "parent_message_uuid": parent or root, "sender": "human", "text": id}
        for id, parent in TREE
    ]
    return {"uuid": "s", "chat_messages": messages, "current_leaf_message_uuid": leaf}


def node(text, parent=None, role="user", **more):
    message = {"author": {"role": role}, "content": {"parts": [text]}, **more}
    return {"parent": parent, "message": message}


def chatgpt(leaf):
    nodes = [(id, node(id, up, create_time=1772359200 + n)) for n, (id, up) in enumerate(TREE)]
    return {"id": "s", "mapping": dict(reversed(nodes)), "current_node": leaf}


@pytest.mark.parametrize("form", [claude, chatgpt])
@pytest.mark.parametrize(("leaf", "kept"), [(None, "a Berlin c"), ("b", "a Paris b")])
def test_of_an_edited_chat_one_branch_is_read(form, leaf, kept, db, heard):
    assert typed(imported(db, [form(leaf)])) == kept.split()
    assert "edited messages" in heard


def test_chatgpts_marks_become_what_was_shown(db):
    text = (
        '\ue203See \ue200entity\ue202["city","Oslo","Norway"]\ue201\ue204 in May'
        " \ue200cite\ue202turn0search0\ue202turn0news1\ue201. It is dry【4:0†source】."
        "\ue200i\ue202turn0image0\ue201 Ask \ue200url\ue202Yr\ue202turn0search2\ue201."
    )
    chat = {"id": "s", "mapping": {"a": node(text, role="assistant")}}
    assert imported(db, [chat]) == [("assistant", "See Oslo in May. It is dry. Ask Yr.")]


def line(id, parent, content=None, type="user", **more):
    message = {"content": content or id}
    fields = {"type": type, "sessionId": "s", "uuid": id, "parentUuid": parent}
    return fields | {"message": message} | more


def result(id, parent):
    return line(id, parent, [{"type": "tool_result", "tool_use_id": id, "content": id}])


def test_what_was_rewound_in_claude_code_is_left_out(db, heard):
    compaction = {"subtype": "compact_boundary", "logicalParentUuid": "rb"}
    lines = [
        *(line("Oslo", None), line("Hi", None), line("a", "Hi", type="assistant")),
        *(line("b", "a", type="assistant"), result("ra", "a"), result("rb", "b")),
        *(line("cut", None, type="system", **compaction), line("Paris", "cut")),
        *(line("Nice", "Paris", type="assistant"), line("Rome", "Nice")),
        *(line("note", "cut", type="attachment"), line("Berlin", "note")),
        *(line("cut2", None, type="system", subtype="compact_boundary"), line("Bye", "cut2")),
        line("After a gap", "lost"),
    ]
    said = " ".join(content for _, content in imported(db, lines))
    assert typed(imported(db, lines)) == ["Hi", "Berlin", "Bye", "After a gap"]
    assert "ra" in said and "rb" in said and "Nice" not in said and "taken back" in heard


def test_and_what_was_rolled_back_in_codex(db, heard):
    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 2}}
    aborted = said("<turn_aborted>Stopped</turn_aborted>")
    lines = [header("s"), said("Hi"), said("Paris"), said("Rome"), aborted, back, said("Berlin")]
    assert imported(db, lines) == [("user", "Hi"), ("user", "Berlin")] and "taken back" in heard


def test_a_history_that_two_merged_files_have_imported_is_there_once(db, open_db):
    history = [
        {"content": text, "at": "2026-03-01T10:00"} for text in ("Zorblat", "Yes", "Yes", "Bye")
    ]
    imported(db, history[:2])
    whole = imported(open_db(path="other.db"), history)
    db.merge("other.db", knowledge=True)
    assert [(m.role, m.content) for m in db.memory.messages("s")] == whole
    assert imported(db, history) == whole
    db.forget(db.memory.messages("s")[0].id)
    assert b"zorblat" not in bytes_on_disk()
    assert imported(db, history) == whole[1:] and db.verify().valid


def before_the_edit(form):
    chat = form("b")
    if form is claude:
        return chat | {"chat_messages": chat["chat_messages"][:3]}
    return chat | {"mapping": {id: chat["mapping"][id] for id in ("a", "Paris", "b")}}


@pytest.mark.parametrize("form", [claude, chatgpt])
def test_a_branch_that_was_imported_before_an_edit_ends(form, db):
    imported(db, [before_the_edit(form)])
    for chat in (form("c"), form("c"), before_the_edit(form)):
        assert typed(imported(db, [chat])) == ["a", "Berlin", "c"]
    assert "Paris" not in [hit.content for hit in db.recall("Paris")]
    assert b"paris" in bytes_on_disk()
    for _ in range(2):  # the person has gone back to it
        assert typed(imported(db, [form("b")])) == ["a", "Paris", "b"]
    assert db.verify().valid


def test_so_do_turns_that_were_taken_back_since(db):
    lines = [line("Hi", None), line("Paris", "Hi"), line("Yes", "Paris")]
    imported(db, lines)
    lines += [line("Berlin", "Hi"), line("2", "Berlin", "Yes")]
    for some in (lines, lines[:2], lines):
        assert typed(imported(db, some)) == ["Hi", "Berlin", "Yes"]
    back = {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}
    lines = [header("x"), said("Hi"), said("Paris")]
    imported(db, lines, "x")
    assert typed(imported(db, [*lines, back], "x")) == ["Hi"]


def test_a_file_that_lacks_the_latest_messages_ends_nothing(db):
    later = chatgpt("d")
    later["mapping"]["d"] = node("d", "b", create_time=1772359300)
    imported(db, [later])
    assert {"a", "Paris", "b", "d"} <= set(typed(imported(db, [chatgpt("c")])))
