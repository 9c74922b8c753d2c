"""Streams, cancelling, and many runs at once."""

import asyncio
import threading

import pytest
from support import assert_sound, column
from support.server import Cut, Raw, Say, Stalling, call, fail

import agentdb
from agentdb.errors import UsageError

WAIT = 20  # seconds after which a test gives up


def text_of(events):
    pieces = []
    for event in events:
        pieces = [] if event.type == "retry" else [*pieces, event.text * (event.type == "text")]
    return "".join(pieces)


def look_up(order: str) -> str:
    return "shipped"


@pytest.mark.parametrize("format", ["chat", "anthropic", "ollama"])
def test_the_events_of_a_run(format, open_db, server):
    db = open_db(server.entry(format=format))
    server.script(Say(calls=[("look_up", {"order": "A1"})], thinking="Let me see"))
    server.script(Cut(Say(["It was ", "lost "])), Say(["It has ", "shipped."]))
    events = list(db.stream("Go", tools=[look_up]))
    kinds = list(dict.fromkeys(event.type for event in events))
    assert kinds == ["reasoning", "tool_call", "tool_result", "text", "retry", "end"]
    asked, answered = (event for event in events if event.tool)
    assert (asked.arguments, answered.text, asked.call_id) == (
        {"order": "A1"},
        "shipped",
        answered.call_id,
    )
    assert "".join(event.text for event in events if event.type == "reasoning") == "Let me see"
    assert text_of(events) == events[-1].run.answer == "It has shipped."
    assert {event.run_id for event in events} == {events[-1].run.id}
    assert text_of(db.stream(resume="last")) == "It has shipped."


def test_an_invalid_answer_is_taken_back(db, server):
    server.script("Five", "[5]")
    events = list(db.stream("Go", agent=agentdb.Agent("a", output=list[int])))
    assert (text_of(events), events[-1].run.output) == ("[5]", [5])


def test_bad_arguments_are_raised(db):
    with pytest.raises(UsageError, match="either a task, resume"):
        db.stream()
    with pytest.raises(UsageError, match="not empty"):
        list(db.stream(" "))


def test_closing_a_stream_hangs_up_records_the_cost_and_can_be_resumed(open_db, server):
    db = open_db(server.entry(price={"input": 1, "output": 1}))
    server.script(call("look_up", order="A1"), Raw(stall := Stalling("Half of ", "it ")), "Whole.")
    stream = db.stream("Go", tools=[look_up])
    assert next(event for event in stream if event.type == "text").text.startswith("Half")
    stream.close()
    assert stall.hung_up.wait(WAIT / 2)
    run = db.result("last")
    assert (run.status, run.pause_reason) == ("paused", "interrupt") and run.estimated_cost_usd > 0
    assert text_of(db.stream(resume=run.id, tools=[look_up])) == "Whole."
    assert column(db, "SELECT count(*) FROM tool_calls") == [1]
    assert_sound(db)


def test_closing_it_at_a_call_does_not_start_the_tool(db, server):
    started = []
    server.script(call("pay"), "Paid.")
    tools = [agentdb.tool(lambda: started.append(1), name="pay")]
    stream = db.stream("Go", tools=tools)
    assert next(stream).type == "tool_call"
    stream.close()
    assert (started, db.result("last").status) == ([], "paused")
    assert (db.resume("last", tools=tools).answer, started) == ("Paid.", [1])


def test_closing_the_file_pauses_its_streams(db, server, open_db):
    server.script(call("list_files"))
    next(stream := db.stream("Go"))
    db.close()
    assert open_db().result("last").status == "paused"
    stream.close()


async def cancelled(db, ready, **options):
    """Starts a run, and cancels it once `ready()`."""
    task = asyncio.create_task(db.arun("Go", **options))
    async with asyncio.timeout(WAIT):
        while not ready():
            await asyncio.sleep(0.01)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert db.result("last").status == "paused"


def test_cancelling_ends_the_wait_for_a_reply_that_has_not_begun(db, server):
    release = threading.Event()
    server.respond = lambda _: release.wait(WAIT) and call("write_file", path="a", content="x")
    asyncio.run(cancelled(db, lambda: server.seen, grants=["write_file"]))
    release.set()
    assert column(db, "SELECT status FROM model_calls") == ["abandoned"]
    assert db.sql("SELECT * FROM tool_calls") == []


def test_cancelling_ends_a_back_off(db, server, heard):
    server.script(fail(429, headers={"retry-after": "19"}), "Late.")
    asyncio.run(cancelled(db, lambda: "Trying again" in heard))
    assert db.resume("last").answer == "Late."


def test_cancelling_ends_a_command(db, server, project):
    server.script(call("shell", command=f"touch begun; sleep {WAIT}; touch ended"), "Stopped.")
    asyncio.run(cancelled(db, (project / "begun").exists, grants=["shell"]))
    assert db.resume("last").answer == "Stopped." and not (project / "ended").exists()
    assert "since the run was stopped" in server.seen[1].results[0]


@pytest.mark.parametrize("readonly", [True, False])
def test_a_tool_with_effects_is_left_to_end_and_no_further_one_starts(readonly, db, server):
    log = []

    async def work(step: int):
        log.append(f"begin {step}")
        await asyncio.sleep(0.3)
        log.append(f"end {step}")

    tools = [agentdb.tool(work, readonly=readonly, parallel=False)]
    server.script(Say(calls=[("work", {"step": 1}), ("work", {"step": 2})]), "Done.")
    asyncio.run(cancelled(db, lambda: log, tools=tools))
    assert log == (["begin 1"] if readonly else ["begin 1", "end 1"])
    assert asyncio.run(db.aresume("last", tools=tools)).answer == "Done."
    assert log.count("end 1") == log.count("end 2") == 1
    assert_sound(db)


def test_24_runs_are_in_flight_at_once_with_their_own_events_on_the_callers_loop(db, server):
    everyone = threading.Barrier(24, timeout=WAIT)

    def respond(request):
        if request.results:
            return request.results[0]
        everyone.wait()
        return call("whose")

    async def whose(context: agentdb.ToolContext):
        loop, number = context.deps
        return f"run {number}" if loop is asyncio.get_running_loop() else "another loop"

    async def one(number):
        deps = asyncio.get_running_loop(), number
        return text_of([event async for event in db.astream("Go", agent=agent, deps=deps)])

    async def everything():
        return await asyncio.gather(*map(one, range(24)))

    server.respond, agent = respond, agentdb.Agent("a", tools=[whose])
    assert asyncio.run(everything()) == [f"run {number}" for number in range(24)]
    assert_sound(db)


def test_an_async_handler_awaits_its_steps_on_the_callers_loop(db):
    async def main():
        loop = asyncio.get_running_loop()

        async def is_callers():
            return asyncio.get_running_loop() is loop

        async def handle(message, context):
            return str(context.step("loop", is_callers))

        agent = agentdb.Agent("a", handler=handle)
        run = await db.arun("Go", agent=agent)
        return run.answer, (await db.afork(run.id, 1, agent=agent)).answer

    assert asyncio.run(main()) == ("True", "True")
