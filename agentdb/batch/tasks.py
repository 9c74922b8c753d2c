"""A batch's tasks, and what has become of each."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from agentdb.base.parsing import Line, mostly_bad, read_lines
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.journal.users import accept_user
from agentdb.runs.result import RunResult

Tasks = str | os.PathLike[str] | Iterable[str | Mapping[str, Any]]  # a file, or its lines

_MEANS_A_USER = re.compile(r"user[ _.-]?(id|name)?", re.IGNORECASE)


class Task(msgspec.Struct, frozen=True):
    line: int
    id: str | None
    agent: str | None
    text: str
    key: str  # the same wherever the line stands in its file
    mark: str | None  # of its id alone, so it may outlive an erasure
    user: str | None = None


class Outcome(msgspec.Struct, frozen=True):
    line: int
    id: str | None
    status: str  # completed, failed, paused, invalid, waiting or erased
    run_id: str | None = None
    answer: str | None = None
    error: str | None = None
    cost_usd: float | None = None
    earlier: bool = False  # an earlier command completed it


def outcome_of(task: Task, run: RunResult, **more: Any) -> Outcome:
    problem = run.error or run.pause_message
    return Outcome(
        task.line, task.id, run.status, run.id, run.answer, problem, run.cost_usd, **more
    )


def read_tasks(
    host: Host, given: Tasks, batch: str, user: str | None = None
) -> tuple[list[Task], list[Outcome]]:
    """The good lines, and why each other one is invalid. With `user`, all are that user's."""
    path = given if isinstance(given, str | os.PathLike) else "The list"
    tasks: list[Task] = []
    invalid: list[Outcome] = []
    seen: Counter[tuple[str | None, ...]] = Counter()
    ids: dict[tuple[str | None, str], int] = {}
    for number, value, problem in _lines(host, given):
        try:
            fields = _fields(host, value, problem)
            id = fields[0]
            owner = _user_of(value, user)
            if id is not None and ids.setdefault((owner, id), number) != number:
                raise UsageError(f'Line {ids[owner, id]} has the id "{id}" already.')
        except UsageError as error:
            invalid.append(Outcome(number, None, "invalid", error=str(error)))
            if mostly_bad(len(tasks), len(invalid)):
                raise UsageError(
                    f"{path} is no file of tasks: {len(invalid):,} of its first {number:,} lines "
                    f"are invalid, so nothing was run. Line {invalid[0].line}: {invalid[0].error}"
                ) from None
            continue
        seen[owner, *fields] += 1  # a task that is given twice is run twice
        place = batch if owner is None else (batch, owner)
        stored = [field and host.redactor.text(field) for field in fields]
        line = msgspec.json.encode((place, stored, seen[owner, *fields]))
        mark = id and host.redactor.fingerprint(repr((place, stored[0])))
        tasks.append(Task(number, *fields, hashlib.sha256(line).hexdigest()[:32], mark, owner))
        for name in sorted(value.keys() - {"task", "id", "agent", "user"}):
            host.notice_once(f'{path}: the key "{name[:80]}" is ignored.')
    if not tasks and not invalid:
        raise UsageError(f"{path} holds no task.")
    return tasks, invalid


def _lines(host: Host, given: Tasks) -> Iterator[Line]:
    if not isinstance(given, str | os.PathLike):
        for number, task in enumerate([given] if isinstance(given, Mapping) else given, 1):
            fields = dict(task) if isinstance(task, Mapping) else {"task": task}
            yield Line(number, fields, None)
        return
    path = Path(given)
    try:
        yield from read_lines(path, host.config.limits.file_bytes)
    except (OSError, UsageError) as error:
        raise UsageError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def _user_of(line: dict[str, Any], given: str | None) -> str | None:
    if (named := line.get("user")) is None:
        if given is None and (key := next(filter(_MEANS_A_USER.fullmatch, line), None)):
            raise UsageError(
                f'The line has "{key}", but names no user, so it would run as shared. Give the '
                'name as "user", or leave the key out.'
            )
        return given
    name = accept_user(str(named) if type(named) is int else named)
    if given not in (None, name):
        raise UsageError("The line names another user than --user does.")
    return name


def _fields(host: Host, value: Any, problem: str | None) -> tuple[str | None, str | None, str]:
    if problem or not isinstance(value, dict) or "task" not in value:
        why = problem or 'it is not an object with "task"'
        raise UsageError(f"The line cannot be used: {why}.")
    id, agent = value.get("id"), value.get("agent") or None
    if not (isinstance(id, str | int | float | None) and isinstance(agent, str | None)):
        raise UsageError('"id" and "agent" must be text.')
    id = None if id in (None, "") else host.accept_text(str(id), "id")
    return id, agent and agent.strip(), host.accept_text(value["task"], "task")
