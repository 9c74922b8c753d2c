import json
import subprocess
import sys
from pathlib import Path

from support import NO_MODELS, cli, cli_json, configure, write
from support.server import Raw, fail


def test_init_keeps_secrets_and_the_file_out_of_git_and_overwrites_nothing():
    write(".gitignore", "node_modules")
    subprocess.run(["git", "init", "-q"], check=True)
    cli("init", "--provider", "anthropic")
    config = Path(".agentdb/config.json").read_text()
    assert json.loads(config)["providers"][0]["name"] == "anthropic"
    private = [".env", ".agentdb/agent.db", ".agentdb/agent.db-wal", "node_modules"]
    ignored = subprocess.run(
        ["git", "check-ignore", *private, ".agentdb/config.json"], capture_output=True, text=True
    )
    assert ignored.stdout.split() == private
    assert "nothing was changed" in cli("init").stdout
    assert Path(".agentdb/config.json").read_text() == config
    assert "Unknown provider" in cli("init", "--provider", "acme", code=2).stderr


def test_check_says_how_to_fix_each_fault():
    configure({"name": "opencode"}, {"name": "groq"}, embedder={"model": "no/such/model"})
    write("agents/a/SKILL.md", "---\nname: a\n")
    write(".agentdb/agent.db", "not a database, whatever its name says")
    found = {check["name"]: check for check in cli_json("check", code=2)["checks"]}
    for name, status, fix in (
        ("provider opencode", "error", "Get a key at https://opencode.ai/auth"),
        ("provider groq", "warning", "GROQ_API_KEY"),
        ("embedder", "error", "Name a folder"),
        ("agents", "error", 'no closing "---"'),
        ("file", "error", "Choose another path"),
    ):
        assert found[name]["status"] == status and fix in found[name]["message"]
    write(".agentdb/config.json", '{\n"budget": {"usd": }}')
    assert "line 2" in cli("check", code=2).stdout


def test_check_passes_a_sound_project_and_creates_nothing():
    assert "does not exist yet" in cli("check").stdout
    assert list(Path(".agentdb").iterdir()) == []
    cli("remember", "A fact")
    said = cli("check").stdout
    assert "384 dimensions" in said and "chain valid" in said


def test_check_calls_a_provider_only_when_asked(server):
    configure(server.entry())
    cli("check")
    assert server.seen == []
    server.script(fail(401, "bad key"), Raw({"data": [{"id": "m"}]}))
    assert "401" in cli("check", "--online", code=2).stdout
    cli("check", "--online")


def test_the_project_root_is_found_from_below_and_db_can_be_named(monkeypatch):
    configure()
    below = write("a/b/c.txt", "").parent
    cli("remember", "A fact", cwd=below)
    monkeypatch.setenv("AGENTDB_DB", "other.db")
    cli("remember", "Another")
    assert (
        len(cli_json("memory", "list", "--db", ".agentdb/agent.db")) == 1
        and Path("other.db").exists()
    )


def test_errors_are_json_too_and_debug_shows_the_traceback():
    assert "no database" in cli_json("runs", code=2)["error"]
    done = subprocess.run([sys.executable, "-m", "agentdb", "runs", "--debug"], capture_output=True)
    assert b"Traceback" in done.stderr
    assert "in quotes" in cli("run", "what", "is", "this", code=2).stderr


def test_reading_loads_neither_a_model_nor_http():
    write("c.json", json.dumps(NO_MODELS))
    cli("run", "Go", "--config", "c.json")
    script = (
        "import sys, agentdb\n"
        "db = agentdb.open(readonly=True); db.replay(); db.verify(); db.sql('SELECT 1')\n"
        "print({'numpy', 'httpx', 'onnxruntime', 'yaml', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"set()\n"


def test_ordinary_slips_are_named():
    configure()
    assert "Give it a task" in cli("run", "researcher", code=2).stderr
    assert 'nearest known one is "write_file"' in cli("run", "Go", "--grant", "writefile").stderr
    assert "after the command" in cli("--db", "x.db", "runs", code=2).stderr
    assert cli("help", "run").stdout == cli("run", "--help").stdout
    write("agents/a/agent.py", "def handle_message(message, context):\n    return {}['k']\n")
    assert "needs a SKILL.md" in cli("run", "a", "Go", code=2).stderr
    write("agents/a/SKILL.md", "Be brief.")
    assert "KeyError: 'k' (agent.py, line 2)" in cli("run", "a", "Go", code=1).stderr
    write("agents/a/agent.py", "def (")
    assert "agent.py cannot be loaded" in cli("check", code=2).stdout
