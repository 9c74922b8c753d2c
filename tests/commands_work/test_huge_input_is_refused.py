"""Input past a limit is refused by name, in a process that may use only 400 MB."""

import itertools
import os
import resource
import subprocess

import pytest
from support import COMMAND, cli, cli_json, configure, write
from support.server import Raw, call

DEEP = "[" * 100_000 + "]" * 100_000
CAPPED = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)}


@pytest.fixture(autouse=True)
def plain(server, monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread reserves memory
    configure(server.entry(), failover={"retries": 0}, shell={"timeoutSeconds": 1})


def test_a_huge_file_and_a_huge_line():
    for name in ("big.txt", "big.jsonl"):
        os.truncate(write(name, "text " * 400_000), 1 << 30)
    said = cli("index", ".", **CAPPED).stderr
    assert said.count("limits.fileBytes") == 2
    assert "limits.fileBytes" in cli("memory", "import", "big.jsonl", code=2, **CAPPED).stderr


@pytest.mark.parametrize("command", ["run", "remember", "chat"])
def test_endless_input(command):
    with subprocess.Popen(["sh", "-c", "yes | tr -d '\\n'"], stdout=subprocess.PIPE) as source:
        arguments = [COMMAND, command, *["-"] * (command != "chat")]
        done = subprocess.run(arguments, stdin=source.stdout, capture_output=True, **CAPPED)
    assert done.returncode == 2 and b"limits.textBytes" in done.stderr


def test_an_endless_reply(server):
    server.script(
        Raw(
            itertools.repeat("data: " + "x" * 100_000),
            headers={"content-type": "text/event-stream"},
        )
    )
    assert "limits.replyBytes" in cli("run", "Go", code=1, **CAPPED).stderr


def test_an_endless_tool_result(server):
    server.script(call("shell", command="yes"), "Ok")
    cli("run", "Go", "--grant", "shell", **CAPPED)
    assert cli_json("sql", "SELECT length(result) AS n FROM tool_calls") == [{"n": 1_000_000}]
    assert "[Cut here" in server.seen[1].results[0] and len(server.seen[1].text) < 100_000


def test_deep_nesting(server):
    assert "nested" in cli("memory", "import", write("a.json", DEEP), code=2, **CAPPED).stderr
    assert "skipped 1" in cli("index", write("a.jsonl", DEEP), **CAPPED).stderr
    write("agents/a/SKILL.md", f"---\nkeywords: {DEEP[95_000:105_000]}\n---\n")
    assert "nested" in cli("agents", **CAPPED).stderr
    assert (
        "100 levels" in cli("run", "Go", "--config", write("c.json", DEEP), code=2, **CAPPED).stderr
    )
