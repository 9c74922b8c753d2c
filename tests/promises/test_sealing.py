"""What a program hands over comes back exactly, and the file alone gives no credential away."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import CHECKOUT, assert_sound, bytes_on_disk, column, configure, results, write
from support.keeper import LOOK_ALIKES, WAYS
from support.recording import aim_at, completion
from support.server import Say, call

import agentdb
from agentdb.redact import PLACEHOLDER


def pass_it_on(request):
    """A model that copies what it is shown, be that a value or a placeholder."""
    said = "".join(m.get("content") or "" for m in request.body["messages"])
    if said.startswith("Repeat "):
        return completion(said.removeprefix("Repeat "))
    text = "".join(re.findall(r"<<(.*?)>>", said, re.DOTALL))
    return [call("first", text=text), call("second", text=text), text][len(request.results)]


def keeper(seed, turn, home):
    search_path = os.pathsep.join([str(CHECKOUT / "tests"), os.environ.get("PYTHONPATH", "")])
    env = {"HOME": str(home), "XDG_CONFIG_HOME": str(home), "PYTHONPATH": search_path}
    command = [sys.executable, "-m", "support.keeper", str(seed), turn]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, timeout=120)
    assert done.returncode == (-signal.SIGKILL if turn == "first" else 0), done.stderr.decode()
    return json.loads(done.stdout)


def in_clear(secrets, path):
    content = bytes_on_disk(path)
    return [secret for secret in secrets if secret.lower().encode() in content]


@pytest.mark.parametrize("seed", range(3))
def test_values_outlast_a_kill_and_need_the_key(seed, server, open_db, tmp_path, monkeypatch):
    configure(server.entry())
    aim_at(monkeypatch, server.origin)
    server.respond = pass_it_on
    secrets = keeper(seed, "first", tmp_path / "one home")
    assert len(secrets) > 150 and not in_clear(secrets, ".agentdb/agent.db")

    key = Path(".agentdb/agent.db-redaction.key").rename(tmp_path / "key")
    Path("handed.txt").write_text("")
    refusals = keeper(seed, "second", tmp_path / "another home")
    assert "[REDACTED:" in refusals.pop("knowledge")  # mere reading shows placeholders
    assert all("AGENTDB_REDACTION_KEY" in why for why in refusals.values()), refusals
    assert set(PLACEHOLDER.findall(Path("handed.txt").read_text())) <= set(LOOK_ALIKES)

    key.replace(".agentdb/agent.db-redaction.key")
    assert keeper(seed, "second", tmp_path / "a third home") == dict.fromkeys(WAYS, "exact")
    assert not any("sk-proj-" in seen.text for seen in server.seen if "tools" in seen.body)

    shutil.copy(".agentdb/agent.db", "copy.db")
    copy = open_db(path="copy.db", readonly=True)
    assert not in_clear(secrets, "copy.db") and copy.verify().valid
    assert {"identical"} <= set(results(copy).values()) <= {"identical", "record-only"}


LINK, TOKEN = "https://labels.example/r?sig=q7Zk29fLm3Xw81pRt5Vb", "Zq7Xw2VnT41kLp90aB"
WIFI, EMAIL = "Tr0ub4dor&3x", "ann@mail.example"
PERSONAL = {"observability": {"redaction": {"enabled": True}}}


def test_a_link_reaches_the_customer_and_a_token_the_next_tool(db, server):
    paid = []

    def label():
        return {"link": LINK, "payment_token": TOKEN}

    def pay(code: str):
        paid.append(code)

    def respond(request):
        if len(request.results) < 3:
            steps = [call("label"), call("pay", code=TOKEN), call("search", query="guest")]
            return steps[len(request.results)]
        assert LINK in request.text and WIFI not in request.text
        return Say(list(f"{LINK} {TOKEN} {PLACEHOLDER.search(request.results[2])[0]}"))

    db.add_documents([f"Guest Wi-Fi password: {WIFI}"])
    server.respond = respond
    *events, end = db.stream("Return it", tools=[label, pay], conversation="c")
    streamed = "".join(event.text for event in events if event.type == "text")
    assert end.run.answer == streamed == f"{LINK} {TOKEN} {WIFI}" and paid == [TOKEN]
    assert db.memory.messages("c")[-1].content == streamed
    assert not in_clear([LINK[-20:], TOKEN, WIFI], db.path)
    assert_sound(db)


def test_a_tool_that_repeats_a_hidden_value_does_not_show_it_to_the_model(db, server):
    def look_up():
        return db.search("guest")[0].content.split()[-1]

    db.add_documents([f"Guest Wi-Fi password: {WIFI}"])
    server.script(call("look_up"), "Done.")
    db.run("Go", tools=[look_up])
    assert PLACEHOLDER.fullmatch(server.seen[-1].results[0]) and not in_clear([WIFI], db.path)


@pytest.mark.parametrize("is_erased", [False, True])
def test_anothers_placeholder_stays_opaque(is_erased, open_db, server):
    db = open_db(server.entry(), **PERSONAL)
    server.respond = lambda request: request.body["messages"][-1]["content"]
    assert db.for_user("ann").run(f"I am {EMAIL}").answer == f"I am {EMAIL}"
    (hers,) = column(db, "SELECT task FROM runs")
    if is_erased:
        db.forget(user="ann")
    bob = db.for_user("bob")
    assert bob.run(hers).answer == hers == bob.remember(hers).content


def test_a_user_and_a_conversation_keep_their_names(open_db, server):
    @agentdb.tool(protected=True)
    def whoami(context: agentdb.ToolContext):
        names.append(context.user)

    names, db = [], open_db(server.entry(), **PERSONAL)
    server.script(call("whoami"), "Done.", "Again.")
    options = {"conversation": TOKEN, "tools": [whoami], "on_denied": "pause"}
    run = db.for_user(EMAIL).run(f"See https://a.example/?session={TOKEN}", **options)
    open_db(server.entry(), **PERSONAL).resume(run.id, tools=[whoami], grants=["whoami"])
    assert names == [EMAIL] and len(db.for_user(EMAIL).memory.messages(TOKEN)) == 2


def test_erasing_a_text_reaches_it_behind_a_placeholder(db):
    db.remember(f"The password: {WIFI} and the link {LINK}", key="note")
    assert db.forget(matching=WIFI).complete
    assert db.memory.long_term.get("note") == f"The password: [erased] and the link {LINK}"
    assert sum(column(db, "SELECT count(*) FROM payloads, json_each(body, '$.seals')")) == 1


def test_merged_values_and_users_outlast_the_other_files_key(open_db):
    theirs, ours = open_db(path="theirs.db", **PERSONAL), open_db(**PERSONAL)
    theirs.for_user(EMAIL).remember(LINK, key="link")
    ours.merge("theirs.db", knowledge=True)
    assert ours.verify(against="theirs.db").valid
    Path("theirs.db-redaction.key").unlink()
    assert open_db(**PERSONAL).for_user(EMAIL).memory.long_term.get("link") == LINK


def test_the_key_is_private_and_stays_behind(db, open_db, server, heard):
    subprocess.run(["git", "init", "--quiet"], check=True)
    with open_db(server.entry(), path="shared.db") as shared:
        shared.remember(LINK, key="link")
    key = Path("shared.db-redaction.key")
    assert key.stat().st_mode & 0o077 == 0
    assert key.name not in subprocess.check_output(["git", "status", "--short"], text=True)

    server.script(call("read_file", path=key.name), call("shell", command=f"cat {key}"), "Done.")
    agent = agentdb.Agent("a", tools=["read_file", "shell"])
    open_db(server.entry(), path="shared.db").run("Go", agent=agent, grants=["shell"])
    assert key.read_text() not in server.seen[-1].text and "[REDACTED" in server.seen[-1].text

    copy = open_db(path=shutil.copy("shared.db", "copy.db"), readonly=True)
    assert "[REDACTED" in copy.memory.long_term.get("link") and "REDACTION_KEY" in heard


def test_an_older_file_takes_over_the_key_of_the_config_folder(open_db, tmp_path):
    write(tmp_path / "settings" / "agentdb" / "redaction.key", "the older key")
    older = CHECKOUT / "fixtures" / "format-2.db"
    open_db(path=shutil.copy(older, "older.db")).remember(LINK)
    open_db(path="new.db").remember(LINK)
    assert Path("older.db-redaction.key").read_text() == "the older key"
    assert Path("new.db-redaction.key").read_text() != "the older key"
