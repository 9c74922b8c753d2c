import os
import time
from pathlib import Path
from typing import Literal

import pytest
from support import assert_sound, cli, column, configure, write
from support.server import Raw, Say, call

import agentdb
from agentdb.errors import UsageError
from agentdb.tools.built_in.fetch import is_public

KEY = "sk-proj-" + "Zq7" * 12
EVERYTHING = ["write_file", "edit_file", "shell", "fetch_url"]


@pytest.fixture
def use(open_db, server):
    """What the model is told after it makes one call."""

    def use(tool, /, settings=None, tools=(), **arguments):
        db = open_db(server.entry(), **settings or {})
        server.script(call(tool, **arguments), "Done.")
        assert db.run("Go", grants=EVERYTHING, tools=tools).status == "completed"
        assert_sound(db)
        return server.seen[-1].results[0]

    return use


def test_a_typed_function_becomes_a_tool(use, server):
    @agentdb.tool
    async def book(city: str, nights: int = 1, room: Literal["single", "double"] = "single"):
        """Book a room."""
        return {"city": city, "nights": nights}

    assert use("book", tools=[book], city="Oslo", nights="2") == '{"city":"Oslo","nights":2}'
    spec = server.seen[0].body["tools"][-1]["function"]
    assert spec["description"] == "Book a room." and spec["parameters"]["required"] == ["city"]
    assert "Invalid enum value 'suite'" in use("book", tools=[book], city="Oslo", room="suite")
    assert "missing required field `city`" in use("book", tools=[book])
    assert "unknown field `pets`" in use("book", tools=[book], city="Oslo", pets=1)


def test_what_goes_wrong_goes_back_to_the_model(db, server):
    def divide(by: int) -> float:
        return 1 / by

    calls = [("divide", {"by": 0}), ("teleport", {}), ("divide", '{"by": ')]
    server.script(Say(calls=calls), "Sorry.")
    assert db.run("Go", tools=[divide]).answer == "Sorry."
    crashed, unknown, garbled = server.seen[1].results
    assert "ZeroDivisionError" in crashed and 'no tool "teleport"' in unknown
    assert "not a JSON object" in garbled
    assert column(db, "SELECT status FROM tool_calls") == ["error"] * 3


def test_a_tool_that_cannot_be_described_is_refused_before_the_run(db):
    def loose(*words):
        return words

    with pytest.raises(UsageError, match="only named parameters"):
        db.run("Go", tools=[loose])
    with pytest.raises(UsageError, match="cannot name a tool"):
        agentdb.tool(lambda: 1)
    assert db.runs() == []


def test_a_secret_reaches_the_tool_but_neither_the_model_nor_the_file(use, server, monkeypatch):
    monkeypatch.setenv("BILLING", "correct horse battery")
    got = []

    @agentdb.tool(secrets={"token": "BILLING"})
    def charge(cents: int, token: str) -> str:
        got.append(token)
        return f"charged with {token}"

    assert "charged with [REDACTED:secret:" in use("charge", tools=[charge], cents=1)
    assert got == ["correct horse battery"] and '"token"' not in server.seen[0].text
    assert b"horse" not in Path(".agentdb/agent.db").read_bytes()
    assert "unknown field" in use("charge", tools=[charge], cents=1, token="mine")


def test_files_are_read_listed_and_searched(use):
    write("src/a.py", "one\ntwo\nthree\n")
    write("src/b.bin", b"\0\1two")
    write("build/c.py", "two")
    write(".gitignore", "build/")
    assert use("read_file", path="src/a.py", start_line=2) == "[src/a.py:2-3]\n2| two\n3| three"
    assert use("list_files") == "src/a.py\nsrc/b.bin"
    assert use("grep", pattern="tw.") == "[src/a.py:2-2]\n2| two"
    assert "is binary" in use("read_file", path="src/b.bin")
    assert "is a folder" in use("read_file", path="src")
    assert "has 3 lines" in use("read_file", path="src/a.py", start_line=9)
    assert "not a valid regular expression" in use("grep", pattern="(")


@pytest.mark.parametrize(
    "path", ["../secret.txt", "ABSOLUTE", "out/secret.txt", "a/../../x", "out/new"]
)
def test_no_path_leaves_the_workspace(path, use, tmp_path):
    secret = write(tmp_path / "secret.txt", "private")
    Path("out").symlink_to(tmp_path)
    path = path.replace("ABSOLUTE", str(secret))
    assert "Refused" in use("read_file", path=path)
    assert "Refused" in use("write_file", path=path, content="mine")
    assert secret.read_text() == "private" and not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "path", [".env", "alias", "twin", ".agentdb/config.json", ".agentdb/agent.db"]
)
def test_credentials_and_state_are_out_of_reach(path, use):
    write(".env", "PLAIN=swordfish")
    configure()
    Path("alias").symlink_to(".env")
    os.link(".env", "twin")
    assert "Refused" in use("read_file", path=path)
    assert "Refused" in use("write_file", path=path, content="{}")
    assert use("grep", pattern="swordfish") == "No matches."


def test_a_placeholder_never_overwrites_a_secret(db, server):
    file = write("settings.py", f"KEY = '{KEY}'\r\nDEBUG = 1\r\n")

    def respond(request):
        if not request.results:
            return call("read_file", path="settings.py")
        if len(request.results) == 1:
            return call("write_file", path="copy.py", content=request.results[0])
        return (
            call("edit_file", path="settings.py", old="1\n", new="0\n")
            if len(request.results) == 2
            else "Ok"
        )

    server.respond = respond
    db.run("Turn debug off", grants=EVERYTHING)
    assert column(db, "SELECT status FROM tool_calls") == ["ok", "error", "ok"]
    assert file.read_bytes() == f"KEY = '{KEY}'\r\nDEBUG = 0\r\n".encode()
    assert KEY not in server.seen[-1].text


def test_edit_needs_text_that_occurs_once(use):
    assert use("write_file", path="new/a.txt", content="x x") == "Wrote 3 characters to new/a.txt."
    assert "occurs 2 times" in use("edit_file", path="new/a.txt", old="x", new="y")


def test_the_shell_gets_no_credentials(use, monkeypatch):
    monkeypatch.setenv("ANY_NAME", "swordfish")
    write(".env", f"OPENAI_API_KEY={KEY}\nWANTED=yes")
    printed = use(
        "shell", command="env; cat .env; exit 4", settings={"shell": {"passEnv": ["WANTED"]}}
    )
    assert printed.startswith("Exit code 4.") and printed.count("WANTED=yes") == 2
    assert "swordfish" not in printed and KEY not in printed


@pytest.mark.parametrize("then", ["sleep 60", "true"])
def test_the_shell_ends_its_children(then, use):
    command = f"setsid sleep 60 & echo $! > a; sleep 60 & echo $! > b; sleep 0.1; {then}"
    said = use("shell", command=command, settings={"shell": {"timeoutSeconds": 1}})
    assert ("time limit of 1 seconds" in said) == (then != "true")
    for name in "ab":
        status = Path(f"/proc/{Path(name).read_text().strip()}/status")
        assert not status.exists() or "zombie" in status.read_text()


def test_a_long_result_is_redacted_then_cut_and_marked(use):
    def dump() -> str:
        return "x" * 980 + " " + KEY + " " + "y" * 5000

    said = use("dump", tools=[dump], settings={"limits": {"toolResultBytes": 1000}})
    assert "sk-proj" not in said and "[Cut here: 981 of" in said  # before the placeholder


def test_fetch_refuses_a_private_address_unless_allowed(use, servers):
    site = servers()
    site.script(
        Raw("", 302, {"location": "/page"}),
        Raw(
            "<script>no</script><p>Caf\xe9</p>".encode("latin-1"),
            headers={"content-type": "text/html; charset=latin-1"},
        ),
    )
    assert "private address" in use("fetch_url", url=site.url) and site.seen == []
    assert use("fetch_url", url=site.url, settings={"fetch": {"allowPrivate": True}}).endswith(
        "1| Café"
    )
    assert "not an http or https URL" in use("fetch_url", url="ftp://")


def test_fetch_says_what_it_could_not_read(use, servers):
    site, page = servers(), "<style>.x {text-decoration: line-through}</style><b class=x>not</b>"
    site.script(Raw(page, headers={"content-type": "text/html"}))
    settings = {"fetch": {"allowPrivate": True}}
    assert "strikes out some text" in use("fetch_url", url=site.url, settings=settings)


def test_fetch_has_limits(use, servers):
    def trickle():
        while True:
            time.sleep(0.05)
            yield "x"

    site = servers()
    site.script(Raw("x" * 5000), Raw(trickle()), Raw("", 404), Raw(b"\0\1\2"))
    site.script(*[Raw("", 302, {"location": "/again"})] * 6)
    settings = {"fetch": {"allowPrivate": True, "maxBytes": 1000, "timeoutSeconds": 0.5}}
    for expected in ("fetch.maxBytes", "fetch.timeoutSeconds", "404", "binary", "redirects"):
        assert expected in use("fetch_url", url=site.url, settings=settings)


def test_which_addresses_count_as_private():
    private = ["10.1.2.3", "192.168.0.9", "169.254.1.1", "100.64.0.1", "::1", "::ffff:10.0.0.1"]
    assert [is_public(address) for address in [*private, "93.184.216.34"]] == [False] * 6 + [True]


def test_a_repeated_call_earns_one_warning_and_then_ends_the_run(db, server):
    server.respond = lambda _: call("list_files")
    run = db.run("Go")
    assert run.status == "failed" and "kept repeating" in run.error
    assert [request.text.count("same result") for request in server.seen] == [0, 0, 1]
    assert_sound(db)


def test_tool_results_cannot_drive_the_terminal(server):
    configure(server.entry())
    server.script("\x1b]0;owned\x07Hi")
    assert cli("run", "Go").stdout == "\\x1b]0;owned\\x07Hi\n"
