import json
import subprocess
import sys
from pathlib import Path

from support.commands import call_here

CHECKOUT = Path(__file__).parent.parent.parent
HANDBOOK = CHECKOUT / "fixtures" / "handbook"
SUITE = CHECKOUT / "fixtures" / "handbook.suite.yaml"
COMMAND = str(Path(sys.executable).with_name("agentdb"))
NO_MODELS = {"embedder": {"provider": "none"}, "reranker": {"model": "none"}}
# Runs a script whose time is mostly imports. A third of that would go to collecting no garbage.
QUICK_PYTHON = (
    sys.executable,
    "-Pc",
    "import atexit, gc, runpy, sys; gc.set_threshold(50_000); atexit.register(gc.freeze); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')",
)


def cli(*arguments, code=0, stdin="", process=False, **options):
    """Call the command here. With `process`, the installed one runs in a process of its own.

    So does one that is to be killed, or has any option of `subprocess.run` but `cwd`.
    """
    command = [COMMAND, *map(str, arguments)]
    if process or code < 0 or options.keys() - {"cwd"}:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=300, **options
        )
    else:
        done = call_here(command, stdin, **options)
    assert done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def configure(*providers, **settings):
    """Write the project's config. Models are off unless `settings` turns them on."""
    config = {**NO_MODELS, "providers": providers, "failover": {"backoffMs": 0}, **settings}
    write(".agentdb/config.json", json.dumps(config))


def column(db, query, *parameters):
    return [next(iter(row.values())) for row in db.sql(query, parameters)]


def bytes_on_disk(path=".agentdb/agent.db"):
    """The file and its log, in lower case. Closing them here would drop SQLite's locks."""
    files = [file for file in (Path(path), Path(f"{path}-wal")) if file.exists()]
    return subprocess.check_output(["cat", *files]).lower()


def results(db):
    """By run. A sound record of another program is as good as it gets without its command."""
    sql = "SELECT id FROM entries WHERE kind = 'run' AND facts ->> 'program'"
    sound = {(id, "record-only") for id in column(db, sql)}
    found = ((run.run_id, run.result) for run in db.replay().runs)
    return {id: "identical" if (id, result) in sound else result for id, result in found}


def assert_sound(db):
    """Every run replays, and the file verifies."""
    assert set(results(db).values()) == {"identical"}, db.replay()
    assert db.verify().valid, db.verify()


def write_tasks(count):
    return write("tasks.jsonl", "".join(f'{{"task": "Task {n}"}}\n' for n in range(count)))
