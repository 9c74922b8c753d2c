"""The example service, under a real uvicorn."""

import json
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import httpx
from support import CHECKOUT, cli, cli_json, configure
from support.server import Raw, Say, Stalling, await_port, call, free_port


@contextmanager
def service():
    """It ends by being killed."""
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "uvicorn",
        "--app-dir",
        CHECKOUT / "examples",
        "support_service:app",
    ]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        try:
            await_port(port)
            with httpx.Client(
                base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60
            ) as client:
                yield client
        finally:
            process.kill()


def events(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def refunds():
    with closing(sqlite3.connect("shop.db")) as shop:
        return shop.execute("SELECT * FROM refunds").fetchall()


def test_a_disconnect_and_a_kill_lead_to_exactly_one_refund(server):
    configure(server.entry())
    server.script(call("order_total", order_id="A1"), Raw(stall := Stalling("Let me ", "see ")))
    server.script(call("refund", order_id="A1", cents=4200), "It is refunded.")
    server.script(
        Say(['{"refunded": true, ', '"reply": "Done."}']), '{"refunded": false, "reply": "Hi."}'
    )
    with service() as client:
        with client.stream("POST", "/chat", json={"message": "Refund A1"}) as response:
            run_id = next(e for e in events(response) if e["type"] == "text")["run_id"]
        assert stall.hung_up.wait(10)
        deadline = time.monotonic() + 10
        while client.get(f"/runs/{run_id}").json()["pause_reason"] != "interrupt":
            assert time.monotonic() < deadline
        time.sleep(0.2)  # the run's lock is let go just after its pause
        *_, end = events(client.post(f"/runs/{run_id}/resume"))
        (waiting,) = end["run"]["pending"]
        assert waiting["arguments"] == {"order_id": "A1", "cents": 4200} and refunds() == []

    with service() as client:
        decision = {"call": waiting["id"], "approve": True, "by": "ops"}
        assert (
            client.post(f"/runs/{run_id}/decision", json=decision | {"call": "x"}).status_code
            == 404
        )
        for _ in range(2):
            run = client.post(f"/runs/{run_id}/decision", json=decision).json()
            assert run["output"] == {"refunded": True, "reply": "Done."}
        *_, end = events(client.post("/chat", json={"message": "Hello"}))
        assert end["run"]["output"]["reply"] == "Hi."
        cli("snapshot", "copy.db", "--db", "agent.db")

    assert refunds() == [(waiting["id"], "A1", 4200)] and server.seen[1].results == ["4200"]
    server.stop()
    replayed = cli_json("replay", "--all", "--db", "copy.db")["runs"]
    assert [run["result"] for run in replayed] == ["identical"] * 2
    assert cli_json("verify", "--db", "copy.db")["valid"]
    assert cli_json("sql", "SELECT decided_by FROM approvals", "--db", "copy.db") == [
        {"decided_by": "ops"}
    ]
