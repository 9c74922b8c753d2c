"""Run the docs' examples, each page in a project of its own, with the handbook as `docs`."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import CHECKOUT, COMMAND, HANDBOOK, cli_json, column, write
from support.programs import need_sqlite3, need_ssh_keygen
from support.recording import aim_at, completion
from support.server import call

import agentdb

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").rglob("*.md"))]
ID = r"\b[0-9a-f]{8,64}\b"


def blocks(page):
    return re.findall(r"^```(\w+)(?: file=(\S+))?\n(.*?)^```", page.read_text(), re.M | re.S)


def shell(script):
    """The launcher is the installed command here; another test sees to its set-up."""
    if "ssh-keygen" in script:
        need_ssh_keygen()
    env = os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    script = re.sub(r"^(.*)  # exits (\d)$", r"\1 && exit 9 || [ $? = \2 ]", script, flags=re.M)
    script = script.replace("python3 cli.py", "agentdb")
    done = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stdout}\n{done.stderr}"
    return done.stdout + done.stderr


def stock(query, path=".agentdb/agent.db"):
    said = subprocess.check_output(["sqlite3", "-bail", "-readonly", "-json", path, query])
    return json.loads(said or "[]")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, heard, server, monkeypatch):
    if page.stem == "debug-a-program":  # whose reader has a key
        aim_at(monkeypatch, server.origin)
        server.script(completion("4200"), completion("Four thousand two hundred"))
    if page.stem != "tutorial":  # which starts in an empty folder
        shutil.copytree(HANDBOOK, "docs")
        shutil.copytree(HANDBOOK, "fixtures/handbook")
    real_ids = {}  # for those that the page shows
    for language, file, text in blocks(page):
        if file:
            write(file, text)
        elif language == "sh":
            shell(text)
        elif language == "console":
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n|\n)*)", text, re.M):
                said = shell(re.sub(ID, lambda id: real_ids.get(id[0], id[0]), command))
                lines = {without_ids(line): line for line in said.splitlines()}
                for line in filter(None, shown.splitlines()):
                    assert without_ids(line) in lines, said
                    pairs = (re.findall(ID, text) for text in (line, lines[without_ids(line)]))
                    real_ids.update(zip(*pairs, strict=True))
        elif language == "python":
            exec(text, names := {})
            for name in (name for name in list(names) if name.startswith("test_")):
                names[name]()
        elif language == "json":
            agentdb.open(":memory:", config=json.loads(text), listener=heard).close()
            assert heard.messages == []


def without_ids(text):
    return re.sub(r" \([\d,]+ ms\)| after [\d,.]+ s", "", re.sub(ID, "ID", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_an_example_that_is_not_run_says_why(page):
    unmarked = re.findall(r"(?<!-->\n)^```text\n.*", page.read_text(), re.M)
    assert not unmarked or page.stem in ("commands", "signatures")  # these are generated


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.M) if anchor else [""]
        assert anchor in [
            heading.lower().replace(" ", "-").replace("'", "") for heading in headings
        ]


def test_stock_sqlite_answers_each_audit_query(history, server):
    need_sqlite3()
    db, runs = history
    server.script(call("write_file", path="a", content="b"), 'Née "x"\u2028\x7f [nowhere.md:3]')
    db.run("Write", grants=["write_file"])
    db.invalidate("docs/backups.md", by="ops", reason="Old")
    db.forget(runs["failed"].id)
    *queries, chain = (
        text for language, _, text in blocks(CHECKOUT / "docs" / "sql.md") if language == "sql"
    )
    assert len(queries) == 15
    for query in queries:
        assert len(stock(query)) == len(db.sql(query)) > 0, query
    assert stock(chain) == db.sql(chain) == [{"broken_at": None}]
    for number, edit in enumerate(
        (
            "UPDATE payloads SET body = replace(body, 'Thirty', 'Ninety')",
            "UPDATE entries SET status = 'ok' WHERE status = 'denied'",
            "DELETE FROM payloads WHERE seq = 2",
        )
    ):
        db.snapshot(copy := f"{number}.db")
        subprocess.run(["sqlite3", copy, edit], check=True)
        assert stock(chain, copy) == [
            {"broken_at": cli_json("verify", "--db", copy, code=1)["broken_at"]}
        ]


def test_stock_sqlite_reads_every_table_and_view(open_db):
    need_sqlite3()
    db = open_db(path=shutil.copy(CHECKOUT / "fixtures" / "format-1.db", "copy.db"))
    assert stock("PRAGMA integrity_check", "copy.db") == [{"integrity_check": "ok"}]
    for name in column(db, "SELECT name FROM sqlite_schema WHERE type IN ('table', 'view')"):
        said = subprocess.check_output(
            ["sqlite3", "-bail", "copy.db", f"SELECT * FROM {name}", f"SELECT count(*) FROM {name}"]
        )
        assert [int(said.splitlines()[-1])] == column(db, f"SELECT count(*) FROM {name}")
