#!/usr/bin/env python3
"""Run agentdb from this checkout. On first use it makes .venv and installs the checkout there."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent
VENV = CHECKOUT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STAMP = VENV / "agentdb-installed"
OLDEST_PYTHON = (3, 11)


def install() -> None:
    wanted = hashlib.sha256(
        bytes(CHECKOUT) + (CHECKOUT / "pyproject.toml").read_bytes()
    ).hexdigest()
    if PYTHON.exists() and STAMP.exists() and STAMP.read_text() == wanted:
        return
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("agentdb needs Python 3.11 or later.")
    print(f"First use: installing agentdb into {VENV}. This takes a minute.", file=sys.stderr)
    steps = [[str(PYTHON), "-m", "pip", "install", "--quiet", "--editable", str(CHECKOUT)]]
    if not (PYTHON.exists() and PYTHON.with_stem("pip").exists()):
        steps.insert(0, [sys.executable, "-m", "venv", str(VENV)])
    for step in steps:
        # Standard input and output belong to the command that follows.
        done = subprocess.run(step, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{done.stdout}{done.stderr}\nSet-up failed at: {' '.join(step)}")
    STAMP.write_text(wanted)


if __name__ == "__main__":
    install()
    # -P: a folder named agentdb in the current one must not stand in for the package.
    command = [str(PYTHON), "-P", "-m", "agentdb", *sys.argv[1:]]
    if os.name == "nt":  # there, execv returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(PYTHON, command)
