import json

import pytest
from support import assert_sound, cli, cli_json, column, configure, write

from agentdb.errors import UsageError


def said(speaker, content, at="2026-03-01T10:00:00Z", **metadata):
    return {"speaker": speaker, "content": content, "at": at, "metadata": metadata}


def test_a_run_stores_both_sides_and_gets_the_last_fifty(db, server):
    old = [{"role": ("user", "assistant")[n % 2], "content": f"m{n}"} for n in range(60)]
    db.add_messages("c", [{"content": "My parrot is called Mango"}, *old])
    server.script("Mango.")
    db.run("What is my parrot called?", conversation="c")
    sent = [message["content"] for message in server.seen[0].body["messages"]]
    assert sent[1:] == [*(f"m{n}" for n in range(10, 60)), "What is my parrot called?"]
    assert "My parrot is called Mango" in sent[0]
    assert [(m.role, m.content) for m in db.memory.messages("c")[-2:]] == [
        ("user", "What is my parrot called?"),
        ("assistant", "Mango."),
    ]
    assert_sound(db)


def test_chat_keeps_its_history_across_processes(server):
    configure(server.entry())
    server.script("Hello.", "Fine.", "Bye.")
    assert (
        cli("chat", "--conversation", "c", stdin="Hi\n\nHow are you?\n/exit\n", process=True).stdout
        == "Hello.\nFine.\n"
    )
    assert (
        cli_json("chat", "--conversation", "c", stdin="Bye\n", process=True)[0]["answer"] == "Bye."
    )
    assert len(server.seen[2].body["messages"]) == 6
    assert "assistant: Fine." in cli("memory", "messages", "c").stdout


def test_recall_uses_speakers_dates_and_neighbours(open_db):
    db = open_db(models=True)
    db.add_messages(
        "c",
        [
            said("Ada", "I went hiking in the hills.", ref="ada-march"),
            said("Ben", "I went hiking in the hills.", ref="ben-march"),
            said("Ada", "I went hiking in the hills.", "2026-08-05T10:00:00Z", ref="ada-august"),
            said("Ada", "What is your dog called?", "2026-09-01T10:00:00Z", ref="question"),
            said("Ben", "Biscuit!", "2026-09-01T10:01:00Z", ref="answer"),
            said("Ben", "The weather is poor.", "2026-10-01T10:00:00Z", ref="weather"),
        ],
    )
    for query, ref in (
        ("Where did Ben go hiking?", "ben-march"),
        ("Where did Ada hike in August 2026?", "ada-august"),
        ("What is Ben's dog called?", "answer"),
    ):
        hits = db.recall(query)
        assert hits[0].metadata == {"ref": ref} and len({hit.id for hit in hits}) == len(hits)
    assert db.recall("dog", conversation="another") == []


def test_a_backdated_message_was_not_known_before_it_was_recorded(db):
    db.add_messages("c", [said("Ada", "Long ago", "2020-01-01")])
    assert (
        db.recall("long ago")[0].at.startswith("2020")
        and db.recall("long ago", as_of="2021-01-01") == []
    )


def test_one_bad_message_stores_none(db):
    with pytest.raises(UsageError, match=r"Message 2 of c: .* is not a time"):
        db.add_messages("c", [{"content": "fine"}, {"content": "late", "at": "teatime"}])
    assert column(db, "SELECT id FROM messages") == []


MESSAGES = [
    {"role": "human", "name": "Ada", "content": "Héllo", "timestamp": 1772359200},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
    {"role": "AI", "content": [{"type": "text", "text": "Hi"}, {"type": "image"}]},
]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(MESSAGES, indent=2),
        "\ufeff" + "\r\n".join(map(json.dumps, MESSAGES)),
        json.dumps({"messages": MESSAGES}),
    ],
)
def test_histories_import_as_other_tools_export_them(text):
    configure()
    assert cli_json("memory", "import", write("support.json", text)) == {"support": 3}
    first, _, last = cli_json("memory", "messages", "support")
    assert (first["role"], first["speaker"], first["at"]) == (
        "user",
        "Ada",
        "2026-03-01T10:00:00.000Z",
    )
    assert (last["role"], last["content"]) == ("assistant", "Hi")


def test_a_broken_history_names_its_line():
    configure()
    file = write("h.jsonl", '{"content": "a"}\n{"content": ')
    assert "line 2" in cli("memory", "import", file, code=2).stderr
