"""The data of each of the viewer's screens, among 1,000 and 100,000 runs. Median of five."""

import threading
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import agentdb
from agentdb.web.server import Viewer
from bench.many_runs import fill
from bench.measure import NO_MODELS, median_ms, table, target, timed


def run(_: Path | None) -> None:
    small, large = (_times(Path(f"{runs}.db").absolute(), runs) for runs in (1000, 100_000))
    table(("", "1,000 runs, ms", "100,000 runs, ms"), ((n, small[n], large[n]) for n in small))
    for name in small:
        target(name, large[name] / small[name], most=3)


def _times(path: Path, runs: int) -> dict[str, float]:
    fill(path, runs)
    with agentdb.open(path, config=NO_MODELS) as db:
        fact = db.remember("Backups are kept for thirty days")
        first, last = (db.run("How long are backups kept?").id for _ in range(2))
    days = ",".join(str(int(time.time()) + 86_400 * n) for n in range(-13, 2))
    screens = {
        "Runs": ["runs_now?"],
        "Runs of one agent and day": ["runs_now?agent=auditor&since=24h"],
        "A run": [f"run?id={last}", f"checks?id={last}"],
        "Compare": [f"compare?left={first}&right={last}"],
        "A cited memory": [f"entry?id={fact.id}"],
        "Trends": [f"days?edges={days}"],
        "Decisions": ["decisions?"],
        "A decision": [f"decisions?id={last}"],
        "Memory, messages and documents": ["memory?size=100", "messages?", "documents?"],
        "Graph": ["knowledge?"],
        "SQL": ["sql?query=SELECT+*+FROM+runs+ORDER+BY+entry+DESC+LIMIT+20"],
        "Chain": ["verdict?", "entries?"],
        "Search for a rare word": ["search?size=5&matching=backups"],
    }
    with Viewer(path, None, 0) as viewer:
        threading.Thread(target=viewer.serve_forever, daemon=True).start()
        origin, opener = viewer.url.partition("/?")[0], build_opener(ProxyHandler({}))

        def load(routes: list[str]) -> None:
            for route in routes:
                opener.open(f"{origin}/api/{route}&token={viewer.token}").read()

        def verify() -> None:
            while not viewer.verifier.latest()["is_current"]:
                pass

        times = {"Once: verifying, in the background": 1000 * timed(verify)[0]}
        times["Once: the sums for trends and readers"] = 1000 * timed(load, screens["Trends"])[0]
        times |= {name: median_ms(load, [routes] * 5) for name, routes in screens.items()}
        viewer.shutdown()
    return times
