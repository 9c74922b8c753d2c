"""chat: a conversation at the terminal, in which each message is a run."""

import re
import shlex
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from agentdb.cli.common import App, command
from agentdb.cli.files import undo_if_agreed
from agentdb.cli.options import EXIT_CODES, only_set, run_options, setting_options
from agentdb.cli.output import dollars, err, print_json
from agentdb.cli.reporting import present
from agentdb.errors import UsageError

if TYPE_CHECKING:
    from agentdb.database import AgentDB
    from agentdb.runs.result import RunResult

_COMMANDS = {
    "/model": "NAME: use that model from here on. Alone, it says which is in use",
    "/provider": "NAME: use that provider from here on",
    "/grant": "TOOL: allow that tool, or TOOL:SCOPE, from here on",
    "/undo": "put back the files of the last turn that changed some",
    "/new": "start another conversation",
    "/cost": "what this chat has used",
    "/help": "this list",
    "/exit": "end the chat, as Ctrl-D does",
}
_KEYS = "Up recalls a message. Alt-Enter starts a new line. Ctrl-C stops the turn that is running."
_A_COMMAND = re.compile(r"(/[a-z]+)(?: +(.*))?")
_RECALLED = 200


@command()
@click.argument("agent", required=False)
@setting_options
@run_options
def chat(app: App, agent: str | None, no_memory: bool, **given: Any) -> int:
    """Talk with an agent. Each message is a run; /help lists the commands.

    \b
      agentdb chat --source docs --conversation onboarding
    """
    talk = _Chat(app, app.write(), {"agent": agent or "researcher", "memory": not no_memory}, given)
    is_person = sys.stdin.isatty() and sys.stderr.isatty()
    read = _editor(talk.db) if is_person else _line_reader(app.host.config.limits.text_bytes)
    while (message := read().strip()) not in ("/exit", "/quit"):
        try:
            talk.take(message, is_person=is_person)
        except UsageError as error:
            if not is_person:
                raise
            err(f"Error: {app.host.redactor.text(str(error))}")
    if app.json:
        print_json(talk.results)
    return EXIT_CODES[talk.results[-1].status] if talk.results else 0


class _Chat:
    def __init__(
        self, app: App, db: "AgentDB", fixed: dict[str, Any], given: dict[str, Any]
    ) -> None:
        from agentdb.host.options import Grants
        from agentdb.tools.gate import check_grant

        self.db = db
        self.results: list[RunResult] = []
        self._undone: set[str] = set()
        self._app = app
        self._given = given
        for grant in given["grants"]:
            check_grant(grant)
        self._grants = Grants(given["grants"])  # so that "always" outlasts its turn
        self._fixed: dict[str, Any] = fixed | {"grants": self._grants}
        self._begin(given["conversation"])

    def take(self, message: str, *, is_person: bool) -> None:
        from agentdb.runs.result import Interrupted

        if (typed := _A_COMMAND.fullmatch(message)) and (is_person or typed[1] in _COMMANDS):
            self._obey(typed[1], typed[2])
            return
        if not message:
            return
        try:
            result = self.db.run(message, **only_set(self._given) | self._fixed)
        except KeyboardInterrupt as interrupt:
            if not is_person:
                raise
            if not isinstance(interrupt, Interrupted):
                err("Interrupted.")
                return
            result = interrupt.result
        self.results.append(result)
        present(self._app, self.db, result, self._given)

    def _begin(self, conversation: str | None) -> None:
        from agentdb.base.records import new_id

        self._given["conversation"] = conversation = conversation or f"chat-{new_id()[:8]}"
        err(f"To come back to this chat, add --conversation {shlex.quote(conversation)}")

    def _obey(self, name: str, value: str | None) -> None:
        from agentdb.base.records import sum_costs
        from agentdb.tools.gate import check_grant

        if name in ("/model", "/provider"):
            self._choose({"model": None, name[1:]: value} if value else {})
        elif name == "/grant" and value:
            check_grant(value)
            self._grants.grant(value)
            err(f"Granted {value}.")
        elif name == "/undo":
            runs = (run.id for run in reversed(self.results) if run.id not in self._undone)
            if run := next(filter(self.db.changes, runs), None):
                undo_if_agreed(self._app, self.db, run, is_agreed=True)
                self._undone.add(run)
            else:
                err("There is nothing to undo.")
        elif name == "/new":
            self._begin(None)
        elif name == "/cost":
            tokens = sum(run.input_tokens + run.output_tokens for run in self.results)
            cost = sum_costs(run.cost_usd for run in self.results)
            is_estimated = any(run.estimated_cost_usd for run in self.results)
            err(f"{tokens:,} tokens, {dollars(cost, is_estimated=is_estimated)}")
        else:
            lead = [] if name in _COMMANDS else [f"{name} is no command, so nothing was sent."]
            err("\n".join([*lead, *(f"{n:<10} {what}" for n, what in _COMMANDS.items()), _KEYS]))

    def _choose(self, changes: dict[str, str | None]) -> None:
        from agentdb.providers.choice import choose_routes

        chosen = self._given | changes
        route = choose_routes(self._app.host, chosen["provider"], chosen["model"])[0]
        self._given = chosen
        err(f"The model is {route.model}, of {route.provider}.")


def _line_reader(limit: int) -> Callable[[], str]:
    return lambda: sys.stdin.readline(limit + 2) or "/exit"


def _editor(db: "AgentDB") -> Callable[[], str]:
    """Its history is the file's tasks. One of its own would keep what `forget` has erased."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.history import InMemoryHistory
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    runs = (run for run in db.runs(limit=_RECALLED) if run["user"] == db.user)
    tasks = [run["task"] for run in runs if run["task"] and not run["parent_run"]]
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        history=InMemoryHistory(tasks[::-1]),
        key_bindings=keys,
        completer=WordCompleter(list(_COMMANDS), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )

    def read() -> str:
        try:
            return session.prompt()
        except KeyboardInterrupt:
            return ""
        except EOFError:
            return "/exit"

    return read


COMMANDS = [chat]
