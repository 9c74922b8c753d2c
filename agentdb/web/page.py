"""Put the page together as one file that loads nothing else."""

import base64
import hashlib
from contextlib import suppress
from pathlib import Path
from string import Template

import msgspec

from agentdb.base.records import Json
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.export.copies import write_copy
from agentdb.web.views import prompt_view, run_view

_STATIC = Path(__file__).with_name("static")
_SCRIPTS = ("dom", "runs", "waterfall", "trends", "graphs", "memory", "audit", "main")


def render_page(data: Json) -> str:
    """The policy lets only our own script and style run, whatever text `data` holds."""
    script = "".join((_STATIC / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    style = (_STATIC / "style.css").read_text("utf-8")
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    embedded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    page = Template((_STATIC / "page.html").read_text("utf-8"))
    return page.substitute(policy=policy, style=style, script=script, data=embedded)


def write_run_page(db: AgentDB, run: str, path: Path) -> None:
    """Each message is stored once, so the page grows as the run does and not as its prompts do."""
    view = run_view(db, {"id": run})
    messages: dict[bytes, int] = {}
    prompts, trees = {}, [view["trace"]]
    for tree in trees:
        for event in tree["events"]:
            trees += event["children"]
            if event["kind"] == "model" and event["step"] is not None:
                with suppress(UsageError):  # its text was removed
                    prompt = prompt_view(db, {"id": tree["run_id"], "step": str(event["step"])})
                    encoded = map(msgspec.json.encode, prompt["messages"])
                    prompt["messages"] = [messages.setdefault(m, len(messages)) for m in encoded]
                    prompts[f"{tree['run_id']}:{event['step']}"] = prompt
    shared = {"run": view, "prompts": prompts, "messages": list(map(msgspec.json.decode, messages))}
    core = core_of(db)
    write_copy(core, path, render_page({"shared": core.host.redactor.export(shared)}))


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
