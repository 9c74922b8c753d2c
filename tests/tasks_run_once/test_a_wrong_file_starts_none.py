"""`batch` tells a file with bad lines from a file that is something else."""

import pytest
from support import cli, cli_json, configure, write

from agentdb.base import parsing
from agentdb.batch.tasks import read_tasks
from agentdb.errors import UsageError

TASK = '{"task": "One"}\n'


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("not JSON", "not JSON lines: 1,000 of its first 1,001 lines cannot be read. The first is"),
        ('{"prompt": "One"}', "no file of tasks: 1,000 of its first 1,001 lines are invalid"),
    ],
)
def test_the_wrong_file_is_refused_before_anything_runs(server, line, said):
    configure(server.entry())
    done = cli("batch", write("t.jsonl", TASK + f"{line}\n" * 50_000), code=2)
    assert said in done.stderr and len(done.stderr.splitlines()) < 5
    assert server.seen == []


def test_the_rest_of_the_wrong_file_is_not_read(db, monkeypatch):
    parsed, parse = [], parsing._parsed
    monkeypatch.setattr(parsing, "_parsed", lambda *line: parsed.append(line) or parse(*line))
    with pytest.raises(UsageError, match="line 1: it is not valid JSON"):
        read_tasks(db._host, write("t.jsonl", "not JSON\n" * 50_000), "batch")
    assert len(parsed) == 1000


def test_thousands_of_bad_lines_among_good_ones_stop_none(db):
    tasks, invalid = read_tasks(db._host, write("t.jsonl", f"{TASK}oops\n{{}}\n" * 2000), "batch")
    assert (len(tasks), len(invalid)) == (2000, 4000)


def test_a_task_after_hundreds_of_bad_lines_runs(server):
    configure(server.entry())
    server.script("Done.")
    result = cli_json("batch", write("t.jsonl", "oops\n" * 999 + TASK), code=1)
    assert (result["completed"], result["invalid"]) == (1, 999)
