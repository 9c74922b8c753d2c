import json

import pytest
from support import HANDBOOK, assert_sound, column
from support.server import Say, call

import agentdb

TASK = "How long are backups kept?"
TICKETS = [
    "The canteen serves soup at noon.",
    "Backups are kept for thirty days.",
    "Backups run at noon.",
]


@agentdb.tool(readonly=True)
def tickets(query: str) -> list[str]:
    """Search the tickets."""
    return TICKETS


@pytest.fixture
def shown(open_db, server):
    def shown(query, task=TASK, floor=None, settings=None, **options):
        db = open_db(server.entry(), models=True, admission=settings or {})
        server.script(call("tickets", query=query), "Ok")
        source = agentdb.Source("tickets", "The help desk's tickets.", [tickets], floor)
        db.run(task, sources=[source], memory=False, **options)
        assert_sound(db)
        text = server.seen[-1].results[0]
        return text, sorted((t for t in TICKETS if t in text), key=text.index)

    return shown


def test_the_three_roles_give_raw_logits(open_db):
    scorer = open_db(models=True).scorer
    low, high, _ = scorer.relevance(TASK, TICKETS)
    assert high > 5 and low < -8 and scorer.should_proceed(high) and not scorer.should_proceed(low)
    assert scorer.entailment(TASK, TICKETS[1:2]) == scorer.similarity(TASK, TICKETS[1:2]) == [high]


def test_the_task_sets_the_floor_and_the_query_the_order(shown, server, open_db):
    assert shown("what happens at noon")[1] == [TICKETS[2], TICKETS[1]]
    assert "- tickets (tickets): The help desk's tickets." in server.seen[0].system
    (body,) = column(open_db(), "SELECT body FROM payloads JOIN tool_calls ON seq = entry")
    soup = json.loads(body)["output"]["scores"][0]
    assert soup["relevance"] > soup["entailment"] and not soup["admitted"]


def test_when_none_passes_the_best_rejected_come_back_marked(shown):
    text, order = shown("backups", floor=50)
    assert "were rejected" in text and order[-1] == TICKETS[0]


@pytest.mark.parametrize("why", [{"settings": {"exploit": True}}, {"budget_tokens": 100_000}])
def test_exploit_mode_ranks_by_the_lower_of_both_scores(why, shown, server):
    query = "when is soup served"
    assert shown(query, floor=-99)[1][0] == TICKETS[0]
    server.respond = lambda r: (
        "Ok" if r.results else Say(calls=[("tickets", {"query": query})], usage=(100, 61_000))
    )
    assert shown(query, floor=-99, **why)[1][0] == TICKETS[2]


def test_passages_fit_the_token_budget(open_db, server):
    db = open_db(server.entry(), admission={"tokens": 50})
    server.script(call("search", query="backups"), "Ok")
    db.run(TASK, sources=[HANDBOOK])
    lines = [line.partition("| ")[2] for line in server.seen[1].results[0].split("\n")]
    assert 0 < len("".join(lines)) <= 200
