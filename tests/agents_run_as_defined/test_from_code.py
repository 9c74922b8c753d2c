"""Agents as values, their settings, and typed answers."""

import dataclasses
import json
import subprocess
import sys
from typing import TypedDict

import msgspec
import pydantic
import pytest
from support import CHECKOUT, assert_sound, bytes_on_disk, cli, cli_json, column, configure, write
from support.server import call, fail

import agentdb
from agentdb.errors import ConfigError, UsageError
from agentdb.testing import assert_replays


class Model(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)


@dataclasses.dataclass
class Data:
    cents: int


class Typed(TypedDict):
    cents: int


class Struct(msgspec.Struct):
    cents: int


SCHEMA = {"type": "object", "properties": {"cents": {"type": "integer"}}, "required": ["cents"]}


def look_up(order: str) -> str:
    """Find an order."""
    return "5 cents"


def test_it_has_only_its_own_tools_and_prompt(db, server):
    write("agents/support/SKILL.md", "---\nkeywords: [refund]\n---\nAn impostor.")
    server.script(call("shell", command="touch x"), "No.")
    run = db.run(
        "refund", agent=agentdb.Agent("support", "Be kind.", tools=[look_up]), grants=["shell"]
    )
    assert (run.agent, run.output, server.seen[0].system) == ("support", "No.", "Be kind.")
    assert [t["function"]["name"] for t in server.seen[0].body["tools"]] == ["look_up"]
    assert 'no tool "shell"' in server.seen[1].results[0]
    assert_sound(db)


def test_a_folder_of_its_name_cannot_go_on_with_its_run(db, server):
    write("agents/support/SKILL.md", "An impostor.")
    support = agentdb.Agent("support", tools=[look_up])
    server.script(call("look_up", order="A1"), "Done.")
    run = db.run("Go", agent=support, budget_turns=1)
    with pytest.raises(UsageError, match="defined in a program"):
        db.resume(run.id)
    with pytest.raises(UsageError, match="and not of other"):
        db.resume(run.id, agent=agentdb.Agent("other"))
    assert db.resume(run.id, agent=support).answer == "Done."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a\nb"}, "cannot name an agent"),
        ({"tools": [look_up, look_up]}, "two tools called look_up"),
        ({"tools": ["serch"]}, 'nearest known one is "search"'),
        ({"output": subprocess.Popen}, "no JSON Schema"),
        ({"output": {"type": "wrong"}}, "no JSON Schema"),
        ({"output": {"$ref": "http://127.0.0.1:1/s.json"}}, "only itself"),
        ({"settings": {"temprature": 0}}, '"temperature"'),
        ({"output": {"$ref": "#/$defs/absent"}}, "only itself"),
        ({"output": Data(1)}, "no JSON Schema"),
        ({"model": 3}, "must be a name"),
        ({"settings": {"temperature": float("nan")}}, "finite"),
        ({"settings": {"top_p": 7}}, "top_p"),
        ({"settings": {"extra_body": {"max_tokens": 9}}}, "cannot set"),
        ({"settings": {"tool_choice": "absent"}}, "no tool of"),
    ],
)
def test_a_bad_definition_is_refused_before_anything_is_written(options, message, db):
    with pytest.raises(UsageError, match=message):
        db.run("Go", agent=agentdb.Agent(**{"name": "a", **options}))
    assert db.runs() == []


def test_instructions_come_from_the_context_and_what_they_read_is_followed(db, server):
    def instructions(context):
        return f"{context.deps['name']} likes {context.db.recall('drink')[0].content}"

    db.remember("drink: lapsang", key="drink")
    agent = agentdb.Agent("host", instructions)
    server.script("Yes.")
    run = db.run("Go", agent=agent, deps={"name": "Ada", "pool": "a-secret-pool"}, memory=False)
    assert server.seen[0].system == "Ada likes drink: lapsang"
    assert b"a-secret-pool" not in bytes_on_disk()
    assert "not compared" in db.replay(current=True, agent=agent).runs[0].reason
    assert db.replay(current=True, agent=agent, deps={"name": "Ada"}).identical
    assert "+Bo likes" in db.replay(current=True, agent=agent, deps={"name": "Bo"}).runs[0].diff
    assert db.forget("drink").unreplayable_runs == [run.id]
    assert b"lapsang" not in bytes_on_disk()


def test_a_handler_returns_a_typed_value_and_replays_only_with_its_agent(db):
    def handle(message, context):
        return Model(cents=context.step("price", lambda: context.deps))

    agent = agentdb.Agent("pricer", handler=handle, output=Model)
    assert db.run("Go", agent=agent, deps=7).output == Model(cents=7)
    assert db.replay().runs[0].result == "record-only"
    assert db.replay(agent=agent).identical


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (Model, Model(cents=5)),
        (Data, Data(5)),
        (Typed, {"cents": 5}),
        (Struct, Struct(5)),
        (SCHEMA, {"cents": 5}),
    ],
)
def test_a_wrong_answer_goes_back_with_its_error_and_no_tool_runs_again(
    output, expected, db, server
):
    agent = agentdb.Agent("a", tools=[look_up], output=output)
    again = call("look_up", order="A2")
    server.script(call("look_up", order="A1"), "Five.", '{"cents": "x"}', again)
    server.script('```json\n{"cents": 5}\n```')
    run = db.run("Go", agent=agent)
    assert run.output == expected and type(run.output) is type(expected)
    assert "$.cents" in server.seen[3].body["messages"][-1]["content"]
    assert column(db, "SELECT status FROM tool_calls") == ["ok", "error"]
    assert "tools" not in server.seen[2].body and "response_format" in server.seen[2].body
    assert (
        db.result(run.id, agent=agent).output == db.resume(run.id, agent=agent).output == expected
    )
    assert db.result(run.id).output == {"cents": 5}
    assert db.prompt(run.id, 2).system == server.seen[0].system
    assert_sound(db)
    assert_replays(db.path, agent=agent)


def test_the_tries_are_bounded_and_a_resume_gives_one_more(db, server):
    agent = agentdb.Agent("a", output=Model)
    server.script(*['{"cents": 0}'] * 3, '{"cents": 1}')
    run = db.run("Go", agent=agent)
    assert (run.status, run.output, len(server.seen)) == ("failed", None, 3)
    assert "After 3 tries" in run.error and "greater than 0" in run.error
    assert db.resume(run.id, agent=agent).output == Model(cents=1)
    assert_sound(db)


@pytest.mark.parametrize(
    ("mode", "replies"),
    [("explore", ["- Why?", "Because."]), ("iterate", ['{"cents": 1}', "Too low."])],
)
def test_only_the_answer_of_a_mode_is_typed(mode, replies, db, server):
    server.script(*replies, '[{"cents": 2}]'[1:-1], "PASS")
    assert db.run("Go", agent=agentdb.Agent("a", output=Data), mode=mode).output == Data(2)
    typed = ["JSON Schema" in request.text for request in server.seen[:3]]
    assert typed == [mode == "iterate", False, True]
    assert_sound(db)


def test_a_runs_own_type_must_be_given_again(db, server):
    server.script("{}", '{"cents": 1}')
    run = db.run("Go", output=Model, budget_turns=1)
    with pytest.raises(UsageError, match="Pass it in output="):
        db.resume(run.id)
    assert db.resume(run.id, output=Model).output == Model(cents=1)


def test_the_command_takes_a_schema(server):
    configure(server.entry())
    write("s.json", json.dumps(SCHEMA))
    server.script("{}", '{"cents": 3}')
    assert cli("run", "Go", "--schema", "s.json", "--budget-turns", 1, code=3)
    assert cli_json("resume", "last")["output"] == {"cents": 3}
    assert cli_json("replay", "last", "--current")["identical"]
    assert "not valid JSON" in cli("run", "Go", "--schema", write("b.json", "{"), code=2).stderr
    assert (
        "cannot follow a schema"
        in cli("run", "Go", "--schema", "s.json", "--provider", "local", code=1).stderr
    )


def test_a_type_checker_knows_the_output():
    program = """
import dataclasses, agentdb

@dataclasses.dataclass
class Verdict:
    refunded: bool

agent = agentdb.Agent("a", output=Verdict)
db = agentdb.open()
plain: agentdb.RunResult = db.run("Go")
reveal_type(db.run("Go", agent=agent).output)
reveal_type(next(db.stream("Go", agent=agent)).run.output)

async def main() -> None:
    reveal_type((await db.aresume("last", agent=agent)).output)
    # Under --strict, each of these comments is an error unless its line is one.
    await db.arun("Go", budget_usd="1")  # type: ignore[arg-type]
    await db.aresume("last", by=1)  # type: ignore[arg-type]
    await db.afork("last", 1, current="yes")  # type: ignore[arg-type]
    db.stream("Go", mode="fast")  # type: ignore[arg-type]
    db.astream("Go", conversation=1)  # type: ignore[arg-type]
    db.batch([], on_denied="never")  # type: ignore[arg-type]
    db.record(match="any")  # type: ignore[arg-type]
"""
    command = [sys.executable, "-m", "mypy", "--strict", write("user.py", program).resolve()]
    said = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True).stdout
    assert said.count('"user.Verdict"') == 3 and "Success" in said, said


def test_settings_stack_and_a_change_in_any_shows_in_a_current_replay(open_db, server):
    server.is_strict = False  # of extra fields
    entry = server.entry(temperature=1, topP=0.5, seed=1, extraBody={"min_p": 0.1})
    agent = agentdb.Agent("a", settings={"temperature": 0, "seed": 2, "max_output_tokens": 77})
    db = open_db(entry)
    server.script("Hi.")
    db.run("Go", agent=agent, settings={"seed": 3, "stop": "END"})
    sent = {"temperature": 0, "top_p": 0.5, "seed": 3, "stop": ["END"], "max_tokens": 77}
    assert server.seen[0].body.items() >= (sent | {"min_p": 0.1}).items()
    assert db.prompt("last", 2).settings.seed == 3
    assert db.replay(current=True, agent=agent).identical
    assert open_db().replay(current=True, agent=agent).identical
    warmer = agentdb.Agent("a", settings={"temperature": 1, "max_output_tokens": 77})
    assert '+  "temperature": 1' in db.replay(current=True, agent=warmer).runs[0].diff
    assert "0.9" in open_db(entry | {"topP": 0.9}).replay(current=True, agent=agent).runs[0].diff
    with pytest.raises(ConfigError, match="top_p"):
        open_db(entry | {"topP": 9}).run("Go")


def test_a_resume_keeps_the_settings_and_a_fork_changes_them(db, server, heard):
    write("agents/a/SKILL.md", "---\nsettings: {topP: 0.5}\n---\nHelp.")
    server.is_strict = False  # of extra fields
    server.script(call("list_files"), "One.", "Two.")
    run = db.run("Go", agent="a", settings={"seed": 1, "extra_body": {"x": 1}}, budget_turns=1)
    with pytest.raises(UsageError, match="fork it"):
        db.resume(run.id, settings={"seed": 2})
    db.resume(run.id)
    assert "extra_body, which is not taken from the file" in heard
    db.fork(run.id, 4, settings={"seed": 2})
    sent = [(r.body["top_p"], r.body["seed"], r.body.get("x")) for r in server.seen]
    assert sent == [(0.5, 1, 1), (0.5, 1, None), (0.5, 2, None)]
    assert db.replay(current=True).identical


def test_a_forced_tool_is_forced_once(db, server):
    server.script(call("look_up", order="A1"), "Done.")
    db.run("Go", agent=agentdb.Agent("a", tools=[look_up], settings={"tool_choice": "required"}))
    assert [request.body.get("tool_choice") for request in server.seen] == ["required", None]


@pytest.mark.parametrize("refused", ["temperature", "response_format"])
def test_what_a_model_refuses_is_left_out_aloud(refused, db, server, heard):
    server.script(fail(400, f"Unsupported parameter: '{refused}'"), '{"cents": 1}')
    run = db.run("Go", agent=agentdb.Agent("a", output=Data, settings={"temperature": 0}))
    assert run.output == Data(1) and "asking again without it" in heard
    assert server.seen[0].body.keys() - server.seen[1].body.keys() == {refused}


def test_the_root_is_where_the_config_and_the_workspace_are(tmp_path, server):
    configure(server.entry())
    root = tmp_path / "elsewhere"
    write(root / "note.txt", "From elsewhere")
    write(root / ".agentdb/config.json", (tmp_path / "project/.agentdb/config.json").read_text())
    server.script(call("read_file", path="note.txt"), "Read.")
    with agentdb.open(root=root) as db:
        db.run("Go")
        assert db.path.is_relative_to(root) and "From elsewhere" in server.seen[1].results[0]
    with pytest.raises(UsageError, match="no folder"):
        agentdb.open(root=root / "absent")


def test_it_can_be_evaluated(db, server):
    task = {"input": "Go", "expectedOutput": "Blue", "assertions": {"contains": "blue"}}
    server.script("Blue.")
    suite = write("s.json", json.dumps({"name": "s", "metrics": [], "tasks": [task]}))
    assert db.evaluate(agentdb.Agent("painter"), suite).passed
    assert column(db, "SELECT agent FROM runs") == ["painter"]
