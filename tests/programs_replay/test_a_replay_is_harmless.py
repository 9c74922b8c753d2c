"""A replay works in a copy of the project, under the kernel's confinement."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import cli, cli_json, configure, write
from support.recording import client, completion, files_in, git, make_repository, run_command

from agentdb.recording import confinement

pytestmark = [pytest.mark.on_disk, pytest.mark.usefixtures("home")]
AGENT = ["--", *client("own_tools"), "Go"]


def record(server, code):
    server.script(completion(None, ("python", {"code": code})), completion("Finished"))
    return run_command("record", *AGENT)


def test_a_clone_elsewhere_replays_on_another_date(server, project, tmp_path):
    make_repository({"a.txt": "old", "gone.txt": "here", ".gitignore": "env/", "env/lib": "big"})
    code = f"""
import subprocess
root = Path({str(project)!r})
status = subprocess.check_output("git status --short; git log --format=%s", shell=True, text=True)
result = [status, *(p.read_text() for p in sorted(root.glob("*.txt"))), os.getcwd()]
(root / "a.txt").write_text("new"), (root / "gone.txt").unlink(), (root / "b.txt").touch()
subprocess.run("git add -A; git -c user.name=A -c user.email=a@b.c commit -qm Edit", shell=True)
"""
    said = record(server, code).stderr
    assert "edited   a.txt" in said and "created  b.txt" in said and "deleted  gone.txt" in said
    git("clone", "--quiet", ".", clone := tmp_path / "elsewhere")
    shutil.copy(".agentdb/agent.db", copy := tmp_path / "copy.db")
    (other_home := tmp_path / "other").mkdir()
    before = (files_in(project), files_in(clone))
    env = os.environ | {"TODAY": "2031-05-06", "HOME": str(other_home)}
    done = run_command("replay", "last", "--db", copy, *AGENT, cwd=clone, env=env)
    assert done.stdout == "Finished\n" and "Confinement" not in done.stderr
    assert (files_in(project), files_in(clone)) == before and len(server.seen) == 2
    env["PROMPT"] = "Help until 2031-05-06."
    assert "Help until" in run_command("replay", "--db", copy, *AGENT, env=env, code=1).stderr


def test_a_date_that_was_not_the_runs_own_still_counts(server, monkeypatch):
    monkeypatch.setenv("PROMPT", "Book 2031-05-06.")
    record(server, "")
    monkeypatch.setenv("PROMPT", "Book 2031-05-07.")
    assert "2031-05-07" in run_command("replay", *AGENT, code=1).stderr


def test_what_is_refused_is_named_and_can_be_allowed(server, servers, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    (second := servers()).respond = lambda _: completion("Hello")
    port = second.origin.rpartition(":")[2]
    record(
        server,
        f"""
import contextlib, urllib.request
with contextlib.suppress(OSError):
    Path({str(outside)!r}, "mark").open("a").write("x")
with contextlib.suppress(OSError):
    urllib.request.urlopen({second.origin!r})
""",
    )

    def effects():
        return len((outside / "mark").read_text()), len(second.seen)

    said = run_command("replay", *AGENT).stderr
    assert f"--allow-write {outside / 'mark'}" in said and f"--allow-port {port}" in said
    assert effects() == (1, 1)
    run_command("replay", "--allow-write", outside, *AGENT)
    assert effects() == (2, 1)
    run_command("replay", "--allow-port", port, *AGENT)
    assert effects() == (2, 2)
    run_command("resume", "last", *AGENT)  # it has completed, so this is a replay
    assert effects() == (2, 2)
    monkeypatch.setattr(confinement, "_version", lambda: 0)
    assert "--unconfined" in cli("replay", *AGENT, code=2).stderr
    cli("replay", "--unconfined", *AGENT)
    assert effects() == (3, 3)


def test_its_state_and_a_temporary_folder_keep_working(server, home):
    write(home / ".config" / "bot" / "settings", "blue")
    write(home / "notes.txt", "mine")
    code = """
import multiprocessing, shutil, tempfile
result = [(Path.home() / name).read_text()[:4] for name in (".config/bot/settings", "notes.txt")]
(Path.home() / ".config/bot/settings").open("a").write("!")
(Path.home() / ".bot" / "logs").mkdir(parents=True, exist_ok=True)
tempfile.TemporaryFile().write(b"x"), multiprocessing.Lock(), open("/dev/null", "w")
"""
    record(server, code)
    before = files_in(home)
    assert "Confinement" not in run_command("replay", *AGENT).stderr
    assert files_in(home) == before


def test_what_git_ignores_is_linked_and_cannot_be_changed(server):
    make_repository({".gitignore": "*.log", "run.log": "a"})
    record(server, "Path('run.log').open('a').write('b')")
    assert cli_json("changes", "last") == []
    assert "run.log" in run_command("replay", *AGENT, code=1).stderr
    assert Path("run.log").read_text() == "ab"


def test_a_folder_past_the_limit_is_not_copied(server):
    configure(limits={"workspaceFiles": 2})
    for name in "abc":
        write(name, name)
    assert "limits.workspaceFiles" in record(server, "").stderr
    assert "limits.workspaceFiles" in cli("replay", *AGENT, code=2).stderr


def test_a_recording_without_a_call_fails():
    assert "OPENAI_BASE_URL" in cli("record", "--", sys.executable, "-c", "", code=1).stderr
    assert cli_json("runs")[0]["status"] == "failed"


def test_a_replay_that_is_cut_short_is_not_called_identical(server, monkeypatch):
    record(server, "if 'CUT' in os.environ: os.kill(os.getpid(), 15)")
    monkeypatch.setenv("CUT", "1")
    assert "went unused" in cli("replay", *AGENT, code=1).stderr
