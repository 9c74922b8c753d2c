"""Set a project up."""

import json
from pathlib import Path

import msgspec

from agentdb.base.files import decode_text
from agentdb.errors import UsageError
from agentdb.host import Host
from agentdb.host.settings import Ceilings
from agentdb.providers.vendors import VENDORS

_IGNORED = (".env", ".agentdb/*.db", ".agentdb/*.db-*")
_COMMENT = (
    'With no "providers", the first vendor whose key is in the environment or .env is used, and '
    'else "local". An entry looks like {"name": "anthropic", "model": "claude-sonnet-5"}.'
)


def initialise(host: Host, config: Path | None, database: Path, provider: str | None) -> list[Path]:
    """Returns the files that it wrote. It overwrites nothing."""
    if provider and provider not in VENDORS:
        raise UsageError(f'Unknown provider "{provider}". Use {", ".join(VENDORS)}.')
    entry = {"name": provider, "model": VENDORS[provider].default_model} if provider else None
    if entry and provider == "custom-local":
        entry["baseUrl"] = "http://127.0.0.1:8080/v1"
    settings = {
        "_comment": _COMMENT,
        "providers": [entry] if entry else [],
        "budget": msgspec.to_builtins(Ceilings()),
    }
    config = config or host.config_path or host.root / ".agentdb" / "config.json"
    ignore, wanted = host.root / ".gitignore", list(_IGNORED)
    if database.absolute().is_relative_to(host.root) and not database.match(_IGNORED[1]):
        name = database.absolute().relative_to(host.root).as_posix()
        wanted += [f"/{name}", f"/{name}-*"]
    written = []
    try:
        (host.root / ".agentdb").mkdir(exist_ok=True)
        if not config.exists():
            config.parent.mkdir(parents=True, exist_ok=True)
            config.write_text(json.dumps(settings, indent=2) + "\n")
            written.append(config)
        present = (decode_text(ignore.read_bytes()) or "") if ignore.exists() else ""
        if missing := [line for line in wanted if line not in present.split("\n")]:
            with ignore.open("a") as file:
                file.write("\n" * (present[-1:] not in ("", "\n")) + "\n".join(missing) + "\n")
            written.append(ignore)
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error
    return written
