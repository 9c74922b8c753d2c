"""The real counterpart of `support.model`: agents, a tool, a model's replies, other processes."""

import os
from pathlib import Path

import agentdb
from support import write
from support.server import call, fail

LEDGER = Path("ledger")
SUPPLIER_DOWN = Path("supplier-down")

_HANDLER = """
from pathlib import Path

def write_down(line):
    with open("ledger", "a") as ledger:
        print(line, file=ledger)

def quote(job):
    write_down(f"quote {job}")
    if Path("supplier-down").exists():
        raise ConnectionError("no line")
    return 12

def handle_message(message, context):
    job = message.split()[0]
    context.step("reserve", lambda: write_down(f"reserve {job}"))
    try:
        price, mark = context.step("quote", lambda: quote(job)), ""
    except CAUGHT as error:
        price, mark = error, "!"
    context.memory.set("latest", job, namespace="jobs")
    context.call_tool("pay", item=f"{job} 0")
    return context.ask(f"{job} {price}") + mark
"""


def set_up_office():
    Path(".agentdb").mkdir()
    write(LEDGER, "")
    write("agents/clerk/SKILL.md", "Keep the books.")
    for agent, caught in (("careful", "ConnectionError"), ("careless", "()")):
        write(f"agents/{agent}/SKILL.md", "Buy supplies.")
        write(f"agents/{agent}/agent.py", _HANDLER.replace("CAUGHT", caught))


@agentdb.tool(protected=True)
def pay(item: str) -> str:
    """Pay for an item."""
    with LEDGER.open("a") as ledger:
        print("pay", item, file=ledger)
    return "Paid."


def reply_to(request, jobs, trouble):
    """Have the clerk make its job's payments one by one, and then answer with the job's word."""
    messages = request.body["messages"]
    task_at = max(at for at, message in enumerate(messages) if message["role"] == "user")
    job = jobs[messages[task_at]["content"].split()[0]]
    results = sum(message["role"] == "tool" for message in messages[task_at:])
    if trouble.model_fails_after is not None and results >= trouble.model_fails_after:
        return fail(400, "bad request")
    if job.agent == "clerk" and results < job.payments:
        return call("pay", item=f"{job.word} {results}")
    return job.word


def contents(db):
    queries = {
        "memories": "SELECT namespace, key, content FROM memories WHERE tier = 'long_term' "
        "ORDER BY namespace, key",
        "documents": "SELECT source, text FROM documents ORDER BY source",
        "messages": "SELECT conversation_id, content FROM messages "
        "ORDER BY conversation_id, position",
        "runs": "SELECT id, status, fork_of FROM runs ORDER BY entry",
    }
    return {name: [tuple(row.values()) for row in db.sql(sql)] for name, sql in queries.items()}


def read_afresh(folder, config):
    os.chdir(folder)
    with agentdb.open(config=config, readonly=True) as db:
        return contents(db), db.verify()


def remember_afresh(folder, config, key, text):
    os.chdir(folder)
    with agentdb.open(config=config) as db:
        db.remember(text, key=key)


def remember_on_request(pipe, db, config):
    """In a forked child: store each key and text that comes, through `db` or its own handle."""
    with db or agentdb.open(config=config) as db:
        for key, text in iter(pipe.recv, None):
            db.remember(text, key=key)
            pipe.send("stored")
