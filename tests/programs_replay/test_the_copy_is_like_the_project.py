"""A replay or a fork finds what the run found, and changes nothing of the original."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import cli, write
from support.recording import client, completion, files_in, git, make_repository

pytestmark = [pytest.mark.on_disk, pytest.mark.usefixtures("home")]
AGENT = ["--", *client("own_tools"), "Go"]
COMMIT = "git -c user.name=A -c user.email=a@b.c commit -qam Edit"


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def script(server, command):
    code = f"import subprocess; result = subprocess.getstatusoutput({command!r})"
    server.script(completion(None, ("python", {"code": code})), completion("Finished"))


def record(server, command):
    script(server, command)
    cli("record", *AGENT)
    assert server.seen[-1].results[0].startswith(("(0,", "[0,"))


def fork(server, command):
    script(server, command)
    cli("fork", "last", "--at", 1, *AGENT)
    assert server.seen[-1].results[0].startswith(("(0,", "[0,"))


def test_git_still_ignores_the_same_and_empty_folders_stay(server, temporary):
    make_repository({"added.log": "a", ".gitignore": "env/", "env/lib": "big"})
    write(".gitignore", "env/\n*.log"), write("cache/.gitignore", "*"), Path("out").mkdir()
    write("cache/CACHEDIR.TAG", ""), write("../beside", "b")
    look = "git status --short && cat added.log ../beside && echo b > added.log && echo > out/new"
    record(server, f"{look} && mkdir -p made/in && echo > made/in/x && chmod -R a-w made")
    subprocess.run(["chmod", "-R", "u+w", "made"], check=True)
    cli("replay", *AGENT)
    assert not any(temporary.iterdir())


def test_a_fork_writes_through_no_link(server, project):
    make_repository({".gitignore": "*.log\nstate/", "run.log": "a", "state/in/db": "a", "f": "a"})
    Path("link").symlink_to(project / "f")
    record(server, "true")
    before = files_in(project)
    fork(server, "for name in run.log state/in/db state/new link; do echo b > $name; done")
    assert files_in(project) == before


def test_a_worktree_and_a_submodule_get_repositories_of_their_own(server, tmp_path, monkeypatch):
    for name in ("library", "main"):
        (tmp_path / name).mkdir(), monkeypatch.chdir(tmp_path / name)
        make_repository({"f": "old", ".gitignore": ".agentdb"})
    git("worktree", "add", "--quiet", tree := tmp_path / "tree")
    monkeypatch.chdir(tree)
    git("-c", "protocol.file.allow=always", "submodule", "--quiet", "add", tmp_path / "library")
    git("commit", "--quiet", "--message", "Add")
    record(server, f"git status -sb && git log --format=%s && echo new > f && {COMMIT}")
    before = (files_in(tree), files_in(tmp_path / "main"))
    cli("replay", *AGENT)
    fork(server, f"echo b > f && {COMMIT} && cd library && git rm -q f && {COMMIT}")
    assert (files_in(tree), files_in(tmp_path / "main")) == before


def test_an_editable_install_leads_into_the_copy(server, project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", ".venv"], check=True)
    write(next(Path(".venv").glob("lib/*/site-packages")) / "shop.pth", f"{project / 'src'}\n")
    write("src/shop.py", "print('old')")
    record(server, ".venv/bin/python -Bc 'import shop' && echo 'print(1)' > src/shop.py")
    cli("replay", *AGENT)


def test_a_fork_of_a_fork_starts_from_the_first_files(server):
    write("f", "old")
    record(server, "echo new > f")
    fork(server, "echo other > f; sleep 2.3; printf old > f")
    fork(server, "grep old f")


def test_a_project_inside_a_repository_keeps_its_git(server, tmp_path, monkeypatch):
    (top := tmp_path / "top").mkdir(), monkeypatch.chdir(top)
    make_repository({"shared": "s", "app/src/f": "old"})
    Path("app/.agentdb").mkdir(), monkeypatch.chdir("app/src")
    look = "git rev-parse --show-toplevel && git status -sb && git log --format=%s && cat f"
    record(server, f"{look} && echo new > f && {COMMIT}")
    before = files_in(top)
    cli("replay", *AGENT)
    fork(server, f"echo other > ../../shared && {COMMIT}")
    assert files_in(top) == before
