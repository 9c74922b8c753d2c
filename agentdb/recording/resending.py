"""Fork a program's run without the program: send one of its requests again, from the file alone."""

import base64
from contextlib import closing, suppress
from typing import Any

import httpx

from agentdb.base.cancel import Cancel
from agentdb.base.http import ConnectionPool
from agentdb.base.records import Json
from agentdb.core import Core
from agentdb.errors import UsageError
from agentdb.journal.kinds.steps import Exchange, ModelEntry
from agentdb.providers.vendors import VENDORS
from agentdb.recording.bodies import ATTACHED, ProgramRequest
from agentdb.recording.recorder import ProgramEnded, Recorder, RecordOptions
from agentdb.recording.rewriting import body_of
from agentdb.redact import Audience
from agentdb.runs.exchanges import exchanges_in, merged
from agentdb.runs.record import RunRecord, load_record, vault_of
from agentdb.runs.result import RunResult, result_for_caller
from agentdb.wire.anthropic import AnthropicBuilder
from agentdb.wire.formats import CONVERSATIONS, api_of

_TAKE_A_URL = ("url", "image_url", "file_data")
# For a call of format 2, which does not say where it went.
_USUAL = {
    "chat": ("openai", "/chat/completions"),
    "responses": ("openai", "/responses"),
    "anthropic": ("anthropic", "/v1/messages"),
    "ollama": ("ollama", "/api/chat"),
}
_KEY_HEADERS = {"anthropic": "x-api-key", "gemini": "x-goog-api-key", "azure": "api-key"}


def send_again(core: Core, run: str, at: int, options: RecordOptions) -> RunResult:
    """The model call at that step or, at a tool's step, the one that was given its result."""
    recorder = Recorder(core, "fork", options | {"repeat": ["all"]}, run=run, at=at)
    recorder.is_alone, core = True, recorder.core
    record = load_record(core.journal, recorder.run_id)
    record.require_text()
    exchange, body = _request_from(core, record, _model_step_from(record, at))
    vendor, path = (exchange.vendor, exchange.path) if exchange.vendor else _USUAL[exchange.api]
    if vendor not in VENDORS or api_of("POST", path) != exchange.api or ".." in path:
        raise UsageError(f"Step {at} is no call of a model that can be sent again.")
    headers = _headers_for(core, vendor, exchange)
    with suppress(ProgramEnded), recorder.opened() as recording, closing(ConnectionPool()) as pool:
        url = recorder.base_urls[f"{vendor}_base_url"] + path
        with (
            suppress(httpx.HTTPError),
            pool.request("POST", url, headers, body, Cancel()) as response,
        ):
            response.read()
        last = load_record(core.journal, recording.run_id).steps[at:][-1:]
        if not (last and isinstance(last[0], ModelEntry)):
            raise ProgramEnded("The request was not sent.")
        if failure := last[0].payload.output.failure:
            raise ProgramEnded(failure)
    return result_for_caller(core.journal, load_record(core.journal, recording.run_id), None)


def _model_step_from(record: RunRecord, at: int) -> int:
    lane = getattr(record.steps[at].facts, "lane", None) if 0 < at < len(record.steps) else None
    for number, step in record.steps_of(ModelEntry):
        exchange = step.payload.exchange
        is_its = number == at or (0 < at < number and lane in (None, step.facts.lane))
        if is_its and exchange and exchange.api in CONVERSATIONS:
            return number
    raise UsageError(
        f"Run {record.id} has no request from step {at} on to send again. To run its program "
        "from there, add the command after --."
    )


def _request_from(core: Core, record: RunRecord, step: int) -> tuple[Exchange, bytes]:
    rebuilt = exchanges_in(record.steps)[step]
    types = {
        item.digest: item.media_type
        for _, each in record.steps_of(ModelEntry)
        for item in (each.payload.exchange.attachments if each.payload.exchange else ())
    }

    def with_files(value: Any, name: str = "") -> Any:
        if isinstance(value, dict):
            return {key: with_files(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [with_files(item, name) for item in value]
        if isinstance(value, str) and (digest := value.removeprefix(ATTACHED)) in types:
            data = base64.b64encode(core.journal.attachments.read(digest)).decode()
            return f"data:{types[digest]};base64,{data}" if name in _TAKE_A_URL else data
        return value

    # As in any prompt, the model sees a placeholder for what it may not have, or this host lacks.
    stored = [merged(rebuilt.fields), rebuilt.messages]
    fields, messages = with_files(vault_of(core.journal, record).restored(stored, Audience.MODEL))
    request = ProgramRequest(rebuilt.exchange.api, {}, []).with_pieces(fields, messages)
    return rebuilt.exchange, body_of(request)


def _headers_for(core: Core, vendor: str, exchange: Exchange) -> Json:
    headers = {"content-type": "application/json"}
    if exchange.api == "anthropic":
        headers |= AnthropicBuilder.headers(None)
        headers |= {"anthropic-beta": exchange.betas} if exchange.betas else {}
    variable = VENDORS[vendor].key_variable
    if key := variable and core.host.variable(variable):
        name = _KEY_HEADERS.get(vendor)
        headers |= {name: key} if name else {"authorization": f"Bearer {key}"}
    return headers
