import pytest
from support import cli, cli_json, configure

from agentdb.errors import NotFoundError, UsageError


def names(decisions):
    return "".join(decision.decision for decision in decisions)


def test_chain_is_roots_first_and_a_cycle_is_refused(open_db, clock):
    decisions = open_db(clock=clock).decisions
    a, b, c, d = (decisions.record("Task", name).id for name in "abcd")
    decisions.link(a, d)
    clock.advance(days=2)
    for source, target in ((a, b), (b, c), (c, d), (c, d)):
        decisions.link(source, target, "INFLUENCED")
    assert (names(decisions.chain(d)), names(decisions.impact(a))) == ("abc", "bcd")
    assert names(decisions.chain(d, as_of="1d")) == "a" and len(decisions.edges(d)) == 2
    for source, target in ((d, a), (a, a)):
        with pytest.raises(UsageError, match="close a cycle"):
            decisions.link(source, target)
    with pytest.raises(UsageError, match="is no relation"):
        decisions.link(a, c, "LIKES")
    with pytest.raises(NotFoundError):
        decisions.record("Task", "e", caused_by="ffffffff")
    assert names(decisions.latest()) == "dcba"


def test_a_deep_chain_needs_no_recursion(open_db):
    db, last = open_db(path=":memory:"), None
    for n in range(2000):
        last = db.decisions.record("Task", str(n), caused_by=last).id
    chain = db.decisions.chain(last)
    assert (len(chain), chain[0].decision) == (1999, "0")
    reason = db.why(last)
    while reason.because:
        (reason,) = reason.because
    assert "decisions chain" in reason.text


def test_precedents_are_found_by_meaning(open_db):
    decisions = open_db(models=True).decisions
    decisions.record("Choose a job queue", "Use Postgres", rationale="It has transactions")
    decisions.record("Choose a logo", "A blue walrus")
    assert (
        decisions.search("where should background tasks be stored?")[0].decision == "Use Postgres"
    )


def test_the_commands():
    configure()
    flags = [
        "--alternative",
        "Redis",
        "--tag",
        "infra",
        "--confidence",
        "0.8",
        "--outcome",
        "works",
    ]
    first = cli_json("decisions", "record", "Pick a queue", "Postgres", *flags)["id"]
    second = cli_json("decisions", "record", "Pick a host", "Our own")["id"]
    cli("decisions", "link", first[:8], second[:8], "--relation", "precedent_for")
    shown = cli("decisions", "show", first).stdout
    assert "confidence: 0.8" in shown and f"PRECEDENT_FOR {second[:8]}" in shown
    assert "Postgres" in cli("decisions", "chain", second).stdout
    assert "Our own" in cli("decisions", "impact", first).stdout
    assert cli_json("decisions", "search", "queue")[0]["id"] == first
    assert len(cli_json("decisions", "list")) == 2
    assert "from 0 to 1" in cli("decisions", "record", "a", "b", "--confidence", 8, code=2).stderr
