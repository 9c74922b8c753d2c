"""Optional dependencies, and the exact command that installs a missing one."""

import json
import sys
from importlib.util import find_spec

from agentdb.errors import MissingExtraError

_MODULES = {
    "pdf": ("pypdf",),
    "office": ("lxml", "openpyxl"),
    "qdrant": ("qdrant_client",),
    "otel": ("opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http"),
    "sentry": ("sentry_sdk",),
    "mcp": ("mcp",),
    "langgraph": ("langgraph.checkpoint.base", "langgraph.types"),
    "dask": ("distributed",),
    "postgres": ("psycopg",),
}


def require_extra(extra: str) -> None:
    try:
        if all(map(find_spec, _MODULES[extra])):
            return
    except ImportError:  # a parent package is missing
        pass
    raise MissingExtraError(f'This needs the "{extra}" extra. Install it with: {_command(extra)}')


def _command(extra: str) -> str:
    """From where agentdb itself came: its name on the package index is not ours."""
    import shlex
    from importlib.metadata import distribution
    from urllib.parse import unquote, urlsplit

    origin = json.loads(distribution("agentdb-runtime").read_text("direct_url.json") or "{}")
    url = origin.get("url", "file:///path/to/agentdb")
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    wanted = [f"agentdb-runtime[{extra}] @ {url}"]
    if origin.get("dir_info", {}).get("editable"):
        wanted = ["--editable", f"{unquote(urlsplit(url).path)}[{extra}]"]
    return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
