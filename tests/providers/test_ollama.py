"""A real Ollama server with a real, weak model: these tests judge protocol and accounting only."""

import json
import os
import shutil
import subprocess
import time

import httpx
import pytest
from huggingface_hub import snapshot_download
from support import HANDBOOK, assert_sound, cli, cli_json, column, configure, write
from support.server import dead_url

from agentdb.evals.judge import read_score

TEMPLATE = (
    "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end "
    "}}<|im_start|>assistant\n"
)
MODELS = {
    "smol": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        f'TEMPLATE """{TEMPLATE}"""\nPARAMETER temperature 0',
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", ""),
}

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    home, origin = tmp_path_factory.mktemp("ollama"), dead_url().removesuffix("/v1")
    env = os.environ | {
        "HOME": str(home),
        "OLLAMA_HOST": origin,
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen(
        ["ollama", "serve"], env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            for _ in range(300):
                try:
                    httpx.get(origin, trust_env=False)
                    break
                except httpx.ConnectError:
                    time.sleep(0.1)
            for name, (repository, settings) in MODELS.items():
                files = snapshot_download(
                    repository, allow_patterns=["*.json", "*.txt", "model.safetensors"]
                )
                copy_flat(files, home / name)
                modelfile = write(home / f"{name}.Modelfile", f"FROM {home / name}\n{settings}\n")
                made = subprocess.run(
                    ["ollama", "create", name, "-f", modelfile],
                    env=env,
                    capture_output=True,
                    text=True,
                )
                assert made.returncode == 0, made.stderr[-300:]
            yield origin
        finally:
            process.terminate()


def copy_flat(checkpoint, folder):
    """Ollama follows no link and reads no subfolder, so the pooling goes into the main config."""
    shutil.copytree(checkpoint, folder)
    if (pooling := folder / "1_Pooling" / "config.json").exists():
        config, modules = folder / "config.json", folder / "modules.json"
        write(config, json.dumps(json.loads(config.read_text()) | json.loads(pooling.read_text())))
        write(modules, modules.read_text().replace("1_Pooling", "."))
        shutil.rmtree(pooling.parent)


def entry(origin, **fields):
    return {
        "name": "custom-local",
        "model": "smol",
        "baseUrl": f"{origin}/v1",
        "maxOutputTokens": 24,
        **fields,
    }


def test_the_main_job_runs_through_v1(ollama, data):
    configure(entry(ollama), embedder={}, reranker={})
    done = cli("run", "What is the default timeout?", "--source", data / "httpx-docs" / "docs")
    assert "does not support tools: searching first" in done.stderr
    (call,) = cli_json("sql", "SELECT * FROM model_calls WHERE input_tokens")
    assert (
        500 < call["input_tokens"] < 4096
        and 0 < call["output_tokens"] <= 24
        and not call["estimated"]
    )
    assert done.stdout.startswith(call["reply"]) and "timeouts.md" in done.stdout
    assert cli_json("replay")["runs"][0]["result"] == "identical"


@pytest.mark.parametrize("format", ["chat", "responses", "anthropic", "ollama"])
def test_each_format_completes_a_run(format, ollama, open_db, heard):
    db = open_db(entry(ollama, format=format))
    run = db.run("How long are backups kept?", sources=[HANDBOOK])
    assert run.status == "completed" and "".join(heard.pieces) == run.answer
    assert run.input_tokens > 200 and 0 < run.output_tokens <= 24
    assert column(db, "SELECT status || estimated FROM model_attempts") == [
        "no_tools0",
        "ok0",
        "ok0",
    ]
    assert_sound(db)


def test_a_run_fails_over_to_it_from_a_dead_port(ollama, open_db, heard):
    db = open_db(
        entry(ollama, baseUrl=dead_url()),
        entry(ollama, name="ollama", contextWindow=4096, models=["smol"]),
    )
    assert db.run("How long are backups kept?", sources=[HANDBOOK]).provider == "ollama"
    assert "custom-local failed, falling back to ollama: unreachable" in heard
    assert_sound(db)


def test_it_serves_as_the_judge(ollama, open_db):
    db = open_db(entry(ollama), models=True)
    task = {"input": "Name a colour.", "expectedOutput": "Blue."}
    suite = write("s.json", json.dumps({"name": "s", "metrics": ["relevance"], "tasks": [task]}))
    result = db.evaluate("researcher", suite, provider="local", judge_provider="custom-local")
    (verdict,) = db.runs(agent="judge")
    assert verdict["status"] == "completed" and verdict["output_tokens"] > 0
    assert result.metrics == {"relevance": read_score(verdict["answer"])}
    assert result.passed == (result.metrics["relevance"] is not None)
    assert_sound(db)


def test_check_asks_the_server_for_its_models(ollama):
    configure(entry(ollama), entry(ollama, name="ollama", model="absent"))
    said = cli("check", "--online", code=2).stdout
    assert said.count("error") == 1 and "absent: the server does not list that model" in said


@pytest.mark.parametrize("provider", ["ollama", "lmstudio"])
def test_it_serves_as_the_embedder_in_both_formats(provider, ollama, open_db):
    db = open_db(embedder={"provider": provider, "model": "minilm", "baseUrl": ollama})
    assert db.index(HANDBOOK).embedded == 6
    assert db.search("undoing a bad version that went live")[0].heading == "Deploys > Rolling back"
    assert db.add_documents(["1 2 3 4 5 6 7 8 9 " * 110]).embedded == 1  # over the model's window
