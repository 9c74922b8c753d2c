"""The example service under a real uvicorn, and a model that acts on what it is sent."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import httpx

from support import CHECKOUT, write
from support.server import Say, await_port, call, free_port

SOURCE = (CHECKOUT / "examples" / "support_service.py").read_text()
STAFF = {"X-Staff": "ops"}


class Service:
    def __init__(self, workers):
        self.port, self.workers, self.process = free_port(), workers, None
        url = f"http://127.0.0.1:{self.port}"
        limits = httpx.Limits(max_keepalive_connections=0)  # so that requests spread over workers
        self.client = httpx.Client(base_url=url, trust_env=False, timeout=60, limits=limits)

    def start(self, source=SOURCE):
        write("support_service.py", source)
        command = [sys.executable, "-B", "-m", "uvicorn", "support_service:app", "--no-access-log"]
        address = ["--host", "127.0.0.1", "--port", str(self.port)]
        patience = ["--timeout-worker-healthcheck", "60"]
        with Path("service.log").open("a") as log:
            self.process = subprocess.Popen(
                [*command, *address, *patience, "--workers", str(self.workers)],
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        await_port(self.port)

    def stop(self, how=signal.SIGKILL):
        if how == signal.SIGKILL:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, how)
        self.process.send_signal(how)
        self.process.wait(60)

    def worker_ids(self):
        pid = self.process.pid
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [
            int(c) for c in children if b"spawn_main" in Path(f"/proc/{c}/cmdline").read_bytes()
        ]

    def chat(self, user, conversation, message, key):
        headers = {"X-User": user, "Idempotency-Key": key}
        path = f"/chats/{conversation}"
        return self.client.stream("POST", path, json={"message": message}, headers=headers)

    def follow(self, user, run, after=""):
        headers = {"X-User": user, "Last-Event-ID": after}
        return self.client.stream("GET", f"/runs/{run}/events", headers=headers)

    def inbox(self):
        return self.client.get("/inbox", headers=STAFF).raise_for_status().json()

    def decide(self, call, approve):
        path = f"/inbox/{call['run_id']}/{call['id']}"
        return self.client.post(path, json={"approve": approve}, headers=STAFF)

    def answer(self, call, status):
        return self.client.post(
            f"/bank/{call['run_id']}/{call['call_id']}", json={"status": status}
        )


def events_of(response):
    response.raise_for_status()
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def ledger():
    with closing(sqlite3.connect("shop.db")) as shop, suppress(sqlite3.OperationalError):
        return sorted(shop.execute("SELECT customer, order_id, cents FROM refunds"))
    return []


def reply_to(request):
    """To "Refund A1", "Check A1", which asks the bank first, and anything else."""
    messages = request.body["messages"]
    latest = max(n for n, message in enumerate(messages) if message["role"] == "user")
    task = messages[latest]["content"].splitlines()[-1]
    results = [m["content"] for m in messages[latest:] if m["role"] == "tool"]
    wish = re.fullmatch(r"(Refund|Check) (\w+)", task)
    calls = [call("billing", task=task)] if wish else []
    if wish and "You handle refunds" in request.system:
        calls = [call("ask_the_bank", order=wish[2])] * (wish[1] == "Check")
        calls += [call("refund", order=wish[2], cents=4200)]
    if len(results) < len(calls):
        return calls[len(results)]
    return Say(["About ", task, ": ", *(results[-1:] or ["hello"])])
