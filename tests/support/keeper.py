"""A program that hands credentials to agentdb in every way, and is killed halfway through each.

`python -m support.keeper SEED first` does that. With `second` it goes on, and prints what did not
come back exactly, and what agentdb refused to do.
"""

import json
import os
import random
import signal
import string
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import httpx
from langgraph.graph import START, StateGraph

import agentdb
from agentdb.langgraph import Saver, Store

LOOK_ALIKES = [
    "Season pass: $499.00",
    "sk-SK-ViktoriaNeural-standard",
    "password: required",
    "[REDACTED:token:0123456789ab]",
    'token = "${TOKEN}"',
]


@dataclass
class Login:
    password: bytes


class Sample:
    def __init__(self, seed):
        self.chance, self.secrets = random.Random(seed), []

    def secret(self, size=24):
        letters = self.chance.choices(string.ascii_letters + string.digits, k=size - 6)
        self.secrets.append("7qZ4kW" + "".join(letters))
        return self.secrets[-1]

    def text(self, *, literal=True):
        secret, body = self.secret, lambda: f"{self.secret(64)}\n{self.secret(64)}"
        parts = [
            f"sk-proj-{secret(40)}",
            f"https://labels.example/r?sig={secret()}",
            f"postgres://app:{secret(12)}@db.example/shop",
            f'payment_token: "{secret()}"',
            f"Authorization: Bearer {secret()}",
            f"PGPASSWORD={(again := secret(10))} and once more {again}",
            f"-----BEGIN PRIVATE KEY-----\n{body()}\n-----END PRIVATE KEY-----",
            *(text for text in LOOK_ALIKES if literal or "REDACTED" not in text),
        ]
        return "Parcel " + " \n".join(self.chance.sample(parts, len(parts))) + " ."

    def data(self):
        return {
            "text": self.text(),
            "password": self.secret(9),
            "headers": [["x-api-key", self.secret()], ["accept", "text/plain"]],
            "env": [{"name": "DB_PASSWORD", "value": self.secret(9)}],
            f"Bearer {self.secret()}": [[{"api_key": [self.secret()]}]],
            "required": ["password", "email"],
        }

    def objects(self):
        return {
            **self.data(),
            "pairs": [("x-api-key", self.secret()), (b"authorization", self.secret().encode())],
            "login": Login(self.secret(9).encode() + b"\xff"),
            "by_number": {1: {"secret": self.secret().encode()}},
        }


WAYS = {}


def way(function):
    """It returns what it handed over and what came back. The first process ends at `stop()`."""
    WAYS[function.__name__] = function
    return function


def run_or_resume(db, name, task, agent, **options):
    if earlier := db.runs(agent=name):
        return db.resume(earlier[0]["id"], agent=agent, **options)
    return db.run(task, agent=agent, memory=False, **options)


@way
def task_and_tools(db, sample, stop):
    task, result, got = sample.text(literal=False), sample.text(literal=False), []

    @agentdb.tool(idempotent=True)
    def first(text: str) -> str:
        return f"<<{result}>>"

    @agentdb.tool(idempotent=True)
    def second(text: str) -> str:
        stop()
        got.append(text)
        note_handed(text)
        return "Done"

    agent = agentdb.Agent("tools", "Pass it on.", tools=[first, second])
    run = run_or_resume(db, "tools", f"<<{task}>>", agent, grants=["first", "second"])
    return [task + result] * 2, [*got, run.answer]


@way
def handlers_steps(db, sample, stop):
    task, data, error, got = sample.text(), sample.data(), sample.text(), []

    def fail():
        raise ValueError(error)

    def handler(message, context):
        got[:] = [str(message), context.step("fetch", lambda: data)]
        context.memory.set("kept", got[1]["text"])
        try:
            context.step("fail", fail)
        except ValueError as raised:
            got.extend([str(raised), context.memory.get("kept")])
        context.step("wait", stop)
        context.step("save", lambda: note_handed(got))
        return got[1]["password"]

    run = run_or_resume(db, "handler", task, agentdb.Agent("handler", handler=handler))
    return [task, data, error, data["text"], data["password"]], [*got, run.answer]


@way
def recorded_program(db, sample, stop):
    text, objects, earlier = sample.text(), sample.objects(), db.runs(agent="program")

    @agentdb.recorded
    def fetch(given):
        assert not earlier
        return objects

    with db.record("program", resume=earlier[0]["id"] if earlier else None) as recording:
        body = {"model": "m", "messages": [{"role": "user", "content": f"Repeat {text}"}]}
        reply = httpx.post(f"{recording.openai_base_url}/chat/completions", json=body).json()
        got = [reply["choices"][0]["message"]["content"], fetch(sample.objects())]
        note_handed(got)
        stop()
    return [text, objects], got


@way
def langgraph(db, sample, stop):
    class State(TypedDict):
        items: list[Any]

    given, made, thread = sample.objects(), sample.text(), f"token={sample.secret()}"

    def wait(state):
        stop()
        note_handed(state)

    graph = StateGraph(State).add_node("add", lambda state: {"items": [*state["items"], made]})
    graph = graph.add_node(wait).add_edge(START, "add").add_edge("add", "wait").compile(Saver(db))
    config = {"configurable": {"thread_id": thread}}
    is_new = not db.sql("SELECT 1 FROM entries WHERE kind = 'checkpoint'")
    state = graph.invoke({"items": [given]} if is_new else None, config, durability="sync")
    return [given, made], state["items"]


@way
def langgraph_store(db, sample, stop):
    item, store = sample.objects(), Store(db)
    if IS_FIRST:
        store.put(("logins",), "ann", item)
    stop()
    note_handed(got := store.get(("logins",), "ann").value)
    return item, got


@way
def knowledge(db, sample, stop):
    texts, data = [sample.text() for _ in range(5)], sample.data()
    if IS_FIRST:
        db.remember(texts[0], key="note", metadata=data)
        db.add_messages("chat", [{"content": texts[1], "metadata": data}])
        db.add_documents([{"id": "page", "text": texts[2], "metadata": data}], chunking=WHOLE)
        db.decisions.record("Choose", texts[3], tags=["kept"])
        db.graph.add_node("login", label=texts[4], properties=data)
    stop()
    item, (message,) = db.memory.long_term.item("note"), db.memory.messages("chat")
    (hit,), node = db.search("Parcel"), db.graph.node("login")
    (decision,) = (each for each in db.decisions.latest() if each.tags == ["kept"])
    got = [item.content, message.content, hit.content, decision.decision, node.label]
    return [*texts, *[data] * 4], [
        *got,
        *(each.metadata for each in (item, message, hit)),
        node.properties,
    ]


WHOLE = {"size": 2000}
IS_FIRST = sys.argv[-1] == "first"


def note_handed(value):
    with Path("handed.txt").open("a") as file:
        file.write(f"{value!r}\n")


def main(seed):
    db, stopped, report = agentdb.open(), threading.Semaphore(0), {}
    samples = {name: Sample(f"{seed} {name}") for name in WAYS}

    def stop():
        if IS_FIRST:
            stopped.release()
            threading.Event().wait()

    for name, function in WAYS.items():
        if IS_FIRST:
            threading.Thread(target=function, args=(db, samples[name], stop), daemon=True).start()
            assert stopped.acquire(timeout=60), name
            continue
        try:
            given, got = function(db, samples[name], stop)
            report[name] = "exact" if given == got else f"{given!r} came back as {got!r}"
        except Exception as error:
            report[name] = f"{type(error).__name__}: {error}"
    if IS_FIRST:
        print(json.dumps([s for sample in samples.values() for s in sample.secrets]), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    print(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1])
