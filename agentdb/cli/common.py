"""What every command shares: its options, its file, and how it reports a failure."""

import functools
import io
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentdb.base.compat import lazy
from agentdb.cli.output import err, print_json
from agentdb.cli.terminal import Terminal
from agentdb.errors import AgentDBError, InvalidFileError, UsageError
from agentdb.host.listener import Listener

if TYPE_CHECKING:
    from agentdb.core import Core
    from agentdb.database import AgentDB
    from agentdb.host import Host
    from agentdb.integrations.folder import Folder

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
PATH = click.Path(path_type=Path, readable=False)


class _Count(click.ParamType[int]):
    """Not click's IntRange, which would print its bounds after every flag's help."""

    name = "n"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        return int(click.IntRange(1, 10**15).convert(value, param, ctx))


COUNT = _Count()
DOLLARS = click.FloatRange(min=0)

as_of_option = click.option(
    "--as-of", metavar="TIME", help="What was known then: ISO 8601, or a span such as 24h."
)
agent_option = click.option(
    "--agent", "--member", "agent", metavar="NAME", help="Only this agent's."
)
limit_option = click.option(
    "--limit", "-k", "limit", type=COUNT, default=20, metavar="N", help="At most this many (20)."
)
min_score_option = click.option(
    "--min-score", type=float, default=0, help="Leave out results under this score."
)


def top_k_option(default: int) -> Decorator:
    flags, help = ("--top-k", "--limit", "-k", "top_k"), f"How many results ({default})."
    return click.option(*flags, type=COUNT, default=default, metavar="N", help=help)


class App:
    """One invocation."""

    def __init__(
        self, db: Path | None, config: Path | None, as_json: bool, user: str | None = None
    ) -> None:
        self.user = user
        self.db_path = db
        self.config_path = config
        self.json = as_json
        self.terminal = Terminal(streams=not as_json)
        self.cleanup = ExitStack()
        self.cleanup.callback(self.terminal.close)

    @lazy
    def host(self) -> "Host":
        from agentdb.host import Host

        return Host(self.config_path, self.terminal)

    @property
    def path(self) -> Path:
        return (self.db_path or self.host.default_db).expanduser()

    def folder(self) -> "Folder":
        from agentdb.integrations.folder import Folder

        return Folder(self.path, self.config_path, self.terminal, self.user)

    def read(self) -> "AgentDB":
        return self._open(readonly=True)

    def write(self, *, create: bool = True) -> "AgentDB":
        if not (create or self.path.exists()):
            raise InvalidFileError(f"There is no database at {self.path}. Name another with --db.")
        return self._open(readonly=False)

    def core(self, db: "AgentDB") -> "Core":
        from agentdb.database import core_of

        return core_of(db)

    def show(self, value: Any, present: Callable[[], object]) -> None:
        if self.json:
            print_json(value)
        else:
            present()

    def _open(self, *, readonly: bool) -> "AgentDB":
        from agentdb.database import AgentDB

        db = AgentDB(
            self.db_path, config=self.config_path, readonly=readonly, listener=self.terminal
        )
        self.cleanup.enter_context(db)
        return db if self.user is None else db.for_user(self.user)


def command(
    name: str | None = None,
    group: click.Group | None = None,
    *,
    takes_user: bool = True,
    cls: type[click.Command] = click.Command,
) -> Callable[[Callable[..., Any]], click.Command]:
    """The function takes an `App` first, and may return an exit code."""

    def decorate(function: Callable[..., int | None]) -> click.Command:
        @functools.wraps(function)
        def invoke(
            db: Path | None, config: Path | None, as_json: bool, debug: bool, **options: Any
        ) -> None:
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, io.TextIOWrapper):
                    stream.reconfigure(
                        encoding="utf-8" if as_json else None, errors="backslashreplace"
                    )
            app = App(db, config, as_json, options.pop("as_user", None))
            try:
                with app.cleanup:
                    code = function(app, **options)
                    sys.stdout.flush()
            except (Exception, KeyboardInterrupt) as error:
                if debug:
                    raise
                code = _report(error, app)
            sys.exit(code or 0)

        made = (group.command if group else click.command)(name, cls=cls)(invoke)
        if takes_user:
            made.params.append(
                click.Option(
                    ["--user", "as_user"],
                    metavar="NAME",
                    multiple=True,
                    callback=_one_user,
                    help="Act for this user.",
                )
            )
        made.params += [
            click.Option(
                ["--db"], type=PATH, help="The file (AGENTDB_DB, else .agentdb/agent.db)."
            ),
            click.Option(["--config"], type=PATH, help="The config (.agentdb/config.json)."),
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON value."),
            click.Option(["--debug"], is_flag=True, help="Show tracebacks."),
        ]
        return made

    return decorate


def _one_user(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> str | None:
    if len(set(names)) > 1:
        raise click.BadParameter("This command acts for one user at a time.")
    return names[0] if names else None


def options(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda f, add: add(f), reversed(decorators), function)


def text_or_stdin(text: str, limit: int) -> str:
    """ "-" stands for standard input, of which no more is read than could be accepted."""
    if text != "-":
        return text
    from agentdb.base.files import decode_text

    if (decoded := decode_text(sys.stdin.buffer.read(4 * limit + 8))) is None:
        raise UsageError("Standard input is not text.")
    return decoded.strip() if len(decoded) <= limit else decoded


class _Silent(Listener):
    def notice(self, message: str) -> None:
        """The command has said it already."""


def _report(error: BaseException, app: App) -> int:
    from agentdb.host import Host

    if isinstance(error, BrokenPipeError):  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    if isinstance(error, KeyboardInterrupt | click.Abort):
        message, code = "Interrupted.", 130
    elif isinstance(error, AgentDBError):
        message, code = str(error), error.exit_code
    elif isinstance(error, OSError):
        message, code = str(error), 1
    else:
        message, code = f"{type(error).__name__}: {error}. Add --debug for a traceback.", 1
    with suppress(AgentDBError):  # without a usable config, no key has been read either
        message = Host(app.config_path, _Silent()).redactor.text(message)
    err(message if code == 130 else f"Error: {message}")
    if app.json:
        print_json({"error": message})
    return code
