"""Files that releases wrote. They are never made again: later versions must cope with them."""

import re
import shutil

import pytest
from support import CHECKOUT, bytes_on_disk, column, results

FIXTURES = CHECKOUT / "fixtures"
HEAD = "776a9c7a18800c433a1e48d61ec668c0cb5082b49aecaaa47a10badcdcccd94e"


@pytest.fixture
def released(open_db):
    shutil.copytree(FIXTURES / "format-1-agents", "agents")
    return open_db(path=shutil.copy(FIXTURES / "format-1.db", "copy.db"))


def test_format_1_holds_every_kind_of_entry_and_run(released):
    table = (CHECKOUT / "docs" / "file-format.md").read_text().partition("## Kinds of entry")[2]
    kinds = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert set(column(released, "SELECT kind FROM entries")) == set(kinds)
    runs = released.runs(limit=100)
    assert {run["mode"] for run in runs} == {"standard", "plan", "explore", "iterate"}
    assert {run["status"] for run in runs} == {"completed", "failed", "paused", "running"}
    assert all(any(run[origin] for run in runs) for origin in ("parent_run", "fork_of", "trial"))


def test_format_1_verifies_and_replays(released):
    found = released.verify(head=HEAD)
    assert found.valid and found.erased and found.pruned and found.withheld
    lost = [id for id, result in results(released).items() if result != "identical"]
    assert len(lost) == 3 and {results(released)[id] for id in lost} == {"unavailable"}
    for run in released.runs(limit=100):
        events = released.trace(run["id"]).events if run["id"] not in lost else []
        for event in (event for event in events if event.kind == "model" and event.step):
            assert released.prompt(run["id"], event.step).messages


def test_format_1_can_be_worked_on(released):
    assert released.search("backups kept")[0].source == "docs/backups.md"
    assert released.recall("deploys freeze", tiers=["long_term"])[0].content.endswith("Fridays")
    (paused,) = released.runs(status="paused")
    assert released.resume(paused["id"], provider="local").status == "completed"
    released.forget(matching="Fridays")
    assert released.verify(head=HEAD).valid and b"fridays" not in bytes_on_disk("copy.db")
