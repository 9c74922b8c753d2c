from pathlib import Path

import pytest
from support import cli, cli_json, column, configure

from agentdb.errors import UsageError

TIERS = ["short-term", "long-term", "episodic", "project", "residual", "preference"]


@pytest.fixture
def db(open_db, clock):
    return open_db(clock=clock)


@pytest.mark.parametrize("name", TIERS)
def test_every_tier_has_the_same_interface(name, db):
    tier = db.memory.tier(name)
    tier.set("k", "aardvark")
    tier.set("k", "other", namespace="elsewhere")
    assert (tier.get("k"), tier.has("k"), tier.get("absent")) == ("aardvark", True, None)
    assert tier.delete("k") and not tier.delete("k") and not tier.has("k")
    assert db.recall("aardvark") == [] and tier.get("k", namespace="elsewhere") == "other"
    assert (tier.stats().entries, tier.stats().hidden) == (1, 1)
    assert tier.prune() == 1 and tier.stats().hidden == 0
    assert not column(db, "SELECT 1 FROM payloads WHERE body LIKE '%aardvark%'")
    assert (db.verify().valid, db.verify().pruned) == (True, 1)


def test_a_new_value_supersedes_and_the_old_shows_only_as_of(db, clock):
    db.remember("Deploys freeze on Fridays", key="freeze")
    then = clock.now
    clock.advance(hours=2)
    db.remember("Deploys freeze on Mondays", key="freeze")
    assert [hit.content for hit in db.recall("deploys")] == ["Deploys freeze on Mondays"]
    for moment in (then, "1h", then.isoformat()):
        assert [hit.content for hit in db.recall("deploys", as_of=moment)] == [
            "Deploys freeze on Fridays"
        ]
    assert db.recall("deploys", as_of="3h") == []
    db.memory.long_term.delete("freeze")
    db.memory.long_term.prune()
    assert db.memory.long_term.get("freeze") is None and column(db, "SELECT id FROM memories") == []
    with pytest.raises(UsageError, match="is not a time"):
        db.recall("deploys", as_of="last week")


def test_duplicates_merge(db):
    first = db.remember("The gate code is 1111.")
    assert db.remember("the gate  code is 1111").id == first.id
    db.remember("The gate code is 1111.", key="gate")
    db.remember("The gate code is 1111.")
    assert column(db, "SELECT key FROM memories") == ["gate"]


def test_short_term_values_expire(db, clock):
    db.memory.short_term.set("a", "half an hour")
    assert db.remember("two hours", key="b", ttl="2h").tier == "short_term"
    clock.advance(minutes=31)
    assert [item.key for item in db.memory.short_term.items()] == ["b"]
    assert db.memory.short_term.get("a", as_of="5m") == "half an hour"
    with pytest.raises(UsageError, match="not a length of time"):
        db.remember("never", ttl="-1")


def test_the_least_recently_used_is_evicted(open_db):
    tier = open_db(memory={"shortTermEntries": 2}).memory.short_term
    tier.set("a", "1")
    tier.set("b", "2")
    tier.get("a")
    tier.set("c", "3")
    assert [item.key for item in tier.items()] == ["a", "c"]


def test_residual_strength_adds_up_and_decays_however_often_it_is_read(db, open_db, clock):
    residual = db.memory.residual
    assert [residual.set("k", "k").strength for _ in range(3)] == [0.5, 1, 1]
    for _ in range(10):
        clock.advance(hours=2.4)
        strength = open_db(clock=clock).memory.residual.strength("k")
    assert strength == pytest.approx(0.9)
    clock.advance(days=11)
    assert (
        residual.has("k")
        and db._core.knowledge.tiers.residual.strongest("default", 5) == []
        and residual.prune() == 0
    )
    clock.advance(days=10)
    assert not residual.has("k") and residual.prune() == 3


def test_a_preference_is_inferred_but_never_over_an_explicit_one(open_db, server, clock):
    db = open_db(server.entry(), clock=clock)
    server.respond = lambda _: "Ok"
    for task in ("Explain it briefly", "Be concise now", "Go"):
        db.run(task, memory=True)
    db.memory.preference.set("style", "formal")
    db.run("Go", memory=True)
    personal = [request.system.partition("Personalisation:\n")[2] for request in server.seen]
    assert personal == ["", "", "- style: concise (inferred)", "- style: formal (explicit)"]
    assert "- style: concise (0.5)" in server.seen[1].system


def test_the_commands():
    configure()
    cli("remember", "-", "--key", "freeze", stdin="Deploys freeze on Fridays")
    (hit,) = cli_json("recall", "when do deploys freeze?")
    assert (hit["content"], hit["source"], hit["metadata"]) == (
        "Deploys freeze on Fridays",
        "user",
        {},
    )
    assert (
        "long_term" in cli("recall", "deploys").stdout and "freeze" in cli("memory", "list").stdout
    )
    assert cli("memory", "get", hit["id"][:8]).stdout == "Deploys freeze on Fridays\n"
    assert "`agentdb forget` is what erases" in cli("memory", "delete", "freeze").stderr
    cli("memory", "get", "freeze", code=2)
    assert cli_json("memory", "stats")["long_term"] == {"entries": 0, "hidden": 1, "superseded": 0}
    assert cli_json("memory", "prune") == {"pruned": 1}
    assert b"Fridays" not in Path(".agentdb/agent.db").read_bytes()
    cli("prefs", "set", "style", "concise")
    assert "concise  explicit" in cli("prefs", "list").stdout
    cli("prefs", "delete", "style")
    assert cli_json("prefs", "list") == []
    assert "is no tier" in cli("remember", "x", "--tier", "attic", code=2).stderr
