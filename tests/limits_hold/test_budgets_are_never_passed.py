import os
import random
import shlex
import threading

import pytest
from huggingface_hub import hf_hub_download
from support import CHECKOUT, assert_sound, cli, cli_json, column, configure
from support.server import Cut, Say, call, fail
from tiktoken import Encoding
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str

from agentdb.errors import UsageError
from agentdb.host.settings import Ceilings
from agentdb.providers.budget import Budget, BudgetExhausted
from agentdb.providers.tokens import TokenCounter, estimate

PRICE = {"input": 3, "output": 15}
SOAK_RUNS = int(os.environ.get("AGENTDB_SOAK_RUNS", "200"))


def billing(server, reply):
    """Make the server count tokens as a real one would, and obey the output cap."""
    server.bills = []

    def respond(request):
        answer = reply(request)
        if isinstance(answer, Say):
            cap = request.body["max_tokens"]
            answer.length = answer.usage[1] > cap
            answer.usage = (len(request.text) // 4, min(answer.usage[1], cap))
            server.bills.append(answer.usage)
        return answer

    server.respond = respond


def dollars(bills):
    return sum(read * PRICE["input"] + written * PRICE["output"] for read, written in bills) / 1e6


def step(n: int) -> int:
    return n


def three_steps(request, output=300):
    done = len(request.results)
    return (
        Say("done", usage=(0, output))
        if done == 3
        else Say(calls=[("step", {"n": done})], usage=(0, output))
    )


@pytest.mark.parametrize(("flag", "ceiling"), [("usd", 0.02), ("tokens", 6000), ("turns", 2)])
def test_at_a_ceiling_the_run_pauses_and_its_printed_command_goes_on(flag, ceiling, server):
    billing(server, three_steps)
    configure(server.entry(price=PRICE))
    paused = cli("run", "Count", f"--budget-{flag}", ceiling, "--db", "my runs.db", code=3)
    spent = {
        "usd": dollars(server.bills),
        "tokens": sum(map(sum, server.bills)),
        "turns": len(server.bills),
    }
    assert 0 < spent[flag] <= ceiling
    run = cli_json(*shlex.split(paused.stderr.partition("To go on: agentdb ")[2]))
    assert (run["status"], run["cost_usd"]) == ("completed", pytest.approx(dollars(server.bills)))
    assert cli_json("replay", "--db", "my runs.db")["identical"]


def test_a_reply_that_the_budget_cuts_is_paid_for_but_is_no_answer(open_db, server):
    billing(server, lambda _: Say("a long answer", usage=(0, 3000)))
    db = open_db(server.entry(price=PRICE))
    run = db.run("Go", budget_usd=0.03)
    assert (run.status, run.answer, run.pause_reason) == ("paused", None, "budget")
    assert run.cost_usd == pytest.approx(dollars(server.bills)) and run.cost_usd <= 0.03
    assert db.resume(run.id, budget_usd=0.03).cost_usd <= 0.03
    assert db.resume(run.id).answer == "a long answer"
    assert_sound(db)


def test_an_unknown_price_is_null_and_the_token_ceiling_holds(db, server, heard):
    billing(server, three_steps)
    run = db.run("Count", tools=[step], budget_tokens=5000)
    assert (run.status, run.cost_usd) == ("paused", None)
    assert run.input_tokens + run.output_tokens <= 5000
    assert "price of custom-local (m) is unknown" in heard
    assert column(db, "SELECT cost_usd FROM runs") == [None]


def test_a_reply_without_usage_is_estimated_and_counts(open_db, server):
    server.respond = lambda r: Say(calls=[("step", {"n": len(r.results)})], usage=None)
    run = open_db(server.entry(price=PRICE)).run("Count", tools=[step], budget_usd=0.03)
    assert run.status == "paused"
    assert 0 < run.cost_usd == run.estimated_cost_usd <= 0.03


@pytest.mark.parametrize(
    "budget", [{"budget_usd": -1}, {"budget_usd": float("nan")}, {"budget_turns": 0}]
)
def test_a_senseless_budget_is_refused(db, budget):
    with pytest.raises(UsageError, match="budget is not valid"):
        db.run("Go", **budget)


def test_parallel_callers_reserve_before_they_spend():
    budget, barrier, served = Budget(Ceilings(tokens=1500)), threading.Barrier(4), []

    def caller():
        barrier.wait()
        try:
            with budget.reserve(900, 100, lambda *_: None):
                threading.Event().wait(0.02)
                budget.charge(1000, None)
                served.append(True)
        except BudgetExhausted:
            served.append(False)

    threads = [threading.Thread(target=caller) for _ in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (sorted(served), budget.spent.tokens) == ([False, False, False, True], 1000)


def test_parallel_children_share_one_ceiling(open_db, server):
    billing(
        server,
        lambda r: Say("- a?\n- b?\n- c?\n- d?" if "Break it" in r.text else "x", usage=(0, 2000)),
    )
    db = open_db(server.entry(price=PRICE))
    run = db.run("Explore", mode="explore", budget_usd=0.1)
    assert run.status == "paused"
    assert run.cost_usd == pytest.approx(dollars(server.bills)) and run.cost_usd <= 0.1
    assert db.resume(run.id).cost_usd == pytest.approx(dollars(server.bills))
    assert column(db, "SELECT sum(cost_usd) FROM runs") == [pytest.approx(dollars(server.bills))]
    assert set(column(db, "SELECT status FROM runs")) == {"completed"}
    assert_sound(db)


@pytest.mark.untraced
def test_seeded_runs_with_a_flaky_primary_all_complete_and_match_the_bill(open_db, servers):
    seeded, primary, fallback = random.Random(7), servers(), servers()
    failures = [
        fail(500),
        fail(529, type="overloaded_error"),
        fail(429, headers={"retry-after-ms": "1"}),
        fail(429, type="insufficient_quota"),
        fail(401),
        fail(404),
        Cut(Say("half ")),
        Cut(Say("half "), {"error": {"type": "server_error"}}),
    ]

    def healthy(request):
        reply = Say("done") if request.results else call("step", n=1)
        reply.usage = (0, seeded.randint(5, 300))
        return reply

    billing(
        primary,
        lambda request: seeded.choice(failures) if seeded.random() < 0.3 else healthy(request),
    )
    billing(fallback, healthy)
    db = open_db(
        primary.entry(price=PRICE), fallback.entry(price=PRICE), failover={"cooldownMs": 0}
    )
    for _ in range(SOAK_RUNS):
        for server in (primary, fallback):
            server.bills.clear(), server.seen.clear()
        run = db.run("Count", tools=[step], memory=False, budget_usd=0.07)
        assert run.status == "completed" and run.cost_usd <= 0.07
        assert run.cost_usd - run.estimated_cost_usd == pytest.approx(
            dollars(primary.bills + fallback.bills)
        )
    (counts,) = db.sql(
        "SELECT avg(status != 'ok') AS failed, sum(estimated) AS cut FROM model_attempts"
    )
    assert 0.2 < counts["failed"] < 0.32 and counts["cut"] > 0
    assert_sound(db)


@pytest.fixture(scope="module")
def gpt2():
    files = (
        hf_hub_download("openai-community/gpt2", name) for name in ("merges.txt", "vocab.json")
    )
    ranks = data_gym_to_mergeable_bpe_ranks(*files)
    return Encoding(
        "gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 50256}
    )


def test_tiktoken_counts_special_tokens_as_text(gpt2):
    counter = TokenCounter(gpt2)
    assert counter.method == "tiktoken"
    assert (
        counter.text("one <|endoftext|> two")
        >= len(gpt2.encode_ordinary("one <|endoftext|> two"))
        > 5
    )


def test_the_estimate_errs_on_the_high_side(gpt2):
    samples = [
        (CHECKOUT / "fixtures" / "handbook" / "backups.md").read_text(),
        (CHECKOUT / "schema.sql").read_text(),
        "\u65e5\u672c\u8a9e\u306e\u6587\u7ae0\u3067\u3059\u3002\U0001f600" * 20,
        random.Random(1).randbytes(500).hex(),
        str(list(range(1000, 1300))),
    ]
    for text in samples:
        assert 1 <= estimate(text) / len(gpt2.encode_ordinary(text)) < 3, text[:40]
