"""What a run did to the project's files is in the file, and can be taken back."""

import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import assert_sound, bytes_on_disk, cli, cli_json, column, configure, write
from support.billing import making
from support.recording import aim_at, client, completion, files_in, make_repository, run_command
from support.server import call

import agentdb
from agentdb.errors import UsageError

TOOLS = ["write_file", "edit_file", "shell"]
KEY = "sk-proj-" + "a1B2c3D4" * 6
CONTENTS = [
    *(
        b"",
        b"plain\n",
        b"no end",
        b"a\r\nb\r\n",
        b"\x89PNG\r\n\x1a\n\0\xff\xfe",
        b"\xef\xbb\xbfmark",
    ),
    *("caf\xe9 cr\xe8me br\xfbl\xe9e".encode("latin-1"), f"key = {KEY}\n".encode("utf-16")),
    *(f"key = {KEY}\n".encode(), b"[REDACTED:token:0123abcd]"),
]


def run(db, *calls):
    agent = agentdb.Agent("editor", "Edit.", tools=TOOLS, model=making(*calls))
    return db.run("Go", agent=agent, grants=TOOLS).id


def shell(command):
    return ("shell", {"command": command})


@pytest.mark.parametrize("seed", range(8))
def test_undo_gives_the_same_bytes_again(db, seed, project, tmp_path):
    chance, names = random.Random(seed), ["a", "b c", "sub/d", "sub/deep/e", ".hidden", "\xfc"]
    for name in chance.sample(names, 4):
        write(name, chance.choice(CONTENTS)).chmod(chance.choice([0o644, 0o755]))
    before, commands = files_in(project), []
    for number, name in enumerate(chance.choices(names, k=8)):
        source = write(tmp_path / str(number), chance.choice(CONTENTS))
        start = f"mkdir -p \"$(dirname '{name}')\"; rm -f '{name}';"
        how = chance.choice([f"cp {source}", "ln -s nowhere", "true", f"install -m 755 {source}"])
        commands.append(shell(f"{start} {how} '{name}'"))
    id = run(db, *commands)
    after = files_in(project)
    changed = {name for name in before | after if before.get(name) != after.get(name)}
    assert {change.path for change in db.changes(id)} == changed
    assert KEY.lower().encode() not in bytes_on_disk()
    assert {change.path for change in db.undo(id)} == changed
    assert files_in(project) == before and db.undo(id) == []
    assert_sound(db)


def test_the_commands_list_show_and_undo(server):
    configure(server.entry())
    write("notes.txt", "one\ntwo\n")
    server.script(call("edit_file", path="notes.txt", old="two", new="three"))
    server.script(call("write_file", path="new/file.txt", content="Hello"), "Done")
    said = cli("run", "Go", "--grant", "edit_file", "--grant", "write_file").stderr
    assert "created  new/file.txt" in said and "edited   notes.txt" in said
    patch = cli("changes", "last").stdout
    assert "-two\n+three\n" in patch
    subprocess.run(["git", "apply", "--reverse", "--check"], input=patch, text=True, check=True)
    rows = cli_json("sql", "SELECT path, before, after FROM file_changes")
    assert rows[1] == {"path": "new/file.txt", "before": None, "after": "Hello"}
    assert "--yes" in cli("undo", "last", code=2).stderr and Path("new").exists()
    cli("undo", "last", "--yes")
    assert Path("notes.txt").read_text() == "one\ntwo\n" and not Path("new").exists()


def test_chat_undoes_turn_by_turn(server):
    configure(server.entry())
    for content in ("first", "second"):
        server.script(call("write_file", path="a.txt", content=content), "Done")
    cli("chat", "--grant", "write_file", stdin="One\nTwo\n/undo\n")
    assert Path("a.txt").read_text() == "first"


def test_a_file_that_has_changed_since_stops_all_of_it(db):
    id = run(db, shell("echo a > a; echo b > b"))
    write("b", "mine")
    with pytest.raises(UsageError, match="b has changed since"):
        db.undo(id)
    assert Path("a").exists() and Path("b").read_text() == "mine"


def test_a_file_that_was_only_ignored_before_is_not_taken_for_new(db):
    write(".gitignore", "private\n"), write("private", "Keep me")
    db.undo(run(db, shell("echo > .gitignore")))
    assert Path("private").read_text() == "Keep me"


def test_a_file_past_the_limit_is_named_and_not_kept(open_db):
    db = open_db(limits={"changedFileBytes": 10})
    write("big", "x" * 11)
    id = run(db, shell("echo y >> big"))
    assert [change.path for change in db.changes(id)] == ["big"]
    with pytest.raises(UsageError, match="changedFileBytes"):
        db.undo(id)


def test_without_the_key_a_file_keeps_its_own_credential(db, open_db, tmp_path):
    write("app.cfg", text := f"key = {KEY}\nmode = old\n")
    edited = run(db, ("edit_file", {"path": "app.cfg", "old": "old", "new": "new"}))
    removed = run(db, shell("mv app.cfg .agentdb/kept"))
    elsewhere = open_db(path=shutil.copy(db.path, tmp_path / "copy.db"), readonly=True)
    with pytest.raises(UsageError, match="sealed under a key"):
        elsewhere.undo(removed)
    db.undo(removed)
    elsewhere.undo(edited)
    assert Path("app.cfg").read_text() == text


def test_changes_are_erased_and_shared_like_any_text(db, open_db):
    write("people.txt", "Zorblat\n")
    id = run(db, shell("rm people.txt"))
    db.snapshot(".agentdb/shared.db", run=id)
    assert open_db(path=".agentdb/shared.db").changes(id) == db.changes(id) != []
    Path(".agentdb/shared.db").unlink()
    db.forget(matching="Zorblat")
    assert b"zorblat" not in bytes_on_disk() and column(db, "SELECT path FROM file_changes") == [
        None
    ]
    with pytest.raises(UsageError, match="removed"):
        db.undo(id)


@pytest.mark.parametrize("path", ["../outside", "/outside", ".git/config", "link/file"])
def test_a_file_cannot_name_a_path_outside_the_project(db, path, tmp_path):
    from agentdb.journal.kinds.files import Change, ChangeEntry, FileVersion

    Path("link").symlink_to(tmp_path)
    path = path.replace("/outside", f"{tmp_path}/outside") if path[0] == "/" else path
    body = Change(path, FileVersion(0o100644, "Planted"))
    db._journal.append(ChangeEntry(run_id=(id := run(db)), status="deleted", body=body))
    with pytest.raises(UsageError):
        db.undo(id)
    assert not Path(path).exists()


def test_a_killed_recording_has_kept_its_changes(server, monkeypatch):
    aim_at(monkeypatch, server.origin)
    write("a.txt", "old")
    edit = "import time\nfor text in 'AB': Path('a.txt').write_text(text); time.sleep(2.6)"
    server.script(completion(None, ("python", {"code": edit})))
    monkeypatch.setenv("DIE", "1")
    run_command("record", "--", *client("own_tools"), "Go", code=-signal.SIGKILL)
    cli("undo", "last", "--yes")
    assert Path("a.txt").read_text() == "old"


@pytest.mark.parametrize(
    "command",
    [
        "mv d e; ln -s e d",
        "rm -r d; echo file > d",
        "rm f; mkdir -p f/empty; echo new > f/new",
        "mv f d/f; mv d f",
        "mkdir -p empty/a/b; echo new > empty/a/b/new",
        "echo changed > build/added; echo changed > added.log",
    ],
)
def test_files_folders_and_links_may_take_each_others_place(db, project, command):
    make_repository({"d/x": "x", "f": "f", "build/added": "b", "added.log": "a"})
    write(".gitignore", "build/\n*.log\n"), write("build/other", "o"), Path("empty").mkdir()
    before = (files_in(project), sorted(filter(Path.is_dir, Path().glob("[!.]*/**"))))
    assert db.undo(run(db, shell(command)))
    assert (files_in(project), sorted(filter(Path.is_dir, Path().glob("[!.]*/**")))) == before


@pytest.mark.parametrize("since", ["mkdir f; echo > f/mine", "echo > d", "ln -s .agentdb d"])
def test_nothing_is_undone_if_something_is_in_the_way(db, project, since):
    write("d/x", "x"), write("f", "f")
    id = run(db, shell("rm -r d f; echo new > a"))
    subprocess.run(since, shell=True, check=True)
    before = files_in(project)
    with pytest.raises(UsageError, match=r"Nothing was undone: .* in the way"):
        db.undo(id)
    assert files_in(project) == before


def test_a_file_that_was_moved_in_is_not_lost(db, tmp_path):
    write(".gitignore", "private/\n"), write("private/a", "One"), write("b", "Old")
    outside = write(tmp_path / "outside", "Two")
    moves = shell(f"mv private/a a; echo More >> a; mv {outside} b")
    id = run(db, moves, ("write_file", {"path": "c", "content": "Three"}))
    said = cli("undo", id, "--yes").stderr
    (folder,) = Path(".agentdb/undone").glob(f"{id[:8]}*")
    assert {file.name: file.read_text() for file in folder.iterdir()} == {
        "a": "OneMore\n",
        "b": "Two",
    }
    assert str(folder) in said and Path("b").read_text() == "Old" and not Path("a").exists()


def test_a_database_that_undo_has_kept_is_none_of_the_folders_files(db):
    db.undo(run(db, shell("echo Not ours > app.db")))
    assert list(Path(".agentdb/undone").glob("*/app.db"))
    for folder in (".agentdb", "."):
        assert list(cli_json("verify", "--db", folder)["files"]) == [
            str(Path(".agentdb/agent.db").relative_to(folder))
        ]
