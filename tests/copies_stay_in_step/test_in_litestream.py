import subprocess
import time

import pytest
from support import cli, cli_json, configure
from support.programs import run_or_skip, version_in


def test_a_copy_restored_from_a_live_replica_verifies_and_replays(tmp_path):
    version = run_or_skip(["litestream", "version"], "tell its version").strip()
    if version_in(version) != (0, 5):  # its commands and its replicas change between versions
        pytest.skip(f"litestream is {version}, not 0.5")
    configure()
    cli("run", "Before")
    replica = f"file://{tmp_path}/replica"
    with subprocess.Popen(["litestream", "replicate", ".agentdb/agent.db", replica]) as process:
        try:
            head = [cli_json("run", f"During {n}") for n in range(2)][-1]["head"]
            for attempt in range(60):
                time.sleep(0.5)
                copy = f"restored-{attempt}.db"
                restored = subprocess.run(["litestream", "restore", "-o", copy, replica])
                if not restored.returncode and cli_json("verify", "--db", copy)["head"] == head:
                    break
        finally:
            process.terminate()
    assert cli_json("verify", "--db", copy, "--head", head)["valid"]
    assert "3 identical" in cli("replay", "--all", "--db", copy).stdout
