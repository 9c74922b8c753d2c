"""Skills and instruction files that were written for other hosts."""

from pathlib import Path

import pytest
from support import assert_sound, column, write
from support.server import call

import agentdb


def test_the_projects_instructions_are_always_in_a_folder_agents_prompt(db, server):
    write("AGENTS.md", "Never touch tests.")
    write("CLAUDE.md", "@AGENTS.md")
    server.script("One.", "Two.")
    db.run("Fix the failing test", memory=False)
    db.run("Hello", agent=agentdb.Agent("clerk", "Serve customers."))
    folder, in_code = (request.text for request in server.seen)
    assert folder.count("Never touch tests.") == 1 and "Never touch" not in in_code
    write("AGENTS.md", "Touch anything.")
    assert_sound(db)


def test_an_instruction_file_that_leads_out_of_the_project_is_not_read(db, server, tmp_path):
    Path("AGENTS.md").symlink_to(write(tmp_path / "private.md", "A private note"))
    server.script("Done.")
    db.run("Go")
    assert "private note" not in server.seen[0].text


@pytest.mark.parametrize("place", ["agents", ".agentdb/agents"])
def test_a_skill_reads_its_own_files_and_grants_itself_nothing(place, db, server):
    write(f"{place}/git/SKILL.md", "---\nallowed-tools: Bash(git:*)\n---\nSee references/how.md.")
    write(f"{place}/git/references/how.md", "Rebase first.")
    reading = call("read_file", path="references/how.md")
    server.script(reading, call("shell", command="git status"), "Done.")
    db.run("Go", agent="git")
    assert "references/how.md." in server.seen[0].system.rpartition("Your own files")[2]
    assert "Rebase first." in server.seen[1].results[0]
    assert column(db, "SELECT status FROM tool_calls") == ["ok", "denied"]
    assert_sound(db)


@pytest.mark.parametrize(
    ("vendor", "models", "sent"),
    [
        ("anthropic", ["claude-haiku-4-5"], "claude-sonnet-5"),
        ("openrouter", ["qwen/q", "anthropic/claude-sonnet-4.6"], "anthropic/claude-sonnet-4.6"),
        ("groq", ["llama"], "llama"),
    ],
)
def test_a_skills_model_may_be_a_family(vendor, models, sent, open_db, server):
    write("agents/clerk/SKILL.md", "---\nmodel: sonnet\n---\nServe.")
    server.script("Done.")
    db = open_db(server.entry(vendor, apiKey="k", model=models[0], models=models))
    db.run("Go", agent="clerk")
    assert server.seen[0].body["model"] == sent
