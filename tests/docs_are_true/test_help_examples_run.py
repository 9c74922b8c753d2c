"""Run each example of `--help`, in a fresh copy of a project that has what it names."""

import os
import shutil
import subprocess
from pathlib import Path

from support import COMMAND, cli, configure, surface, write, write_tasks
from support.history import providers
from support.media import png
from support.server import call

from agentdb.cli import cli as commands

# By how each starts, with the tests that run the like.
NOT_RUN = {
    "agentdb check --online": "needs a vendor: tests/any_provider_works",
    "agentdb eval": "needs a language model: tests/runs_can_be_inspected",
    "git diff | agentdb run": "needs a vendor: tests/commands_work",
    "agentdb mirror --to postgresql": "needs Postgres: tests/copies_stay_in_step",
    "agentdb publish": "needs an endpoint: tests/runs_can_be_inspected",
    "agentdb snapshot for-review.db": "needs the reader's key: docs/hand-over-a-file.md",
    "agentdb mcp": "needs a client: tests/agents_run_as_defined",
    "agentdb ui": "opens a browser: tests/runs_can_be_inspected",
    "agentdb record --name bot": "needs the reader's program: tests/programs_replay",
    "agentdb fork last --at 4 -- ": "needs a program's calls: tests/programs_replay",
    "agentdb resume last --deny": "needs a waiting call: tests/limits_hold",
    "agentdb tap": "needs a client: tests/programs_replay",
    "agentdb cancel": "needs an unfinished run: tests/services_stay_up",
    "agentdb memory distill": "needs a language model: tests/memory_lasts",
}
PROGRAM = "python my_agent.py"


def examples():
    for command in (commands, *(command for _, command in surface.commands())):
        yield from map(str.strip, command.help.partition("\b")[2].strip().split("\n"))


def test_every_example_works_or_says_why_it_is_not_run(history, server, project, tmp_path):
    db, runs = history
    configure(providers(server)[1], observability={"retention": {"ttlDays": 30}})
    for user in ("1042", "1077"):
        db.for_user(user).remember("I live in Leeds")
    db.add_messages("support-17", [{"role": "user", "content": "My card is 4111 1111"}])
    db.remember("Deploys freeze on Fridays", key="deploy-freeze")
    db.graph.add_edge("api", "calls", "billing")
    db.index(write("docs/prices.md", "Tea costs 2."))
    server.script(call("search", query="backups"), "Done.")
    db.run("How long are backups kept?")
    for copy in ("copy.db", "tests/recorded.db", "folder-of-files/a.db", "one-run.db"):
        Path(copy).parent.mkdir(exist_ok=True)
        db.snapshot(copy, run="last")
    for copy in ("original.db", "laptop.db", "from-ci.db"):
        db.snapshot(copy)
    db.close()
    server.respond = lambda request: '{"total": 4}' if "image_url" in request.text else "Done."
    cli("prefs", "set", "style", "concise")
    write_tasks(2)
    for name, content in {
        "src/a.py": "pass",
        "my_agent.py": "import agentdb; agentdb.recorded(lambda: 1)()",
        "history.jsonl": '{"role": "user", "content": "Hello"}',
        "receipt.png": png(),
        "total.json": '{"type": "object", "properties": {"total": {"type": "number"}}}',
    }.items():
        write(name, content)

    env = os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    failures, shown = {}, list(dict.fromkeys(examples()))
    for number, example in enumerate(e for e in shown if not e.startswith(tuple(NOT_RUN))):
        script = example.replace("3f2a", runs["cited"].id).replace("9c1e", runs["denied"].id)
        script = script.replace("--as-of 7d", "--as-of 0.1s")  # the file is not a week old
        script = script.replace('"4111 1111"', '"4111 1111" --yes').replace("1077", "1077 --yes")
        if script.endswith(PROGRAM):
            script = f"agentdb record -- {PROGRAM} && {script}"
        if script.startswith("agentdb init"):
            script = f"rm -r .agentdb && {script}"
        folder = shutil.copytree(project, tmp_path / str(number))
        done = subprocess.run(
            ["bash", "-ec", script], cwd=folder, env=env, input="", capture_output=True, text=True
        )
        if done.returncode:
            failures[example] = done.stdout + done.stderr
    assert not failures, "\n".join(f"{example}\n{said}" for example, said in failures.items())
    assert all(any(example.startswith(start) for example in shown) for start in NOT_RUN)
