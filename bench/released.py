"""Run code against this checkout or against the first release, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

RELEASE = "8d36ed8"
CHECKOUT = Path(__file__).parent.parent


def unpack_release() -> Path:
    command = ["git", "archive", "--prefix=release/", RELEASE, "agentdb", "schema.sql"]
    subprocess.run(["tar", "-x"], input=subprocess.check_output(command, cwd=CHECKOUT), check=True)
    return Path("release").resolve()


def output_of(source: Path, code: str, *arguments: object) -> bytes:
    """`code` imports agentdb from `source`, and may import this folder's modules."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(CHECKOUT)])}
    return subprocess.check_output([sys.executable, "-c", code, *map(str, arguments)], env=env)
