"""Lanes, tool results in a trace, and the words of a diff."""

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import cli, column
from support.recording import aim_at, completion

from agentdb.base.excerpts import changed_words


@pytest.fixture
def ask(server, monkeypatch):
    aim_at(monkeypatch, server.origin)

    def ask(recording, system, *messages):
        said = [{"role": "user", "content": m} if isinstance(m, str) else m for m in messages]
        body = {"model": "m", "messages": [{"role": "system", "content": system}, *said]}
        url = f"{recording.openai_base_url}/chat/completions"
        return httpx.post(url, json=body, trust_env=False).json()["choices"][0]["message"]

    return ask


def test_results_stay_with_their_own_conversation(db, server, ask):
    server.script(*[completion(None, ("look", {}))] * 2, *[completion("Done")] * 2)
    with db.record() as recording:
        asked = {who: ask(recording, f"You are {who}. It is 10:15.", "Go") for who in ("A", "B")}
        for who, reply in asked.items():
            result = {"role": "tool", "tool_call_id": "call_look", "content": f"For {who}"}
            ask(recording, f"You are {who}. It is 10:16.", "Go", reply, result)
    assert column(db, "SELECT lane FROM model_calls") == [1, 2, 1, 2]
    assert column(db, "SELECT lane || result FROM tool_calls") == ["1For A", "2For B"]
    shown = cli("trace", "last").stdout
    assert "[lane 2] tool" in shown and "-> For B" in shown and "completed after" in shown


def test_a_diff_shows_the_changed_words(db, server, ask):
    server.respond = lambda _: completion("Done")
    filler, runs = " ".join(f"word{n}" for n in range(700)), []
    for unit in ("dollars", "whole cents"):
        with db.record() as recording:
            ask(recording, f"{filler} Amounts are in {unit} here. {filler}", "Go")
        runs.append(recording.run_id)
    shown = cli("diff", *runs).stdout
    assert "in dollars here" in shown and "in whole cents here" in shown and len(shown) < 500


@given(st.integers(0, 1500), st.lists(st.integers(0, 1500), max_size=4), st.sampled_from(" \n"))
def test_no_changed_word_is_left_out(length, places, gap):
    old = [f"w{n}" for n in range(length)]
    new = list(old)
    for number, place in enumerate(places):
        new.insert(place, f"new{number}")
    found = changed_words(gap.join(old), gap.join(new))
    shown = " ".join(piece.text for place in found for piece in place.new if piece.is_changed)
    assert all(f"new{number}" in shown for number in range(len(places)))
    assert bool(shown) == bool(places)
