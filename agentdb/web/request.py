"""What a route is given: the open file, the URL's parameters, and what outlasts a request."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from agentdb.base.times import parse_time
from agentdb.core import Core
from agentdb.custody.attached_texts import AttachedTexts
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.journal import Journal
from agentdb.observe.status import Tallies


@dataclass(frozen=True)
class ApiCall:
    db: AgentDB
    query: Mapping[str, str]
    tallies: Tallies = field(default_factory=Tallies)
    attached: AttachedTexts = field(default_factory=AttachedTexts)
    is_abandoned: Callable[[], bool] = lambda: False  # the browser no longer waits for it

    @property
    def core(self) -> Core:
        return core_of(self.db)

    @property
    def journal(self) -> Journal:
        return self.core.journal

    def required(self, name: str) -> str:
        if name not in self.query:
            raise UsageError(f'The address lacks "{name}". Follow a link, or add it.')
        return self.query[name]

    def number(self, name: str) -> int | None:
        text = self.query.get(name)
        if text is not None and not (text.isdecimal() and len(text) < 18):
            raise UsageError(f'"{name}" must be a number.')
        return None if text is None else int(text)

    def time(self, name: str) -> str | None:
        text = self.query.get(name)
        return parse_time(text, self.journal.clock()) if text else None
