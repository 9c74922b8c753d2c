import shutil
import subprocess
from pathlib import Path

import pytest
from support import HANDBOOK, assert_sound, cli, cli_json, column, configure, write
from support.server import call

from agentdb.agents.registry import read_agent
from agentdb.errors import ConfigError, NotFoundError, UsageError


def scores(task, *flags):
    return {m["agent"]: m["score"] for m in cli_json("agents", "--detect", task, *flags)}


def test_a_review_for_security_ranks_reviewer_then_auditor():
    ranked = scores("review this PR and check for security issues")
    assert list(ranked.items())[:2] == [("reviewer", 4), ("auditor", 2)]


def test_only_whole_words_match():
    write("agents/picky/SKILL.md", "---\nkeywords: [pr, use]\n---\nBe picky.")
    assert scores("improve it because of the printer")["picky"] == 0
    assert scores("Use this PR.")["picky"] == 4


def test_changed_files_count_only_beside_a_keyword_or_the_stage():
    write("agents/dba/SKILL.md", "---\nkeywords: migration\nfiles: *.sql\nstages: [data]\n---\nHi")
    write("db/change.sql", "SELECT 1")
    subprocess.run(["git", "init", "-q"], check=True)
    assert scores("tidy up")["dba"] == 0
    assert scores("write the migration")["dba"] == 3
    assert scores("tidy up", "--stage", "data")["dba"] == 4


def test_a_run_names_its_agent_and_imports_no_other(db, server, heard):
    write("agents/broken/SKILL.md", "---\nkeywords: [kaboom]\n---\nHi")
    write("agents/broken/agent.py", "raise RuntimeError('imported')")
    server.script("a", "b")
    assert db.run("Please audit this").agent == "auditor" and 'Agent: auditor ("audit")' in heard
    assert db.run("Hello").agent == "researcher"
    with pytest.raises(ConfigError, match=r"agent\.py failed to load: RuntimeError: imported"):
        db.run("kaboom")
    with pytest.raises(NotFoundError, match='nearest known one is "reviewer"'):
        db.run("Hello", agent="reveiwer")
    assert len(db.runs()) == 2


def test_front_matter_sets_tools_and_model_and_prompts_are_read_for_each_run(db, server):
    skill = write(
        ".agentdb/agents/a/SKILL.md", "---\ntools: Read, Grep\nmodel: small\n---\nOne $x."
    )
    server.script("ok", "ok")
    db.run("Go", agent="a")
    write(skill, "Two.")
    write(".agentdb/prompts/system.md", "You are $agent. $instructions")
    db.run("Go", agent="a", memory=False)
    first, second = server.seen
    assert first.body["model"] == "small" and first.system.startswith("One $x.")
    assert [tool["function"]["name"] for tool in first.body["tools"]] == ["read_file", "grep"]
    assert (second.body["model"], second.system) == ("m", "You are a. Two.")
    assert_sound(db)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff---\r\ndescription: Use when: stuck\r\nkeywords: [no, yes]\r\n---\r\nBody\r\n",
        "\n--- \ndescription: >\n  Use when:\n  stuck\nkeywords:\n\t- no\n\t- yes\n...\nBody",
    ],
)
def test_front_matter_is_read_as_people_write_it(text):
    agent = read_agent(write("agents/a/SKILL.md", text).parent)
    assert (agent.description, agent.keywords) == ("Use when: stuck", ("no", "yes"))
    assert agent.instructions == "Body"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("---\nname: a\nBody", "no closing"),
        ("---\nkeywords: [a\n---\n", "line 3"),
        ("---\ntools: grep\ntools: shell\n---\n", '"tools" is set twice'),
        ("---\ntools: {a: b}\n---\n", '"tools" must be a list'),
    ],
)
def test_a_broken_skill_is_named_and_spoils_no_other(text, problem):
    with pytest.raises(ConfigError, match=problem):
        read_agent(write("agents/a/SKILL.md", text).parent)
    listed = cli("agents")
    assert "Skipping an agent" in listed.stderr and "researcher" in listed.stdout


def test_public_skills_load_unchanged_and_run(data):
    skills = sorted(data.rglob("SKILL.md"))
    configure()
    for skill in skills:
        shutil.copytree(skill.parent, Path("agents", skill.parent.name))
        run = cli_json("run", skill.parent.name, "How long are backups kept?", "--source", HANDBOOK)
        assert "thirty days" in run["answer"]
        last_line = skill.read_text().strip().split("\n")[-1]
        assert last_line in cli_json("trace", "last", "--prompt", 2)["system"]
    assert len(skills) == 7 and all(agent["description"] for agent in cli_json("agents"))


HANDLER = """
import agentdb

@agentdb.tool
def double(n: int) -> int:
    "Twice the number."
    return 2 * n

{prefix}def handle_message(message, context):
    seen = context.memory.get("seen") or ""
    context.memory.set("seen", seen + message.content[0])
    context.memory.store_vector(None, f"note on {{message}}", namespace="notes")
    found = context.memory.search_vectors(message, namespace="notes")[0].content
    luck = context.step("luck", lambda: __import__("os").urandom(4).hex())
    doubled = context.call_tool("double", n=21)
    parts = [seen, found, doubled, context.ask("Say hi", system="Be brief.")]
    parts += [luck, context.new_id(), context.now().isoformat(), len(context.conversation_history)]
    return agentdb.Reply("|".join(map(str, parts)))
"""


def custom(code):
    write("agents/custom/SKILL.md", "A custom agent.")
    return write("agents/custom/agent.py", code)


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_handler_replays_where_the_host_has_its_code(prefix, db, server):
    code = custom(HANDLER.format(prefix=prefix))
    server.script("hi", "hello")
    db.run("apples", agent="custom", conversation="c")
    run = db.run("bananas", agent="custom", conversation="c")
    assert run.error is None
    assert run.answer.startswith("a|note on bananas|42|hello|") and run.answer.endswith("|2")
    assert server.seen[0].system == "Be brief." == db.prompt(run.id, 8).system
    assert_sound(db)
    assert db.memory.long_term.get("seen") == "ab" and len(server.seen) == 2

    write(code, code.read_text().replace("n=21", "n=22"))
    changed = db.replay(run.id).runs[0]
    assert (changed.result, changed.diverged_at) == ("diverged", 7) and "22" in changed.reason
    code.unlink()
    lacking = db.replay(run.id)
    assert not lacking.identical and lacking.runs[0].result == "record-only"
    assert lacking.runs[0].answer == run.answer and "lacks the code" in lacking.runs[0].reason


def test_a_handler_resumes_and_cannot_swallow_a_pause(db, server):
    code = custom(
        "def handle_message(message, context):\n"
        "    first = context.ask('one')\n"
        "    try:\n"
        "        return first + context.ask('two')\n"
        "    except Exception:\n"
        "        return 'swallowed'\n"
    )
    server.script("1", "2")
    paused = db.run("Go", agent="custom", budget_turns=1)
    source = code.read_text()
    write(code, source.replace("'one'", "'uno'"))
    with pytest.raises(UsageError, match="differs from its record at step 2"):
        db.resume(paused.id)
    code.unlink()
    with pytest.raises(UsageError, match="no longer has a handler"):
        db.resume(paused.id)
    write(code, source)
    assert db.resume(paused.id).answer == "12" and len(server.seen) == 2
    assert_sound(db)


def test_older_history_is_read_only_when_asked_for(open_db):
    custom(
        "def handle_message(message, context):\n"
        "    older = [m.content for m in context.history_provider(int(message))]\n"
        "    recent = context.conversation_history\n"
        "    return f'{len(recent)} from {recent[0].content}; {older[:1]} {older[-1:]}'\n"
    )
    db = open_db()
    db.add_messages("c", [{"content": f"m{i}"} for i in range(120)])
    assert db.run("60", agent="custom", conversation="c").answer == "50 from m70; ['m69'] ['m10']"
    run = db.run("0", agent="custom", conversation="c")
    assert not column(db, "SELECT 1 FROM traces WHERE kind = 'history' AND run_id = ?", run.id)
    assert_sound(db)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("return 7", "must return a string"),
        ("return {}['k']", "KeyError: 'k'"),
        ("return context.call_tool('shell', command='true')", "Denied"),
        ("return context.memory.set('k', 'v', tier='attic')", "is no tier"),
    ],
)
def test_a_handler_that_goes_wrong_fails_its_run(body, error, db):
    custom(f"def handle_message(message, context):\n    {body}\n")
    run = db.run("Go", agent="custom")
    assert run.status == "failed" and error in run.error
    assert_sound(db)


def test_an_agent_without_a_handler_brings_its_tools_to_the_loop(db, server):
    custom(HANDLER.partition("{prefix}")[0])
    server.script(call("double", n="4"), "Eight.")
    assert db.run("Go", agent="custom").answer == "Eight." and server.seen[1].results == ["8"]
