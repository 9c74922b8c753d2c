"""Other people's programs, and the addresses that they are given."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from support import COMMAND, QUICK_PYTHON, write
from support.programs import need
from support.server import Raw, dead_url

CLIENTS = Path(__file__).with_name("clients")
KEY = "sk-of-the-client-0815"
SECRET = "ghp_" + "Zx81Lq0vTn53Kd7RbW2mYc94HsPe6AuJf0Gi"


def post(recording, body, path="/chat/completions", base=None):
    url = (base or recording.openai_base_url) + path
    return httpx.post(url, json=body, headers={"authorization": f"Bearer {KEY}"}, trust_env=False)


def chat(text, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], **fields}


def aim_at(monkeypatch, origin=None):
    """Every vendor's upstream is `origin` or, without one, an address where nothing listens."""
    origin = origin or dead_url().removesuffix("/v1")
    for name in list(os.environ):
        if name.endswith(("_API_BASE", "_BASE_URL", "_API_URL")) or name.startswith("AZURE_"):
            monkeypatch.delenv(name)
    for name in ("ANTHROPIC_BASE_URL", "OLLAMA_HOST", "GROQ_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.setenv(name, origin)
    for name in ("OPENAI_BASE_URL", "OPENROUTER_BASE_URL"):
        monkeypatch.setenv(name, f"{origin}/v1")
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")


def client(name):
    return [*QUICK_PYTHON, CLIENTS / f"{name}.py"]


def node_modules():
    need("node")
    if not (folder := _NODE_MODULES):
        pytest.skip(
            "AGENTDB_TEST_NODE_MODULES does not name a folder with openai and @openai/codex"
        )
    return Path(folder)


def completion(text=None, *calls):
    """An unstreamed reply of Chat Completions. A call is a name and its arguments."""
    functions = [{"name": name, "arguments": json.dumps(given)} for name, given in calls]
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": f"call_{f['name']}", "type": "function", "function": f} for f in functions
        ]
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    usage = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
    head = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m"}
    return Raw(
        head | {"choices": [choice], "usage": usage}, 200, {"content-type": "application/json"}
    )


_NODE_MODULES = os.environ.get("AGENTDB_TEST_NODE_MODULES")  # before each test hides it


def git(*words, cwd=None):
    who = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    return subprocess.check_output(["git", *who, *words], cwd=cwd, text=True)


def make_repository(files):
    for name, content in files.items():
        write(name, content)
    git("init", "--quiet")
    git("add", "--all")
    git("commit", "--quiet", "--message", "Begin")


def files_in(folder):
    """With their bytes and modes, but for the file itself."""
    found = (p for p in Path(folder).rglob("*") if ".agentdb" not in p.parts and not p.is_dir())
    return {
        str(p.relative_to(folder)): (
            p.readlink() if p.is_symlink() else p.read_bytes(),
            p.lstat().st_mode,
        )
        for p in found
    }


def run_command(*arguments, code=0, **options):
    """Unlike `cli`, it lets the program print a traceback."""
    command = [COMMAND, *map(str, arguments)]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done
