"""record, replay, resume and fork, with real programs in processes of their own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import COMMAND, cli, cli_json, write
from support.recording import aim_at, client, completion, node_modules, run_command
from support.server import Raw

ASKER = """
import json, sys, urllib.request
for text in sys.argv[2:]:
    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(sys.argv[1] + "/chat/completions", body, headers)
    try:
        print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
    except urllib.error.HTTPError as error:
        sys.exit(json.load(error)["error"]["message"])
"""


def asker(*texts):
    return ["--", sys.executable, write("ask.py", ASKER), "{openai_base_url}", *texts]


def python(code):
    return ["--", sys.executable, "-c", code]


def test_record_replay_and_fork(server):
    server.script(*map(completion, ["One", "Two", "Three"]))
    assert cli("record", "--name", "bot", "--user", "ann", *asker("a", "b")).stdout == "One\nTwo\n"
    assert "own code ran again" in cli("replay", *asker("a", "b")).stderr
    assert json.loads(cli("replay", "last", "--json", *asker("a", "b")).stdout)["identical"]
    mismatch = run_command("replay", "last", *asker("a", "c"), code=1).stderr
    assert mismatch.count('+  content: "c"') == 1 and "--match order" in mismatch
    assert mismatch.count("is not in the record") == 2  # the program has printed its error too
    assert "unused" in cli("replay", "last", *asker("a"), code=1).stderr
    assert "differs" in cli("replay", "--match", "order", *asker("a", "c")).stderr
    assert "record-only" in cli("replay", "--", "last").stdout
    assert cli("fork", "last", "--at", 2, *asker("a", "b")).stdout == "One\nThree\n"
    assert [(r["agent"], r["user"]) for r in cli_json("runs")] == [("bot", "ann")] * 2


def test_output_and_exit_code_are_the_commands_and_no_call_gets_a_hint():
    done = cli("record", *python("print(input()); exit(7)"), stdin="Hello\n", code=7)
    assert done.stdout == "Hello\n" and "OPENAI_BASE_URL" in done.stderr
    assert cli_json("runs")[0]["error"] == "The command exited with code 7."
    show = python("import os; print(os.environ['OPENAI_API_KEY'], os.getenv('GROQ_API_KEY'))")
    without_keys = {name: value for name, value in os.environ.items() if "_API_KEY" not in name}
    assert cli("replay", "last", *show, env=without_keys).stdout == "agentdb-replay None\n"


def test_misuse_is_refused_before_anything_runs():
    cli("record", code=2)
    assert "no program" in cli("record", "--", "no-such-program", code=2).stderr
    assert cli_json("runs") == []
    cli("record", *python("exit(0)"), code=1)
    assert "--model" in cli("resume", "last", "--model", "m", *python("1"), code=2).stderr
    assert "follows --" in cli("replay", "--ignore", "x", code=2).stderr


def test_a_budget_pauses_and_prints_how_to_go_on(server):
    server.respond = lambda _: completion("Yes")
    said = run_command("record", "--budget-turns", 1, *asker("a", "b"), code=1).stderr
    line = said.partition("To go on: agentdb")[2].splitlines()[0]
    assert subprocess.check_output(COMMAND + line, shell=True, text=True) == "Yes\nYes\n"
    assert len(server.seen) == 2


def test_a_signal_reaches_the_program_and_pauses_the_run():
    sleeper = python("import time; print(flush=True); time.sleep(60)")
    with subprocess.Popen([COMMAND, "record", *sleeper], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and cli_json("runs")[0]["status"] == "paused"


def test_a_program_and_its_children_end_with_a_recorder_that_is_killed():
    child = "import time; print(flush=True); time.sleep(20); print('It lives')"
    parent = python(f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])")
    with subprocess.Popen([COMMAND, "record", *parent], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == b""


@pytest.mark.parametrize("moment", ["after", "paying"])
def test_a_killed_program_pays_once_and_no_call_twice(moment, server, monkeypatch):
    server.script(completion(None, ("pay", {"cents": 500})), completion(None, ("confirm", {})))
    server.script(completion("Paid."))
    program = ["--", *client("paying_agent"), "Pay"]
    monkeypatch.setenv("DIE", moment)
    run_command("record", *program, code=-signal.SIGKILL)
    monkeypatch.delenv("DIE")
    if moment == "paying":
        assert "--on-unknown skip" in run_command("resume", "last", *program, code=1).stderr
    assert (
        cli("resume", "last", "--on-unknown", "skip", "--repeat", "confirm", *program).stdout
        == "Paid.\n"
    )
    assert cli("replay", "last", *program).stdout == "Paid.\n"
    assert Path("paid").read_text() == "500\n" and len(server.seen) == 3
    assert ('"number":17' in server.seen[2].results[0]) is (moment == "after")
    assert [row["tool"] for row in cli_json("sql", "SELECT tool FROM tool_calls")] == [
        "pay",
        "confirm",
    ]


def responses_stream(item):
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    events = [
        {"type": "response.created", "response": {"id": "resp_1"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}},
    ]
    frames = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
    return Raw("".join(frames), headers={"content-type": "text/event-stream"})


def test_codex_replays_in_order(server, monkeypatch, tmp_path):
    def codex(home):
        (tmp_path / home).mkdir()
        monkeypatch.setenv("CODEX_HOME", str(tmp_path / home))
        provider = (
            'name="x",base_url="{openai_base_url}",env_key="OPENAI_API_KEY",wire_api="responses"'
        )
        settings = [
            *('model_provider="x"', f"model_providers.x={{{provider}}}", 'model="m"'),
            *("analytics.enabled=false", "check_for_update_on_startup=false"),
            *("features.plugins=false", "features.apps=false", 'otel.metrics_exporter="none"'),
        ]
        flags = ["--skip-git-repo-check", "--sandbox", "read-only"]
        flags += [word for setting in settings for word in ("-c", setting)]
        return ["--", node_modules() / ".bin" / "codex", "exec", *flags, "Say hello"]

    called = {"name": "exec_command", "call_id": "c1", "arguments": '{"cmd": "echo hello"}'}
    said = {"role": "assistant", "content": [{"type": "output_text", "text": "Hello."}]}
    items = [{"type": "function_call", **called}, {"type": "message", "id": "msg_1", **said}]
    server.script(*map(responses_stream, items))
    assert cli("record", *codex("first")).stdout == "Hello.\n"
    assert cli_json("sql", "SELECT tool FROM tool_calls") == [{"tool": "exec_command"}]
    shutil.copy(".agentdb/agent.db", "copy.db")
    aim_at(monkeypatch)
    replay = ("replay", "last", "--db", "copy.db", "--match", "order")
    assert cli(*replay, "--allow-write", tmp_path, *codex("second")).stdout == "Hello.\n"


TEST = """
import os, openai, pytest

@pytest.fixture
def earlier():
    assert "/openai/" in os.environ["OPENAI_BASE_URL"]

@pytest.mark.agentdb(ignore=r"\\d+")
@pytest.mark.parametrize("name", ["a/b"])
def test_it(earlier, agentdb_recording, name):
    messages = [{"role": "user", "content": os.environ["PROMPT"]}]
    try:
        reply = openai.OpenAI().chat.completions.create(model="m", messages=messages)
    except openai.BadRequestError:
        return
    assert reply.choices[0].message.content == "Yes"
"""


def test_the_fixture_replays_records_on_request_and_never_calls_out(server):
    def pytest_with(prompt, *flags):
        command = [sys.executable, "-m", "pytest", "-q", "test_own.py", *flags]
        env = os.environ | {"PROMPT": prompt}
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout

    write("test_own.py", TEST)
    assert "There is no recording" in pytest_with("Day 1") and not server.seen
    server.script(completion("Yes"), completion("No"))
    assert "1 passed" in pytest_with("Day 1", "--agentdb-record")
    assert "1 failed" in pytest_with("Day 1", "--agentdb-record")  # which keeps the old one
    assert "1 passed" in pytest_with("Day 2")
    said = pytest_with("Night 1")
    assert '+  content: "Night' in said and "1 failed in" in said
    assert len(server.seen) == 2 and len(list(Path("recordings/test_own").iterdir())) == 1
