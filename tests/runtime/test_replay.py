"""Each way in which code and record can part."""

import pytest
from support import write

HANDLER = "def handle_message(message, context):\n    context.now()\n    {}\n"


@pytest.mark.parametrize(
    ("changed", "step", "reason"),
    [
        ("context.now(); context.now(); return 'a'", 3, "a step where the run had ended"),
        ("return 'a'", 2, "ended where the record has a value step"),
        ("return 1 / 0", 2, "failed (ZeroDivisionError"),
        ("context.new_id(); return 'a'", 2, 'name was "now" and is now "new_id"'),
        ("context.now(); return 'b'", 3, "it answers 'b'"),
        ("context.now(); return 1 / 0", 3, "it fails"),
    ],
)
def test_changed_code_is_named_at_its_step(changed, step, reason, db):
    write("agents/a/SKILL.md", "Tell the time.")
    write("agents/a/agent.py", HANDLER.format("context.now(); return 'a'"))
    db.run("Go", agent="a", memory=False)
    write("agents/a/agent.py", HANDLER.format(changed))
    (run,) = db.replay().runs
    assert (run.result, run.diverged_at) == ("diverged", step) and reason in run.reason


def test_a_record_that_lacks_a_step_diverges_there(open_db):
    db = open_db()
    db.run("Go")
    db._store.write("UPDATE entries SET run_id = NULL WHERE step = 3")
    (run,) = db.replay().runs
    assert (run.diverged_at, run.reason) == (3, "the record lacks this step")
