import pytest
from support import cli, cli_json, configure, write
from support.server import call

import agentdb
from agentdb.testing import assert_replays

SKILL = "---\ntools: [search]\n---\nYou handle refunds.\nBe polite.\n"


@agentdb.tool
def refund(order: str) -> str:
    """Refund an order."""
    return "Done"


@pytest.fixture
def recorded(db, server):
    write("agents/clerk/SKILL.md", SKILL)
    server.script(call("refund", order="12"), "Refunded.")
    db.run("Refund order 12", agent="clerk", tools=[refund])
    server.stop()
    configure({"name": "anthropic"})  # and no key
    return db.path


def test_an_unchanged_agent_passes_with_no_key(recorded):
    assert_replays(recorded, tools=[refund])
    assert cli_json("replay", "--current")["runs"][0]["result"] == "identical"


def test_a_changed_prompt_fails_with_a_diff_at_the_first_model_call(recorded):
    write("agents/clerk/SKILL.md", SKILL.replace("polite", "curt"))
    with pytest.raises(AssertionError, match=r"(?s)at step 2.*\n-Be polite.\n\+Be curt."):
        assert_replays(recorded)
    assert "+Be curt." in cli("replay", "--current", code=1).stdout
    cli("replay")


def test_a_changed_schema_and_a_lost_tool_fail(recorded):
    def changed(order: str, cents: int) -> str:
        """Refund an order."""

    with pytest.raises(AssertionError, match=r'(?s)tool refund, today.*\+    "cents"'):
        assert_replays(recorded, tools=[agentdb.tool(name="refund")(changed)])
    write("agents/clerk/SKILL.md", SKILL.replace("search", ""))
    assert "\n-search\n" in cli("replay", "--current", code=1).stdout


def test_wording_that_the_run_never_used_may_change(recorded):
    write(".agentdb/prompts/repeated.md", "Stop it.")
    assert_replays(recorded)


def test_it_cannot_pass_by_checking_nothing(recorded, open_db, project):
    with pytest.raises(AssertionError, match="holds no run"):
        assert_replays(open_db(path="empty.db").path)
    (project / "agents" / "clerk" / "SKILL.md").unlink()
    with pytest.raises(AssertionError, match="no agent clerk today"):
        assert_replays(recorded)
    open_db().forget("last")
    cli("replay", "--all", "--current", code=1)
    with pytest.raises(AssertionError, match="unavailable"):
        assert_replays(recorded)


def test_every_kind_of_run_passes(history):
    assert_replays(history[0].path)
