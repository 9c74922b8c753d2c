"""What differs by itself between two runs of a program: folders, the platform and the date."""

import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from agentdb.journal import Journal
from agentdb.journal.kinds.files import Surroundings, SurroundingsEntry
from agentdb.runs.record import RunRecord, lineage_of
from agentdb.workspace.git import GIT_FAULTS, git, repository_around

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]{0,6}"
_DAY, _CLOCK = r"\d\d?(?:st|nd|rd|th)?", r"\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_DATE = re.compile(
    r"(?<!\d)((?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]{0,6},? )?"
    rf"(?:20\d\d[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]20\d\d|{_MONTH} +{_DAY},? 20\d\d"
    rf"|{_MONTH} +{_DAY} {_CLOCK} \w+ 20\d\d|(?:{_DAY} )?{_MONTH},? 20\d\d)(?:[T ]{_CLOCK})?)(?!\d)"
)
_SIGNED = ("thinking", "thinking_delta", "reasoning.text")
_SHORTEST = 4  # a shorter name would turn up by chance


def surroundings_of(project: Path, env: Mapping[str, str]) -> Surroundings:
    """Of a program that gets `env` over this process's variables."""
    system, home = platform.uname(), env.get("HOME") or str(Path.home())
    folders = {"project": str(project), "home": home}
    folders |= {"repository": str(top)} if (top := repository_around(project)) else {}
    folders["temporary"] = env.get("TMPDIR") or tempfile.gettempdir()
    names = {name: getattr(system, name) for name in ("system", "release", "version", "machine")}
    libc = "".join(platform.libc_ver()) if sys.platform == "linux" else ""
    names |= {"python": sys.platform, "libc": libc, "shell": os.environ.get("SHELL", "")}
    offset = datetime.now().astimezone().utcoffset() or timedelta()
    return Surroundings(folders, names, int(offset.total_seconds()))


def with_commit(surroundings: Surroundings) -> Surroundings:
    project = Path(surroundings.folders.get("repository") or surroundings.folders["project"])
    with suppress(*GIT_FAULTS):
        commit, branch = git(project, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
        named, remotes = None if branch == "HEAD" else branch, tuple(git(project, "remote"))
        return replace(surroundings, commit=commit, branch=named, remotes=remotes)
    return surroundings


def recorded_surroundings(journal: Journal, run_id: str) -> list[Surroundings]:
    """Of each start of the program that led to this run, the earliest first."""
    runs = reversed(lineage_of(journal, run_id))
    entries = [e for run in runs for e in journal.of_run(str(run.id), SurroundingsEntry)]
    found = (journal.vaults.new(entry.seals).restored(entry.body) for entry in entries)
    return [body for body in found if isinstance(body, Surroundings)]


class Translation:
    """Between the surroundings of a record and today's."""

    def __init__(self, record: RunRecord, then: Sequence[Surroundings], now: Surroundings) -> None:
        neutral, moved = dict[str, str](), dict[str, str]()
        for each in (*then, now):
            neutral |= {value: f"<{name}>" for name, value in each.platform.items()}
            for name, folder in reversed(each.folders.items()):
                today = _spellings(now.folders.get(name, folder))
                neutral |= dict.fromkeys(_spellings(folder), f"<{name}>")
                if name != "temporary":  # a model that says /tmp does not mean the program's
                    moved |= dict(zip(_spellings(folder), today, strict=True))
        self.neutral = replacing(neutral)
        self._moved = replacing(moved) if any(a != b for a, b in moved.items()) else None
        offsets = {timedelta(seconds=each.utc_offset) for each in (*then, now)} | {timedelta()}
        times = {datetime.fromisoformat(step.recorded_at[:16]) for step in record.steps}
        self._days = {(time + offset).date() for time in times for offset in offsets}

    def as_today(self, value: Any) -> Any:
        """With today's folders, but not in reasoning, whose signature would no longer fit."""
        if self._moved is None:
            return value
        if isinstance(value, dict):
            if value.get("type") in _SIGNED:
                return value
            return {self.as_today(name): self.as_today(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.as_today, value))
        if isinstance(value, Struct):
            return replace(value, **{n: self.as_today(v) for n, v in asdict(value).items()})
        return self._moved(value) if isinstance(value, str) else value

    def as_on_that_day(self, now: str, recorded: str) -> str:
        """`now` with the recorded date, in each place where the record has the date of its run."""
        old, new = _DATE.split(recorded), _DATE.split(now)
        for place in range(1, len(new), 2) if len(old) == len(new) else ():
            if any(_is_on(old[place], day) for day in self._days):
                new[place] = old[place]
        return "".join(new)


def replacing(changes: Mapping[str, str]) -> Callable[[str], str]:
    """Replaces whole names and paths, and the start of longer paths."""
    olds = sorted((old for old in changes if len(old) >= _SHORTEST), key=len, reverse=True)
    ends = (r"(?!\w)" if "/" not in old else r"(?![\w-]|\.\w)" for old in olds)
    found = re.compile("|".join(re.escape(old) + end for old, end in zip(olds, ends, strict=True)))

    def swap(match: re.Match[str]) -> str:
        before = match.string[max(match.start() - 2, 0) : match.start()]
        is_inside = before[-1:].isalnum() and before[:1] != "\\" and match[0][:2] != "/-"
        return match[0] if is_inside else changes[match[0]]

    return lambda text: found.sub(swap, text) if any(old in text for old in olds) else text


def _spellings(folder: str) -> Iterable[str]:
    """As a name, as some programs keep a project's state under; inside JSON; and as it is."""
    return "/" + re.sub(r"[^A-Za-z0-9]", "-", folder), folder.replace("\\", "\\\\"), folder


def _is_on(written: str, day: date) -> bool:
    numbers = sorted(map(int, re.findall(r"\d+", re.sub(_CLOCK, "", written))))
    if not (month := re.search(_MONTH, written)):
        return numbers == sorted((day.day, day.month, day.year))
    is_that_month = _MONTHS.index(month[0][:3].lower()) + 1 == day.month
    return is_that_month and numbers in ([day.year], [day.day, day.year])
