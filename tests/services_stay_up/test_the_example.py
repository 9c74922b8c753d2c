"""The example service, under a real uvicorn. Set AGENTDB_TEST_SERVICE_SEED for another storm."""

import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import httpx
import pytest
from support import cli, cli_json, configure
from support.service import SOURCE, Service, events_of, ledger, reply_to

import agentdb

pytestmark = pytest.mark.on_disk
SEED = int(os.environ.get("AGENTDB_TEST_SERVICE_SEED", 1))
USERS = ("alice", "bob", "carol")


@pytest.fixture
def serve(server):
    started = []

    def serve(workers):
        configure(server.entry())
        server.respond = reply_to
        started.append(service := Service(workers))
        service.start()
        return service

    yield serve
    for service in started:
        service.stop()
        service.client.close()


def test_a_refund_from_the_first_message_to_the_ledger(serve):
    service = serve(1)
    with service.chat("alice", "today", "Check A1", "1") as response:
        called, end = events_of(response)
    run = end["run_id"]
    assert (called["tool"], end["run"]["pause_reason"]) == ("billing", "result")
    with service.follow("bob", run) as response:
        assert response.status_code == 404
    with service.chat("alice", "today", "Something else", "1") as response:
        assert response.status_code == 400

    (asked,) = service.inbox()
    assert (asked["user"], asked["run_id"], asked["tool"]) == ("alice", run, "ask_the_bank")
    assert service.decide(asked, True).status_code == 400
    for _ in range(2):
        assert service.answer(asked, "It has arrived").json() is None
    (waiting,) = service.inbox()
    assert waiting["arguments"] == {"order": "A1", "cents": 4200} and ledger() == []
    assert service.decide(waiting, {"order": "A1", "cents": -1}).status_code == 400
    for _ in range(2):
        decided = service.decide(waiting, {"order": "A1", "cents": 1000}).json()
        assert "Refunded 1000 cents." in decided["answer"]
    assert ledger() == [("alice", "A1", 1000)] and service.inbox() == []

    with service.follow("alice", run, called["id"]) as response:
        rest = list(events_of(response))
    assert [event["type"] for event in rest] == ["tool_result", "text", "end"]
    assert rest[1]["text"] == decided["answer"]


def deployed():
    """With other prompts, a new tool and a refund that is described differently."""
    source = SOURCE
    for old, new in {
        "You help customers.": "You help our dear customers.",
        "If in doubt, ask the bank.": "Be brief.",
        "Pay money back.": "Pay money back, to the card that was used.",
        "tools=[billing]": 'tools=[billing, "search"]',
    }.items():
        assert old in source
        source = source.replace(old, new)
    return source


def decision_on(order):
    return [False, True, {"order": order, "cents": 1000 + int(order[1:])}][int(order[1:]) % 3]


def send(service, user, conversation, message, hang_up_after):
    """As a client that tries until it has seen the run stop. Returns the runs that it heard of."""
    runs, last, deadline = set(), None, time.monotonic() + 200
    while time.monotonic() < deadline:
        request = service.chat(user, conversation, message, message)
        if last and last["type"] != "end":
            request = service.follow(user, last["run_id"], last["id"])
        with suppress(httpx.TransportError), request as response:
            if response.status_code != 503:
                for last in islice(events_of(response), hang_up_after):
                    runs.add(last["run_id"])
        hang_up_after = None
        if last and last["type"] == "end":
            run = last["run"]
            if run["status"] != "interrupted" and run["pause_reason"] != "interrupt":
                return runs
        time.sleep(0.1)
    raise TimeoutError(message)


def work_off_the_inbox(service):
    """Returns whether it was empty. Another member of staff may be quicker."""
    with suppress(httpx.TransportError):
        for call in (calls := service.inbox()):
            if call["waits_for"] == "result":
                response = service.answer(call, "It has arrived")
            else:
                response = service.decide(call, decision_on(call["arguments"]["order"]))
            assert response.status_code in (200, 400, 404, 503), response.text
        return not calls
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers in /proc")
def test_a_storm_of_retries_kills_and_a_deploy(serve, server):
    chance, service, is_over = random.Random(SEED), serve(3), threading.Event()
    delays = random.Random(SEED)
    server.respond = lambda request: time.sleep(delays.random() / 10) or reply_to(request)
    sent = []

    def staff():
        while not is_over.wait(0.2):
            work_off_the_inbox(service)

    def wave(pool):
        """Each request goes twice. Returns once the model is busy with some of them."""
        before = len(server.seen)
        for _ in range(8):
            message = f"{chance.choice(['Refund', 'Refund', 'Check', 'Greet'])} A{len(sent)}"
            request = (chance.choice(USERS), chance.choice(["one", "two"]), message)
            tries = [
                pool.submit(send, service, *request, chance.choice([None, 1, 2])) for _ in "12"
            ]
            sent.append((request, tries))
        enough, deadline = before + chance.randint(4, 14), time.monotonic() + 100
        while len(server.seen) < enough and not all(t.done() for _, ts in sent for t in ts):
            assert time.monotonic() < deadline
            time.sleep(0.005)

    with ThreadPoolExecutor(80) as pool:
        try:
            desks = [pool.submit(staff) for _ in range(2)]
            wave(pool)
            os.kill(chance.choice(service.worker_ids()), signal.SIGKILL)
            wave(pool)
            service.stop(signal.SIGTERM)
            service.start(source := deployed())
            wave(pool)
            service.stop(signal.SIGKILL)
            service.start(source)
            heard = {request: [t.result() for t in tries] for request, tries in sent}
        finally:
            is_over.set()
        for desk in desks:
            desk.result()

    with agentdb.open(readonly=True) as db:
        deadline = time.monotonic() + 100
        while not work_off_the_inbox(service) or db.sql(
            "SELECT id FROM runs WHERE status != 'completed'"
        ):
            assert time.monotonic() < deadline, db.runs(limit=200)
            time.sleep(0.1)
        service.stop(signal.SIGTERM)
        runs = db.sql("SELECT id, user, task FROM runs WHERE parent_run IS NULL")
        entries = db.sql("SELECT run_id, kind, step FROM entries ORDER BY seq")
    by_request = {(run["user"], run["task"]): run["id"] for run in runs}
    assert len(runs) == len(sent)
    for (user, _, message), tries in heard.items():
        assert tries == [{by_request[user, message]}] * 2
    conversations = {by_request[user, message]: (user, name) for user, name, message in heard}
    whose_turn = {}
    for entry in (entry for entry in entries if entry["run_id"] in conversations):
        if entry["kind"] in ("run", "resume"):
            whose_turn[conversations[entry["run_id"]]] = entry["run_id"]
        elif entry["step"] is not None:
            assert whose_turn[conversations[entry["run_id"]]] == entry["run_id"]

    orders = [(user, message.split()[1]) for user, _, message in heard if "Greet" not in message]
    decided = [(user, order, decision_on(order)) for user, order in orders]
    assert ledger() == sorted(
        (user, order, 4200 if decision is True else decision["cents"])
        for user, order, decision in decided
        if decision
    )
    assert "Traceback" not in Path("service.log").read_text()

    server.stop()
    Path("copy.db").write_bytes(Path(".agentdb/agent.db").read_bytes())
    replayed = cli_json("replay", "--all", "--db", "copy.db")["runs"]
    assert cli_json("pending") == []  # the commands find the service's file unasked
    assert {run["result"] for run in replayed} == {"identical"} and len(replayed) >= len(sent)
    cli("verify", "--db", "copy.db")
