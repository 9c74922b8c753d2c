"""Keys, and the turns of one conversation."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import assert_sound, bytes_on_disk
from support.billing import REFUND, making, prompt_of
from support.server import fail

import agentdb
from agentdb.errors import UsageError
from agentdb.testing import ScriptedModel


def slow(request):
    time.sleep(0.05)
    return f"About {request.messages[-1].text.splitlines()[-1]}"


def test_requests_with_one_key_share_one_run(open_db):
    model, handles = ScriptedModel(slow), [open_db().for_user("alice") for _ in range(4)]
    agent = agentdb.Agent("a", "Help.", model=model)
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda db: db.run("Hi", agent=agent, key="k"), handles))
    assert len({(run.id, run.answer) for run in runs}) == len(model.requests) == 1
    assert open_db().for_user("bob").run("Hi", agent=agent, key="k").id != runs[0].id


def test_another_task_under_the_key_is_refused(db, shop):
    db.run("Hi", agent=(agent := shop.agent()), key="request-quokka")
    for other in ({"task": "Bye"}, {"conversation": "c"}, {"agent": shop.agent(name="other")}):
        with pytest.raises(UsageError):
            db.run(**{"task": "Hi", "agent": agent, "key": "request-quokka"} | other)
    assert len(db.runs()) == 1 and b"quokka" not in bytes_on_disk()


def test_a_retry_takes_up_a_run_that_a_crash_has_stopped(db, shop):
    id = shop.crash_in_a_refund(db, agent := shop.agent(REFUND), key="k")
    again = db.run("Refund A1", agent=agent, grants=["refund"], key="k")
    assert (again.id, again.pause_reason, shop.paid) == (id, "unknown_outcome", [4200])


def test_a_retry_of_a_stream_gets_the_events_again(db, shop):
    options = {"agent": shop.agent(REFUND), "grants": ["refund"], "key": "k"}
    first, second = ([(e.type, e.text) for e in db.stream("Go", **options)] for _ in range(2))
    assert first == second and len(first) == 4 and shop.paid == [4200]


def test_turns_of_one_conversation_run_one_after_the_other(open_db):
    agent = agentdb.Agent("a", "Help.", model=(model := ScriptedModel(slow)))
    handles = [open_db() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: handles[n].run(f"m{n}", agent=agent, conversation="c"), range(4)))
    said = [row["content"] for row in handles[0].sql("SELECT content FROM messages ORDER BY entry")]
    assert said[1::2] == [f"About {message}" for message in said[::2]] and len(said) == 8
    assert [prompt_of(request).count("About") for request in model.requests] == [0, 1, 2, 3]


def test_a_message_that_the_vendor_refused_is_not_sent_again(db, server):
    def respond(request):
        refusal = fail(400, "It was filtered", code="content_filter")
        return refusal if "wombat" in request.text else "Fine"

    server.respond = respond
    alice, agent = db.for_user("alice"), agentdb.Agent("a", "Help.")
    tasks = ("Hello", "A rude wombat question", "A rude question")
    ends = [alice.run(task, agent=agent, conversation="c").status for task in tasks]
    assert ends == ["completed", "failed", "completed"] and "Hello" in server.seen[-1].text
    assert_sound(db)


@pytest.mark.parametrize("user", [None, "alice"])
def test_a_key_goes_with_its_run_to_another_file(open_db, shop, user):
    def request(file, key="k"):
        handle = file.for_user(user) if user else file
        return handle.run("Go", agent=agent, grants=["refund"], key=key).id

    agent, (old, new, last) = shop.agent(REFUND), (open_db(path=f"{n}.db") for n in "abc")
    first, own = request(old), request(new, "its own")
    old.snapshot("moved.db", **{"user": user} if user else {"run": first})
    new.merge("moved.db")
    last.merge("b.db")
    assert [request(file) for file in (open_db(path="moved.db"), new, last)] == [first] * 3
    assert request(last, "its own") == own and len(shop.paid) == 2
    assert request(new, "next") != request(last, "next")  # so the files can still be merged
    assert last.merge("b.db").diverged == []
    if user:
        assert "key_salt" not in {item.kind for item in new.forget(user=user).items}
        assert request(new) != first
    assert new.verify().valid
    assert_sound(last)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_tool_cannot_wait_for_its_own_run(db, is_resumed):
    @agentdb.tool(protected=is_resumed)
    def again() -> str:
        return db.run("Go", agent=agent, key="k").answer

    agent = agentdb.Agent("a", "Help.", tools=[again], model=making(("again", {})))
    run = db.run("Go", agent=agent, key="k", on_denied="pause")
    run = db.resume(run.id, agent=agent, grants=["again"]) if is_resumed else run
    assert "would wait for itself" in run.answer


def test_a_retry_that_waits_for_its_turn_leaves_the_run_to_that_turn(db, shop):
    def retry():
        return db.run("Refund A1", agent=billing, grants=["refund"], key="k", conversation="c").id

    def look() -> str:
        waiting.start()
        time.sleep(0.2)
        return retry()

    id = shop.crash_in_a_refund(db, billing := shop.agent(REFUND), key="k", conversation="c")
    retried = []
    waiting = threading.Thread(target=lambda: retried.append(retry()), daemon=True)
    agent = agentdb.Agent("a", "Help.", tools=[look], model=making(("look", {})))
    assert id in db.run("And?", agent=agent, conversation="c").answer
    waiting.join()
    assert retried == [id] and shop.paid == [4200]
