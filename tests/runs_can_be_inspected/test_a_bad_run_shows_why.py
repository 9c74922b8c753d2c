import pytest
from support import HANDBOOK, cli, write
from support.server import Say, call

QUESTION = "How long are backups kept?"


@pytest.fixture
def symptoms(db):
    db.index(HANDBOOK)
    return lambda run: {found.symptom: found.cause for found in db.explain(run.id)}


def test_a_good_run_shows_none(db, server, symptoms):
    server.script(call("search", query="backups kept"), "Thirty days. [backups.md:7]")
    assert symptoms(db.run(QUESTION)) == {}
    assert "none of the six" in cli("trace", "last", "--explain").stdout


def test_no_tool_was_used(db, server, symptoms):
    server.script("A week, I think.", call("shell", command="ls"), "I could not look.")
    assert "answer at once" in symptoms(db.run(QUESTION))["no_tool_use"]
    assert symptoms(db.run("List it")) == {"no_tool_use": "Its call of shell was denied."}
    assert "Try: Add --grant shell." in cli("trace", "last", "--explain").stdout


def test_the_answer_came_too_early(db, server, symptoms):
    server.script(call("search", query="zebra"), "Nobody knows.")
    assert list(symptoms(db.run(QUESTION))) == ["early_answer"]


def test_the_budget_ran_out_and_a_resume_recovered_nothing(db, server, symptoms):
    server.script(call("list_files"))
    run = db.run(QUESTION, budget_turns=1)
    assert list(symptoms(run)) == ["exhausted"]
    assert list(symptoms(db.resume(run.id, budget_turns=1))) == ["exhausted", "empty_recovery"]


def test_the_context_ran_out_and_compaction_lost_what_was_needed(open_db, server, symptoms):
    def page(number: int) -> str:
        return f"page {number} " * 500

    server.script(*(call("page", number=n) for n in (*range(12), 0)), "Done.")
    server.respond, scripted = (lambda r: sized(scripted(r), r)), server.respond
    found = symptoms(open_db(server.entry(contextWindow=8000)).run("Read", tools=[page]))
    assert "was compacted" in found["exhausted"]
    assert "repeated the page call" in found["empty_recovery"]


def sized(reply, request):
    if not isinstance(reply, str):
        reply.usage = (len(request.text) // 4, 20)
    return reply


def test_the_answer_ignored_what_was_found(db, server, symptoms):
    server.script(call("search", query="backups kept"), "For ever. [policy.md:3]")
    assert "never read" in symptoms(db.run(QUESTION))["ignored_evidence"]


def test_the_sub_questions_were_poor(db, server, symptoms):
    plan = "- How long are backups kept?\n- For how long are the backups kept?"
    server.script(plan, "A.", "B.", "Merged.")
    assert "nearly the same" in symptoms(db.run(QUESTION, mode="explore"))["poor_sub_questions"]


@pytest.mark.parametrize(
    ("script", "options", "symptom", "cause"),
    [
        ([call("read_file", path="absent"), "No idea."], {}, "no_tool_use", "Every call failed"),
        (["A week."], {"agent": "toolless"}, "no_tool_use", "offered no tool"),
        ([call("read_file", path="long.txt"), "Ok."], {}, "early_answer", "was cut"),
        ([Say("Thirty", length=True)], {}, "exhausted", "output cap"),
        (["- How long?", "A.", "Merged."], {"mode": "explore"}, "poor_sub_questions", "only one"),
    ],
)
def test_other_causes(script, options, symptom, cause, db, server, symptoms):
    write("agents/toolless/SKILL.md", "---\ntools: []\n---\nGuess.")
    write("long.txt", "a line\n" * 20_000)
    server.script(*script)
    assert cause in symptoms(db.run(QUESTION, **options))[symptom]
