"""The commands that work on a project or on several files, and so are no methods of `AgentDB`.

`path`, `config` and `listener` are those of `agentdb.open`.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from agentdb.base.files import decode_text
from agentdb.errors import UsageError
from agentdb.host import ConfigSource, Host
from agentdb.host.extras import require_extra
from agentdb.host.listener import Listener
from agentdb.providers.vendors import VENDORS

if TYPE_CHECKING:
    from mcp.server.mcpserver import MCPServer

    from agentdb.agents.registry import AgentMatch, FolderAgent
    from agentdb.database import AgentDB, PathLike
    from agentdb.integrations.mirrored import Mirrored
    from agentdb.observe.checks import Check, Health
    from agentdb.web.server import Viewer

__all__ = [
    "agents",
    "check",
    "detect",
    "health",
    "init",
    "mcp_server",
    "mirror",
    "ui",
    "write_page",
]

_IGNORED = (".env", ".agentdb/*.db", ".agentdb/*.db-*")
_COMMENT = (
    'With no "providers", the first vendor whose key is in the environment or .env is used, and '
    'else "local". An entry looks like {"name": "anthropic", "model": "claude-sonnet-5"}.'
)


def init(
    path: PathLike | None = None, *, config: PathLike | None = None, provider: str | None = None
) -> list[Path]:
    """Write a starting config, and keep .env and the file out of git. It overwrites nothing."""
    host = Host(config)
    database = _file_of(host, path)
    if provider and provider not in VENDORS:
        raise UsageError(f'Unknown provider "{provider}". Use {", ".join(VENDORS)}.')
    entry = {"name": provider, "model": VENDORS[provider].default_model} if provider else None
    if entry and provider == "custom-local":
        entry["baseUrl"] = "http://127.0.0.1:8080/v1"
    settings = {
        "_comment": _COMMENT,
        "providers": [entry] if entry else [],
    }
    file = host.config_path or host.root / ".agentdb" / "config.json"
    ignore, wanted = host.root / ".gitignore", list(_IGNORED)
    if database.absolute().is_relative_to(host.root) and not database.match(_IGNORED[1]):
        name = database.absolute().relative_to(host.root).as_posix()
        wanted += [f"/{name}", f"/{name}-*"]
    written = []
    try:
        (host.root / ".agentdb").mkdir(exist_ok=True)
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(settings, indent=2) + "\n")
            written.append(file)
        present = (decode_text(ignore.read_bytes()) or "") if ignore.exists() else ""
        if missing := [line for line in wanted if line not in present.split("\n")]:
            with ignore.open("a") as lines:
                lead = "" if present[-1:] in ("", "\n") else "\n"
                lines.write(lead + "\n".join(missing) + "\n")
            written.append(ignore)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error
    return written


def check(
    path: PathLike | None = None,
    *,
    config: ConfigSource = None,
    listener: Listener | None = None,
    online: bool = False,
) -> list[Check]:
    """Check the config, the keys, the models and the file. `online` also asks each provider."""
    from agentdb.observe.checks import check_project

    host = Host(config, listener)
    return check_project(host, _file_of(host, path), online=online)


def health(
    path: PathLike | None = None,
    *,
    config: ConfigSource = None,
    listener: Listener | None = None,
    online: bool = False,
) -> Health:
    """`check`, with the disk and the providers' circuits, and one verdict for a monitor."""
    from agentdb.observe.checks import check_health

    host = Host(config, listener)
    return check_health(host, _file_of(host, path), online=online)


def agents(*, listener: Listener | None = None) -> list[FolderAgent]:
    """Those that are folders, each as an `Agent`."""
    from agentdb.agents.registry import all_agents

    return all_agents(Host(None, listener))


def detect(
    task: str, stage: str | None = None, *, listener: Listener | None = None
) -> list[AgentMatch]:
    """How each of `agents` scores for a task, best first."""
    from agentdb.agents.registry import rank_agents

    return rank_agents(agents(listener=listener), task, stage, Host().root)


def mirror(
    url: str, *paths: PathLike, accept_rewritten: bool = False, listener: Listener | None = None
) -> list[Mirrored]:
    """Copy files' public tables into Postgres, or their chunks into Qdrant."""
    from agentdb.integrations.folder import files_in

    if url.startswith("qdrant"):
        require_extra("qdrant")
        from agentdb.integrations.qdrant import mirror as copy
    else:
        require_extra("postgres")
        from agentdb.integrations.postgres import mirror as copy

    places = list(map(Path, paths)) or [_file_of(Host(), None)]
    if missing := next((place for place in places if not place.exists()), None):
        raise UsageError(f"There is no file or folder {missing}.")
    files = [file for place in places for file in files_in(place)]
    return copy(url, files, listener or Listener(), accept_rewritten=accept_rewritten)


def ui(path: PathLike | None = None, *, config: PathLike | None = None, port: int = 0) -> Viewer:
    """The viewer, as an `http.server` with a `url`. Call its `serve_forever`."""
    from agentdb.database import AgentDB
    from agentdb.web.server import Viewer

    with AgentDB(path, config=config, readonly=True) as db:  # fail here if it cannot be read
        file = db.path
    return Viewer(file, None if config is None else Path(config), port)


def write_page(db: AgentDB, run: str, target: PathLike) -> None:
    """One run as a page of HTML that needs no server."""
    from agentdb.web.page import write_run_page

    write_run_page(db, run, Path(target))


def mcp_server(db: AgentDB) -> MCPServer:
    """A server of the MCP SDK's. Call its `run`. Over a read-only file it lacks `remember`."""
    require_extra("mcp")
    from agentdb.integrations.mcp_server import build_server

    return build_server(db)


def _file_of(host: Host, path: PathLike | None) -> Path:
    return Path(path or host.default_db).expanduser()
