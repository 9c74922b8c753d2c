"""Ask about real documents, then replay and audit a copy, through the installed command."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from support import CHECKOUT, HANDBOOK, cli, cli_json, configure, write
from support.server import call

QUESTION = "How long are backups kept?"


def test_it_answers_from_the_httpx_pages_and_embeds_them_once(data):
    pages = data / "httpx-docs" / "docs"
    first = cli("run", "What is the default timeout?", "--source", pages, process=True)
    assert "five seconds" in first.stdout or "5 seconds" in first.stdout
    assert "timeouts.md:" in first.stdout and len(first.stdout) < 1200
    assert "not a language model" in first.stdout and "23 embedded" in first.stderr
    second = cli("run", "How do I enable HTTP/2?", "--source", pages)
    assert "23 unchanged, 0 embedded" in second.stderr and "http2" in second.stdout


def test_local_says_when_the_sources_hold_no_answer():
    run = cli_json("run", "Who won the 1998 football world cup?", "--source", HANDBOOK)
    assert run["answer"].startswith("The sources hold no answer") and run["sources"] == []


def test_a_plain_copy_replays_with_no_source_server_or_model(server, project, tmp_path):
    shutil.copytree(HANDBOOK, "docs")
    configure(server.entry(), embedder={}, reranker={})
    server.script(call("search", query="backups"), "Thirty days. [docs/backups.md:7]")
    answers = [
        cli_json("run", QUESTION, "--source", "docs", *flags)["answer"]
        for flags in ([], ["--provider", "local"])
    ]
    assert cli_json("run", "This one fails", code=1)["status"] == "failed"
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    shutil.copy(".agentdb/agent.db", elsewhere / "copy.db")
    shutil.rmtree("docs")
    calls = len(server.seen)
    there = {"cwd": elsewhere, "env": os.environ | {"HF_HOME": str(tmp_path / "no-models")}}
    replay = cli_json("replay", "--all", "--db", "copy.db", **there)
    assert [run["result"] for run in replay["runs"]] == ["identical"] * 3
    assert [run["answer"] for run in replay["runs"]] == [*answers, None]
    assert cli_json("verify", "--db", "copy.db", **there)["valid"]
    assert len(server.seen) == calls and not (tmp_path / "no-models").exists()
    assert [path.name for path in elsewhere.iterdir()] == ["copy.db"]


def test_every_run_has_one_decision_and_one_provenance_entry(db, server):
    server.script("fine")
    runs = [db.run("One that works"), db.run("One that fails")]
    for table in ("decisions", "provenance"):
        assert db.sql(f"SELECT run_id FROM {table}") == [{"run_id": run.id} for run in runs]
    assert [row["outcome"] for row in db.sql("SELECT * FROM decisions")] == ["completed", "failed"]


def test_replay_names_the_step_where_a_changed_loop_diverges(db, server, monkeypatch):
    from agentdb.engine import loop as run_module

    server.script(call("list_files"), call("list_files", glob="*.md"), "Nothing here.")
    run = db.run("Look around")
    original = run_module.result_message

    def reworded(entry, wording):
        import msgspec

        message = original(entry, wording)
        return msgspec.structs.replace(message, text=message.text + "!" * (entry.step == 5))

    monkeypatch.setattr(run_module, "result_message", reworded)
    replay = db.replay(run.id)
    assert not replay.identical
    assert (replay.runs[0].result, replay.runs[0].diverged_at) == ("diverged", 6)


def test_without_models_it_searches_by_keyword_and_says_so():
    absent = {"model": "models/absent/here"}
    configure(embedder=absent, reranker=absent)
    done = cli("run", QUESTION, "--source", HANDBOOK)
    assert "thirty days" in done.stdout
    assert done.stderr.count("keyword search only") == 1 and "No reranker" in done.stderr


def test_json_has_the_documented_fields_and_nothing_else_is_on_stdout():
    configure()
    run = cli_json("run", "-", "--source", HANDBOOK, stdin=QUESTION, process=True)
    assert (run["status"], run["agent"], run["provider"]) == ("completed", "researcher", "local")
    assert run["sources"][0]["source"].endswith("backups.md") and run["cost_usd"] == 0
    assert run["head"] == cli_json("verify")["head"]
    assert cli_json("decisions", "show", run["decision_id"][:6])["run_id"] == run["run_id"]
    assert cli_json("runs")[0]["task"] == QUESTION


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, with nothing that git ignores."""
    folder = tmp_path_factory.mktemp("clone")
    ignored = shutil.ignore_patterns(".*", "__pycache__", "tests", "bench")
    shutil.copytree(CHECKOUT, folder, ignore=ignored, dirs_exist_ok=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
        subprocess.run(["git", *step], cwd=folder, check=True, capture_output=True)
    return folder


def main_job(*command, **options):
    arguments = [*command, "run", QUESTION, "--source", HANDBOOK, "--json"]
    done = subprocess.run(arguments, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    assert "thirty days" in json.loads(done.stdout)["answer"]
    return done.stderr


def test_the_launcher_sets_itself_up_once(clone, monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "no")  # most of what it installs is never imported
    assert "First use: installing" in main_job(sys.executable, clone / "cli.py")
    assert "First use" not in main_job(sys.executable, clone / "cli.py")


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(kind, clone, tmp_path):
    def python(*arguments):
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)

    source, target = f"git+{clone.as_uri()}", tmp_path / "installed"
    if kind == "wheel":  # by way of the sdist, so that it is tested too
        python("-m", "build", "--outdir", tmp_path / "dist", clone)
        (source,) = (tmp_path / "dist").glob("*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", target, source)
    script = write(
        tmp_path / "installed.py",
        "import agentdb.cli\nassert "
        f"agentdb.__file__.startswith({str(target)!r})\nagentdb.cli.main()",
    )
    main_job(sys.executable, script, env=os.environ | {"PYTHONPATH": str(target)})
