"""The `ollama` fixture: a real Ollama server, on a port of its own, with real models.

`granite` calls tools, `granite-no-tools` is the same model behind a template that has none, and
`minilm` embeds. Granite is weak, so judge protocol and accounting by it, and never wording.
"""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import huggingface_hub
import pytest

from support import write
from support.programs import need, run_or_skip, version_in
from support.server import free_port

# Threads that spin while they wait for each other crawl on cores that other tests are using.
ONE_THREAD = "PARAMETER num_thread 1\n"
# Ollama's OpenAI formats put a temperature of 1 over the model's own, so top_k must pin it too.
PARAMETERS = f"PARAMETER temperature 0\nPARAMETER top_k 1\n{ONE_THREAD}"


class Ollama:
    def __init__(self, home):
        self.home, self.origin = home, f"http://127.0.0.1:{free_port()}"
        self._process = None
        self._env = {k: v for k, v in os.environ.items() if not k.startswith("OLLAMA_")} | {
            "HOME": str(home),
            "OLLAMA_HOST": self.origin,
            "OLLAMA_MODELS": str(home / "models"),
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": "4096",  # else it depends on the machine's GPU
            "OLLAMA_FLASH_ATTENTION": "0",  # on a CPU it reads a prompt at half the speed
        }

    def entry(self, **fields):
        """A provider for the config."""
        url = f"{self.origin}/v1"
        return {"name": "custom-local", "model": "granite", "baseUrl": url, **fields}

    def start(self):
        if self._process:
            return
        log = self.home / "log"
        with log.open("w") as output:
            self._process = subprocess.Popen(
                ["ollama", "serve"], env=self._env, stdout=output, stderr=output
            )
        deadline = time.monotonic() + 60
        while not self.version():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.skip(f"ollama cannot serve: {log.read_text()[-300:].strip()}")
            time.sleep(0.1)

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()
            self._process = None

    def version(self):
        """None unless the server answers."""
        try:
            return httpx.get(f"{self.origin}/api/version", trust_env=False).json()["version"]
        except httpx.TransportError:
            return None

    def create(self, name, modelfile):
        path = write(self.home / "Modelfile", modelfile)
        run_or_skip(["ollama", "create", name, "-f", path], f"import {name}", env=self._env)


@pytest.fixture(scope="session")
def ollama_with_models():
    need("ollama")
    with tempfile.TemporaryDirectory() as home:  # not pytest's, which would keep the weights
        server = Ollama(Path(home))
        run_or_skip(["ollama", "--help"], "start", env=server._env)
        try:
            server.start()
            if version_in(version := server.version()) < (0, 24):
                pytest.skip(f"ollama {version} is older than 0.24")
            add_granite(server)
            add_minilm(server)
            yield server
        finally:
            server.stop()


@pytest.fixture
def ollama(ollama_with_models):
    """The running server. A test may stop it; the next one gets it back."""
    ollama_with_models.start()
    return ollama_with_models


def add_granite(server):
    from support import granite  # slow to import, and every run of pytest loads this file

    file = server.home / "granite.gguf"
    granite.convert(download(granite.REPOSITORY), file)
    server.create("granite", f'FROM {file}\nTEMPLATE """{granite.TEMPLATE}"""\n{PARAMETERS}')
    server.create(
        "granite-no-tools", f'FROM granite\nTEMPLATE """{granite.TEMPLATE_WITHOUT_TOOLS}"""\n'
    )
    # An install may lack the libraries that run a model, or the machine the memory.
    loaded = httpx.post(
        f"{server.origin}/api/generate", json={"model": "granite"}, trust_env=False, timeout=300
    )
    if loaded.is_error:
        pytest.skip(f"ollama cannot load granite: {loaded.text}")


def add_minilm(server):
    """Ollama follows no link and reads no subfolder, so the pooling goes into the main config."""
    folder = server.home / "minilm"
    shutil.copytree(download("sentence-transformers/all-MiniLM-L6-v2"), folder)
    config, modules = folder / "config.json", folder / "modules.json"
    pooling = folder / "1_Pooling" / "config.json"
    write(config, json.dumps(json.loads(config.read_text()) | json.loads(pooling.read_text())))
    write(modules, modules.read_text().replace("1_Pooling", "."))
    shutil.rmtree(pooling.parent)
    server.create("minilm", f"FROM {folder}\n{ONE_THREAD}")


def download(repository):
    files = ["*.json", "*.txt", "model.safetensors"]
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=files))
    except Exception as error:  # the hub's client passes on those of whichever HTTP library it has
        pytest.skip(f"{repository} cannot be downloaded: {error}")
    if not (folder / "model.safetensors").exists():  # offline, it returns what the cache holds
        pytest.skip(f"{repository} cannot be downloaded, and the cache lacks its weights")
    return folder
