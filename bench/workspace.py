"""What watching and copying a repository of 10,000 files adds to a recording and to a replay."""

import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.datasets import scifact_sentences
from bench.measure import table, target
from bench.relay import serving

_FILES, _ROUNDS = 10_000, 5
_IGNORED = [f"*.{number}x" for number in range(100)] + [f"build{number}/" for number in range(50)]
_PROGRAM = """
import os, time, urllib.request
print(time.time())
for number in range(5):
    body = b'{"model": "Short", "messages": [{"role": "user", "content": "%d"}]}' % number
    urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).read()
    open(f"part0/file{number}.py", "a").write("# edited\\n")
"""


def run(data: Path) -> None:
    with serving(data) as url:
        _fill(scifact_sentences(data)[:20_000])
        program, agentdb = (
            [sys.executable, "-c", _PROGRAM],
            Path(sys.executable).with_name("agentdb"),
        )
        sides = {
            "The program alone": program,
            "`record`": [agentdb, "record", "--", *program],
            "`replay`": [agentdb, "replay", "last", "--", *program],
        }
        rounds = [[_times(command, url) for command in sides.values()] for _ in range(_ROUNDS)]
    medians = [
        [*map(statistics.median, zip(*side, strict=True))] for side in zip(*rounds, strict=True)
    ]
    rows = [(name, *times) for name, times in zip(sides, medians, strict=True)]
    table(("", "Seconds until it starts", "Seconds in all"), rows)
    target("Seconds that recording adds", medians[1][1] - medians[0][1], most=1)
    target("Seconds until a replay starts", medians[2][0], most=2)


def _fill(sentences: list[str]) -> None:
    """Files of about 6 KB, in a repository that becomes the working folder."""
    chance = random.Random(1)
    for number in range(_FILES):
        file = Path("repository", f"part{number // 20}", f"file{number}.py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("\n".join(chance.sample(sentences, 40)))
    os.chdir("repository")
    Path(".gitignore").write_text("\n".join(_IGNORED))
    who = ("-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "gc.auto=0")
    for words in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "All"]):
        subprocess.run(["git", *who, *words], check=True)
    time.sleep(2)  # a file that has just been written is read at every look


def _times(command: list[object], url: str) -> tuple[float, float]:
    began, env = time.time(), os.environ | {"OPENAI_BASE_URL": url}
    done = subprocess.run(list(map(str, command)), env=env, check=True, capture_output=True)
    return float(done.stdout) - began, time.time() - began
