"""Fill a file, through real runs, with every kind of thing that it can hold."""

import shutil

from support import HANDBOOK
from support.server import Say, call, dead_url, fail

PRICE = {"input": 3, "output": 15}


def providers(server):
    return server.entry("lmstudio", baseUrl=dead_url()), server.entry(price=PRICE)


def make_history(db, server):
    """`db` must use `providers(server)`. Returns the runs by name."""
    shutil.copytree(HANDBOOK, "docs")
    db.index("docs")
    db.remember("Deploys freeze on Thursdays", key="freeze")
    db.remember("Deploys freeze on Fridays", key="freeze")
    db.add_messages("chat", [{"speaker": "Ada", "content": "Our database is called harbor."}])
    db.graph.add_edge("api", "calls", "db")
    runs = {}
    server.script(call("search", query="backups kept"), "Thirty days. [docs/backups.md:7]")
    runs["cited"] = db.run("How long are backups kept?", memory=True)
    server.script(Say("Let me see.", [("shell", {"command": "date"})]), "On Fridays.")
    runs["denied"] = db.run("When do deploys freeze?", conversation="chat", memory=True)
    server.script(
        call("delegate", agent="auditor", task="Check the restore steps"), "Sound.", "Fine."
    )
    runs["parent"] = db.run("Can we restore?", memory=True)
    server.script("Un mois. [docs/backups.md:7]")
    runs["fork"] = db.fork(runs["cited"].id, 4, instruction="In French")
    server.script(fail(400, "bad request"))
    runs["failed"] = db.run("This one fails", memory=True)
    server.script(call("list_files"))
    runs["paused"] = db.run("This one pauses", budget_turns=1, memory=True)
    return runs
