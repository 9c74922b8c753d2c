"""A real Ollama server with a real, weak model: these tests judge protocol and accounting only.

Tasks spell out the call to make. A vaguer one can leave the model close to a tie, which the CPU's
rounding or the date in the prompt then decides. Ollama's `top_logprobs` shows how close it is.
"""

import json
import re
import shutil
import subprocess

import pydantic
import pytest
from playwright.sync_api import expect
from support import COMMAND, HANDBOOK, assert_sound, cli, cli_json, column, configure, write
from support.browser import tile, viewer, visit
from support.media import png
from support.recording import CLIENTS, aim_at, client, node_modules
from support.server import dead_url

import agentdb
from agentdb.evals.grading import read_score

FORMATS = ["chat", "responses", "anthropic", "ollama"]
READER = "---\ntools: [search]\n---\nCall search once, then answer in one sentence.\n"
BACKUPS = "Search for how long backups are kept."
BRIEF = {"tokens": 150}  # of search results: reading the prompt takes most of the model's time
REPLIES = """
SELECT body -> '$.output.reply' FROM entries JOIN payloads USING (seq)
WHERE kind = 'model' ORDER BY seq"""
ANSWERED_CALLS = """
SELECT body ->> '$.input.id' FROM entries JOIN payloads USING (seq)
WHERE kind = 'tool' ORDER BY seq"""


@pytest.fixture(autouse=True)
def reader(project):
    write("agents/reader/SKILL.md", READER)


def assert_the_model_searched_and_answered(db, run):
    assert run["status"] == "completed" and run["sources"]
    # The fallback for a model without tools would show here, as `no_tools`.
    assert set(column(db, "SELECT status FROM model_attempts")) == {"ok"}

    *asking, last = [json.loads(reply)["message"] for reply in column(db, REPLIES)]
    asked = [call["id"] for message in asking for call in message["tool_calls"]]
    assert asked and asked == column(db, ANSWERED_CALLS)
    assert db.sql("SELECT DISTINCT tool, status FROM tool_calls") == [
        {"tool": "search", "status": "ok"}
    ]
    assert run["answer"] == last["text"].strip() and "<tool_call>" not in run["answer"]

    calls = db.sql("SELECT * FROM model_calls ORDER BY step")
    assert all(call["output_tokens"] > 0 and not call["estimated"] for call in calls)
    for total in ("input_tokens", "output_tokens"):
        assert run[total] == sum(call[total] for call in calls)
    # By the server's count, the second prompt held the result as well as the call.
    first, second = calls[:2]
    assert second["input_tokens"] > first["input_tokens"] + first["output_tokens"] + 50


def test_the_model_searches_in_each_format_and_copies_replay_without_it(ollama, data, open_db):
    # One test for all formats, since stopping the server drops the prompt that it has cached.
    task, runs, prompt_sizes = "Search for the default timeout.", {}, {}
    for format in FORMATS:
        configure(ollama.entry(format=format), admission=BRIEF)
        file = f"{format}.db"
        runs[format] = cli_json(
            "run", "reader", task, "--source", data / "httpx-docs", "--db", file
        )
        subprocess.run(["cp", file, f"copy-{file}"], check=True)
        db = open_db(path=file, readonly=True)
        assert_the_model_searched_and_answered(db, runs[format])
        prompt_sizes[format] = column(db, "SELECT input_tokens FROM model_calls ORDER BY step")[0]
    assert len(set(prompt_sizes.values())) == 1, "a format lost or added part of the prompt"

    ollama.stop()
    assert ollama.version() is None
    for format, run in runs.items():
        copy = f"copy-{format}.db"
        (replayed,) = cli_json("replay", "--all", "--db", copy)["runs"]
        assert (replayed["run_id"], replayed["result"]) == (run["run_id"], "identical")
        assert cli_json("verify", "--db", copy, "--head", run["head"])["valid"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_reply_cut_at_the_cap_is_recorded_as_cut(format, ollama, open_db):
    write("agents/talker/SKILL.md", "---\ntools: []\n---\nAnswer at length.\n")
    db = open_db(ollama.entry(format=format, maxOutputTokens=3), budget={"turns": 1})
    db.run("Describe the four seasons.", agent="talker")
    assert column(db, "SELECT output_tokens FROM model_calls") == [3]
    assert json.loads(column(db, REPLIES)[0])["stop"] == "length"


@pytest.mark.parametrize("format", FORMATS)
def test_a_model_without_tools_is_searched_for(format, ollama, open_db, heard):
    db = open_db(ollama.entry(format=format, model="granite-no-tools"), admission=BRIEF)
    run = db.run(BACKUPS, agent="reader", sources=[HANDBOOK])
    assert run.status == "completed" and "".join(heard.pieces) == run.answer
    assert "does not support tools: searching first" in heard
    assert run.input_tokens > 200 and run.output_tokens > 0
    assert column(db, "SELECT status || estimated FROM model_attempts") == [
        "no_tools0",
        "ok0",
        "ok0",
    ]
    assert_sound(db)


def test_a_run_fails_over_to_it_from_a_dead_port(ollama, open_db, heard):
    db = open_db(
        ollama.entry(baseUrl=dead_url()),
        ollama.entry(name="ollama", contextWindow=4096, models=["granite"]),
        admission=BRIEF,
    )
    run = db.run(BACKUPS, agent="reader", sources=[HANDBOOK])
    assert (run.status, run.provider) == ("completed", "ollama")
    assert "custom-local failed, falling back to ollama: unreachable" in heard
    assert_sound(db)


def test_it_serves_as_the_judge(ollama, open_db):
    db = open_db(ollama.entry(), models=True)
    task = {"input": "Name a colour.", "expectedOutput": "Blue."}
    suite = write("s.json", json.dumps({"name": "s", "metrics": ["relevance"], "tasks": [task]}))
    result = db.evaluate("researcher", suite, provider="local", judge_provider="custom-local")
    (verdict,) = db.runs(agent="judge")
    assert verdict["status"] == "completed" and verdict["output_tokens"] > 0
    assert result.metrics == {"relevance": read_score(verdict["answer"])}
    assert result.passed == (result.metrics["relevance"] is not None)
    assert_sound(db)


def test_check_asks_the_server_for_its_models(ollama):
    configure(ollama.entry(), ollama.entry(name="ollama", model="absent"))
    said = cli("check", "--online", code=2).stdout
    assert said.count("error") == 1 and "absent: the server does not list that model" in said


@pytest.mark.parametrize("provider", ["ollama", "lmstudio"])
def test_it_serves_as_the_embedder_in_both_formats(provider, ollama, open_db):
    db = open_db(embedder={"provider": provider, "model": "minilm", "baseUrl": ollama.origin})
    assert db.index(HANDBOOK).embedded == 6
    assert db.search("undoing a bad version that went live")[0].heading == "Deploys > Rolling back"
    assert db.add_documents(["1 2 3 4 5 6 7 8 9 " * 110]).embedded == 1  # over the model's window


class Verdict(pydantic.BaseModel):
    refunded: bool
    reason: str


# In Anthropic's format Ollama enforces no schema, and this model cannot follow one unaided.
@pytest.mark.parametrize("format", ["chat", "responses", "ollama"])
def test_its_calls_are_approved_singly_and_its_answer_is_typed(format, ollama, open_db):
    paid = []

    @agentdb.tool(protected=True)
    def refund(order_id: str, cents: int) -> str:
        """Refund an order."""
        paid.append({"order_id": order_id, "cents": cents})
        return "Refunded."

    agent = agentdb.Agent("support", "Call refund, then answer.", tools=[refund], output=Verdict)
    db, approved = open_db(ollama.entry(format=format, maxOutputTokens=150)), []
    task = 'Call refund with {"order_id": "A1", "cents": 500}.'
    run = db.run(task, agent=agent, on_denied="pause", memory=False)
    while run.pending:
        assert paid == approved
        approved.append(run.pending[0].arguments)
        run = db.resume(run.id, agent=agent, approve=[run.pending[0].id], by="ops")
    assert isinstance(run.output, Verdict), run
    assert approved and paid == approved
    assert column(db, "SELECT decided_by FROM approvals") == ["ops"] * len(paid)
    assert_sound(db)


@pytest.mark.parametrize("format", FORMATS)
def test_an_image_is_never_dropped_in_silence(format, ollama, open_db):
    db = open_db(ollama.entry(format=format, maxOutputTokens=5))
    image = agentdb.Attachment(png(), "image/png")
    run = db.run("What is this?", agent=agentdb.Agent("a"), attachments=[image], memory=False)
    assert run.status == "failed" and "no_attachments" in run.error


def test_the_model_distils_a_conversation_and_that_replays(ollama, open_db):
    db = open_db(ollama.entry(format="ollama", maxOutputTokens=300)).for_user("ann")
    (message,) = db.add_messages("c", [{"content": "I live in Paris and work as a nurse."}])
    done = db.distill("c")
    assert (done.status, done.messages) == ("completed", 1) and done.added, done.error
    assert any("Paris" in fact.content for fact in db.memory.long_term.items())
    assert db.distill("c").run_id is None and db.replay(done.run_id).identical
    db.forget(message.id)
    assert db.memory.long_term.items() == []


def test_unchanged_programs_are_recorded_and_replay_without_the_server(ollama, monkeypatch):
    names = ["openai_sdk", "anthropic_sdk", "ollama_sdk", "agents_sdk"]
    programs = {name: client(name) for name in [*names, "pydantic_agent", "langchain_agent"]}
    programs["node_sdk"] = ["node", CLIENTS / "node_sdk.cjs"]
    monkeypatch.setenv("NODE_PATH", str(node_modules()))
    aim_at(monkeypatch, ollama.origin)
    task, printed = "What is the weather in Oslo?", {}
    for name, program in programs.items():
        printed[name] = cli("record", "--db", f"{name}.db", "--", *program, task).stdout
        calls = cli_json("sql", "--db", f"{name}.db", "SELECT tool, result FROM tool_calls")
        assert [(call["tool"], call["result"][:3]) for call in calls] == [("weather", "Dry")], name
    ollama.stop()
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(variable)
    for name, program in programs.items():
        replay = ["replay", "last", "--db", shutil.copy(f"{name}.db", "copy.db"), "--", *program]
        done = cli(*replay, task)
        assert done.stdout == printed[name] and "executed" not in done.stderr, name
        done = subprocess.run([COMMAND, *replay, "And in Bergen?"], capture_output=True, text=True)
        assert done.returncode == 1 and re.search(r'^\+ +content: "And in', done.stderr, re.M), name


def test_the_viewer_shows_its_run_as_sql_does(ollama, open_db, page):
    db = open_db(ollama.entry(), admission=BRIEF)
    run = db.run(BACKUPS, agent="reader", sources=[HANDBOOK])
    (row,) = db.sql("SELECT * FROM runs")
    with viewer() as url:
        visit(page, url, f"run?id={run.id}")
        expect(page.locator(".checks")).to_contain_text("entries verify replay: identical")
        expect(tile(page, "Tokens in")).to_have_text(f"{row['input_tokens']:,}")
        expect(tile(page, "Tokens out")).to_have_text(f"{row['output_tokens']:,}")
        replies = page.locator(".turn[data-role=assistant]")
        expect(replies).to_have_count(len(db.sql("SELECT 1 FROM model_calls")))
        expect(replies.last).to_contain_text(max(re.findall(r"[a-z]+", row["answer"]), key=len))
