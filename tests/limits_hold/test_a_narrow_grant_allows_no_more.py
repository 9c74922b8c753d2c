import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import assert_sound, cli, column, configure, write
from support.server import call

from agentdb.tools.gate import is_within


@pytest.mark.parametrize(
    ("command", "is_allowed"),
    [
        ("git diff", True),
        ("git diff --stat 'a file' 2>&1 | head -5 && git  diff HEAD~1", True),
        ("git diff 'a; b $(c)'", True),
        ("git difftool", False),
        ("git push", False),
        ("git diff; touch x", False),
        ("git diff\ntouch x", False),
        ("git diff & touch x", False),
        ("git diff $(touch x)", False),
        ('git diff "`touch x`"', False),
        ("git diff > x", False),
        ("git diff <(touch x)", False),
        ("PAGER=touch git diff", False),
        ("", False),
    ],
)
def test_each_command_of_a_chain_must_have_a_granted_start(command, is_allowed):
    assert is_within("shell", {"command": command}, ["git diff", "head"], Path()) == is_allowed


PIECES = [*" ;|&\n'\"`$()<>\\#{}!\t", "&&", "||", " true ", " touch x ", "2>&1", "$(", "x"]


@given(st.lists(st.sampled_from(PIECES), max_size=7).map("".join))
@example("'; touch x '")
def test_a_real_shell_does_nothing_else_with_what_a_prefix_lets_through(tail):
    command = f"true {tail}"
    if is_within("shell", {"command": command}, ["true"], Path()):
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert not Path("x").exists() and "not found" not in done.stderr


def test_a_path_grant_holds_below_it_and_not_through_a_link(db, server):
    write("tests/a.py", "kept")
    write("src/a.py", "")
    Path("src/link").symlink_to("../tests")
    paths = ["src/new/b.py", "src/../tests/a.py", "src/link/a.py", "src2/a.py"]
    server.script(*(call("write_file", path=path, content="x") for path in paths), "Done.")
    db.run("Go", grants=["write_file:src"])
    assert column(db, "SELECT status FROM tool_calls") == ["ok", *["denied"] * 3]
    assert Path("tests/a.py").read_text() == "kept" and "only for src" in server.seen[-1].text
    assert_sound(db)


@pytest.mark.parametrize(
    ("url", "is_allowed"),
    [
        ("https://docs.test/api/x?y=1", True),
        ("https://docs.test/apix", False),
        ("https://docs.test/api/%2e%2e/x", False),
        ("https://docs.test@other.test/api", False),
        ("http://docs.test/api", False),
    ],
)
def test_an_address_grant_holds_below_it(url, is_allowed):
    assert is_within("fetch_url", {"url": url}, ["docs.test/api"], Path()) == is_allowed


@pytest.mark.parametrize("grant", ["shell:", "shell:a; b", "refund:10"])
def test_a_grant_that_cannot_be_narrowed_so_is_refused(grant):
    configure()
    assert grant in cli("run", "Go", "--grant", grant, code=2).stderr


def test_a_question_shows_the_command_and_a_no_gives_its_reason(db, server, heard):
    heard.answers = ["no: use the script"]
    server.script(call("shell", command="echo one\necho two"), "Right.")
    db.run("Go")
    assert "  $ echo one\n  $ echo two" in heard
    assert "use the script" in server.seen[1].results[0]
    assert_sound(db)
