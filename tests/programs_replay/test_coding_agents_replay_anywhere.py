"""mini-swe-agent, aider and Claude Code edit a repository, against a scripted server."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import cli, write
from support.programs import need
from support.recording import (
    KEY,
    completion,
    files_in,
    git,
    make_repository,
    run_command,
)
from support.server import Raw, Say, dead_url

pytestmark = [pytest.mark.on_disk]
OLD, NEW = 'print("Helo")\n', 'print("Hello")\n'
TASK = "Fix the typo in hello.py"
QUIET = {
    **dict.fromkeys(("DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING"), "1"),
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CLAUDE_CODE_MAX_RETRIES": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
}


def mini(project):
    commands = [
        f"pwd; cat {project}/hello.py",
        f"sed -i s/Helo/Hello/ {project}/hello.py; git status --short",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    ]

    def respond(request):
        return completion("Next.", ("bash", {"command": commands[len(request.results)]}))

    flags = ["--model", "openai/gpt-4o", "--yolo", "--exit-immediately", "--task", TASK]
    return ["mini", *flags], respond


def aider(project):
    edit = f"hello.py\n```python\n<<<<<<< SEARCH\n{OLD}=======\n{NEW}>>>>>>> REPLACE\n```\n"

    def respond(request):
        return Say(edit) if request.body.get("stream") else completion("fix: Mend a typo")

    flags = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--yes-always"]
    return ["aider", "--model", "gpt-4o", *flags, "--message", TASK, "hello.py"], respond


def as_events(block):
    """A reply of Anthropic's Messages, with all that its own client insists on."""
    is_text = block["type"] == "text"
    delta = {"type": "input_json_delta", "partial_json": json.dumps(block.get("input"))}
    usage = {"usage": {"input_tokens": 100, "output_tokens": 20}}
    message = {"id": f"msg_{block.get('id')}", "role": "assistant", "model": "m", "content": []}
    empty = block | ({"text": ""} if is_text else {"input": {}})
    events = {
        "message_start": {"message": message | usage | {"type": "message"}},
        "content_block_start": {"index": 0, "content_block": empty},
        "content_block_delta": {
            "index": 0,
            "delta": block | {"type": "text_delta"} if is_text else delta,
        },
        "content_block_stop": {"index": 0},
        "message_delta": {"delta": {"stop_reason": "end_turn" if is_text else "tool_use"}} | usage,
        "message_stop": {},
    }
    frames = (f"event: {n}\ndata: {json.dumps(e | {'type': n})}\n\n" for n, e in events.items())
    return Raw("".join(frames), headers={"content-type": "text/event-stream"})


def claude(project):
    path = str(project / "hello.py")
    calls = [
        ("Read", {"file_path": path}),
        ("Edit", {"file_path": path, "old_string": "Helo", "new_string": "Hello"}),
        ("Bash", {"command": "pwd; git status --short"}),
    ]

    def respond(request):
        made = json.dumps(request.body.get("messages")).count('"tool_result"')
        for name, given in calls[made:] if request.body.get("tools") else ():
            return as_events({"type": "tool_use", "id": f"t{made}", "name": name, "input": given})
        return as_events({"type": "text", "text": "Fixed."})

    return ["claude", "--print", TASK, "--allowedTools", "Read,Edit,Bash"], respond


@pytest.mark.parametrize("agent", [mini, aider, claude])
def test_it_replays_in_a_clone_on_another_date(agent, server, servers, project, tmp_path):
    command, server.respond = agent(project)
    need(command[0])
    make_repository({"hello.py": OLD, "README.md": "Greets.\n"})
    at_first = files_in(project)

    def environment(name, zone, upstream):
        write(tmp_path / name / ".gitconfig", "[user]\nname = Test\nemail = test@example.com\n")
        return QUIET | {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path / name),
            "TZ": zone,
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), dead_url().removesuffix("/v1")),
            "NO_PROXY": "127.0.0.1",
            "OPENAI_BASE_URL": upstream.url,
            "ANTHROPIC_BASE_URL": upstream.origin,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), KEY),
        }

    run_command("record", "--", *command, env=environment("home", "WEST+12", server))
    assert Path("hello.py").read_text() == NEW
    git("add", "--update")
    git("commit", "--quiet", "--allow-empty", "--message", "Keep it")
    git("clone", "--quiet", ".", clone := tmp_path / "some" / "clone")
    shutil.copy(".agentdb/agent.db", copy := tmp_path / "copy.db")

    before, asked, second = (files_in(project), files_in(clone)), len(server.seen), servers()
    env = environment("another home", "EAST-14", second)
    said = run_command("replay", "last", "--db", copy, "--", *command, cwd=clone, env=env).stderr
    assert f"replayed: {asked} recorded answers" in said
    assert (files_in(project), files_in(clone)) == before
    assert (len(server.seen), second.seen) == (asked, [])

    cli("undo", "last", "--yes")
    left = {name: file for name, file in files_in(project).items() if not name.startswith(".aider")}
    assert without_git(left) == without_git(at_first)


def without_git(files):
    return {name: file for name, file in files.items() if not name.startswith(".git/")}
