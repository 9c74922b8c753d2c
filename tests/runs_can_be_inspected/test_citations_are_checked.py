import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import HANDBOOK, cli, cli_json, configure
from support.server import Raw, call, fail

from agentdb.errors import ConfigError, PublishError, UsageError

ANSWER = (
    "Backups are kept for thirty days. [docs/backups.md:7-8] "
    "They are stored on the moon. [docs/backups.md:400] Nobody minds that at all."
)


@pytest.fixture
def researched(server):
    shutil.copytree(HANDBOOK, "docs")
    server.script(call("search", query="backups kept"), ANSWER)


def test_a_citation_of_text_that_was_never_read_is_flagged(db, researched, heard):
    run = db.run("How long are backups kept?", sources=["docs"])
    assert [(s.start_line, s.verified) for s in run.sources] == [(7, True), (400, False)]
    assert "cites [docs/backups.md:400], which this run never read" in heard
    (finding,) = db.sql("SELECT * FROM findings")
    claims = [(claim["text"], len(claim["sources"])) for claim in json.loads(finding["claims"])]
    assert claims == [
        ("Backups are kept for thirty days.", 1),
        ("They are stored on the moon.", 1),
        ("Nobody minds that at all.", 0),
    ]
    assert (finding["title"], finding["confidence"]) == ("How long are backups kept?", 0.33)


def test_out_and_a_later_export_from_a_copy_write_the_same_files(server, researched, tmp_path):
    configure(server.entry(price={"input": 1, "output": 1}))
    run = cli_json("run", "How long?", "--source", "docs", "--out", "report")
    shutil.copy(".agentdb/agent.db", tmp_path / "copy.db")
    cli("export", "last", "--db", "copy.db", "--out", "later", cwd=tmp_path)
    files = {path.name: path.read_text() for path in Path("report").iterdir()}
    assert files == {path.name: path.read_text() for path in (tmp_path / "later").iterdir()}
    assert json.loads(files["sources.json"]) == run["sources"]
    assert yaml.safe_load(files["finding.yaml"])["summary"].startswith("Backups are kept")
    log = yaml.safe_load(files["worklog.yaml"])
    assert log["totals"]["tool_calls"] == {"search": 1} and log["totals"]["cost_usd"] == 0.00024
    assert [step.get("input_tokens") for step in log["steps"]] == [None, None, 100, None, 100]


def test_a_run_without_an_answer_has_nothing_to_export(db):
    with pytest.raises(UsageError, match="is failed, so it has no finding"):
        db.export(db.run("Go").id, "out")
    assert not Path("out").exists()


def test_publishing_is_off_until_the_config_enables_it(open_db, server, servers):
    endpoint = servers()
    server.script("Ok")
    db = open_db(server.entry(), publish={"url": endpoint.url})
    with pytest.raises(ConfigError, match="Publishing is off"):
        db.publish(db.run("Go").id)
    assert endpoint.seen == []


def test_publishing_is_safe_to_retry(open_db, server, servers, monkeypatch):
    endpoint = servers()
    monkeypatch.setenv("REVIEW", "let-me-in-please")
    settings = {"enabled": True, "url": endpoint.url, "apiKeyEnv": "REVIEW"}
    db = open_db(server.entry(), publish=settings)
    server.script("Ok")
    run = db.run("Go")
    assert endpoint.seen == []
    endpoint.script(fail(502), Raw({"id": "f/1"}, 409), fail(503), Raw({}))
    for _ in range(2):
        with pytest.raises(PublishError, match="safe to try again"):
            db.publish(run.id)
    configure(publish=settings)
    for _ in range(2):
        assert cli("publish", "last").stdout == "Finding f/1 is in_review.\n"
    requests = [(seen.method, seen.path) for seen in endpoint.seen]
    assert requests == [("POST", "/v1")] * 2 + [("PATCH", "/v1/f%2F1")] * 2
    assert {seen.headers["idempotency-key"] for seen in endpoint.seen[:2]} == {run.id}
    assert endpoint.seen[-1].headers["authorization"] == "Bearer let-me-in-please"
    assert endpoint.seen[-1].body == {"status": "in_review"}
