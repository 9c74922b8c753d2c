import pytest
from support import cli, cli_json, column, configure, write
from support.history import PRICE
from support.server import Say, fail

from agentdb.errors import UsageError


def alerts(db):
    return column(db, "SELECT kind FROM alerts")


def test_figures_by_window_agree_with_the_runs(open_db, server, clock):
    db = open_db(server.entry(price=PRICE), clock=clock)
    server.script("One.", "Two.", fail(400), "Four.")
    for hours in (24 * 7, 24, 2, 0):
        run = db.run("Go")
        clock.advance(hours=hours)
    db.feedback(run.id, 0.5)
    (status,) = db.status()
    assert {name: (f.runs, f.errors) for name, f in status.windows.items()} == {
        "1h": (1, 0),
        "24h": (2, 1),
        "7d": (3, 1),
        "all": (4, 1),
    }
    whole = status.windows["all"]
    assert [whole.cost_usd] == pytest.approx(column(db, "SELECT sum(cost_usd) FROM runs"))
    assert (whole.tokens, whole.quality, whole.scored) == (360, 0.5, 1)
    assert "0.50 (1 scored)" in cli("status").stdout
    assert cli_json("status", "--member", "auditor") == []


def test_an_unknown_price_makes_the_sum_unknown(db, server):
    server.script("One.")
    db.run("Go")
    assert db.status()[0].windows["all"].cost_usd is None


def test_an_expensive_run_in_a_process_of_its_own_raises_an_alert(server):
    configure(server.entry(price=PRICE))
    server.script("Cheap.", Say("Dear, but another's.", usage=(9000, 20)))
    server.script(Say("Dear.", usage=(9000, 20)))
    assert (
        "Alert"
        not in cli("run", "Go", process=True).stderr
        + cli("run", "auditor", "Go", process=True).stderr
    )
    assert "Alert for researcher: cost" in cli("run", "Go", process=True).stderr
    (alert,) = cli_json("status", "--alerts")
    assert (alert["kind"], alert["expected"]) == ("cost", pytest.approx(0.0006))
    assert "against a mean of" in cli("status", "--alerts").stdout


def test_a_burst_is_reported_once_for_each_cooldown(open_db, clock):
    settings = {"observability": {"alerts": {"burstThreshold": 2, "cooldownMinutes": 10}}}
    for runs, expected, minutes in ((2, 0, 0), (3, 1, 5), (3, 1, 6), (3, 2, 0)):
        db = open_db(clock=clock, **settings)
        for _ in range(runs):
            db.run("Go")
        assert alerts(db) == ["burst"] * expected
        clock.advance(minutes=minutes)


def test_a_drop_in_quality_raises_an_alert(open_db):
    db = open_db()
    for score, expected in ((0.9, []), (0.7, []), (0.5, ["quality"])):
        db.feedback(db.run("Go").id, score)
        assert alerts(db) == expected


def test_scored_episodes_become_patterns_that_later_prompts_get(open_db, server):
    db = open_db(server.entry(), models=True)
    server.script("Use the restore command.", "Delete the disk.", "Soup.", "Again.", "Other.")
    good, bad, middling = (
        db.run(t, memory=True) for t in ("Restore a backup", "Restore backups fast", "Lunch?")
    )
    assert db.feedback(good.id, 0.8).learned == "pattern"
    assert db.feedback(middling.id, 0.4).learned is None
    assert "antipattern" in cli("feedback", bad.id, 0.39, "--comment", "It lost data").stdout
    db.run("How do I restore a backup?", memory=True)
    lines = server.seen[-1].system.split("\n")
    assert any(" pattern (" in line and "restore command" in line for line in lines)
    assert any("antipattern" in line and "It lost data" in line for line in lines)
    db.run("Which colour is the office?", memory=True)
    assert "pattern" not in server.seen[-1].system
    (learning,) = cli_json("status", "--learner")
    assert learning["bands"] == {"high": 1, "middle": 1, "low": 1}
    db.feedback(good.id, 0.5)
    db.feedback(middling.id, 0.1)
    assert db.learning()[0].patterns == []
    assert "trend: declining" in cli("status", "--learner").stdout
    with pytest.raises(UsageError, match="from 0 to 1"):
        db.feedback(good.id, float("nan"))


def test_health_exits_by_how_bad_it_is(server):
    configure()
    cli("remember", "A fact")
    assert cli_json("health")["status"] == "healthy"
    write("agents/a/SKILL.md", "---\nname: a\n")
    assert "error   agents" in cli("health", code=1).stdout
    configure(server.entry())
    server.script(fail(401, "bad key"))
    cli("run", "Go", code=1)
    assert "circuit of custom-local is open" in cli("health", code=2).stdout
    configure()
    write(".agentdb/agent.db", "not a database, whatever its name says")
    assert cli_json("health", code=2)["status"] == "unhealthy"
