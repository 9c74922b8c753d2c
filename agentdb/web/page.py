"""Put the page together as one file that loads nothing else."""

import base64
import hashlib
import re
from contextlib import suppress
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from string import Template

import msgspec

from agentdb.base.records import Json, as_json
from agentdb.database import AgentDB, core_of
from agentdb.errors import UsageError
from agentdb.observe.copies import write_copy
from agentdb.web import run_routes
from agentdb.web.markdown_tree import markdown_tree
from agentdb.web.request import ApiCall

_STATIC = Path(__file__).with_name("static")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+)\.js";\n', re.MULTILINE)


def render_page(data: Json) -> str:
    """The policy lets only our own script and style run, whatever text `data` holds."""
    script = _one_script()
    style = "".join(path.read_text("utf-8") for path in sorted(_STATIC.glob("*.css")))
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    )
    embedded = msgspec.json.encode(data).decode().replace("<", "\\u003c")
    page = Template((_STATIC / "page.html").read_text("utf-8"))
    return page.substitute(policy=policy, style=style, script=script, data=embedded)


def write_run_page(db: AgentDB, run: str, path: Path) -> None:
    """Each message is stored once, so the page grows as the run does and not as its prompts do."""
    view = run_routes.run(ApiCall(db, {"id": run}))
    messages: dict[bytes, int] = {}
    prompts = {}
    for tree in run_routes.trees_in(view["trace"]):
        for step in (event["step"] for event in tree["events"] if event["kind"] == "model"):
            with suppress(UsageError):  # its text was removed, or the call was abandoned
                prompt = run_routes.prompt(ApiCall(db, {"id": tree["run_id"], "step": str(step)}))
                encoded = map(msgspec.json.encode, prompt["messages"])
                prompt["messages"] = [messages.setdefault(m, len(messages)) for m in encoded]
                prompts[f"{tree['run_id']}:{step}"] = prompt
    # Markdown cuts a text into pieces, in which today's rules might not know a secret.
    redactor = core_of(db).host.redactor
    view["answer"] = markdown_tree(redactor.text(view["run"]["answer"] or ""))
    for tree in run_routes.trees_in(view["trace"]):
        for event in (event for event in tree["events"] if event["turn"]):
            message = (event["body"]["output"].get("reply") or {}).get("message", {})
            event["turn"]["markdown"] = markdown_tree(redactor.text(message.get("text", "")))
    shared = {"run": view, "prompts": prompts, "messages": list(map(msgspec.json.decode, messages))}
    write_copy(core_of(db), path, render_page({"shared": redactor.export(as_json(shared))}))


@cache
def _one_script() -> str:
    """The modules, each after those that it imports. They share one scope, so names are unique."""
    texts = {path.stem: path.read_text("utf-8") for path in sorted(_STATIC.glob("*.js"))}
    order = TopologicalSorter({name: _IMPORT.findall(text) for name, text in texts.items()})
    joined = "".join(_IMPORT.sub("", texts[name]) for name in order.static_order())
    return re.sub(r"^export ", "", joined, flags=re.MULTILINE)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
