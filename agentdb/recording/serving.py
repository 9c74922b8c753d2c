"""Give a recorded reply in the form that the program asks for, and end as the recording did."""

from agentdb.base.records import Json
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import ProgramRequest
from agentdb.recording.client import Client
from agentdb.recording.events import frames_of
from agentdb.wire.formats import APIS, calls_a_model
from agentdb.wire.streams import written


def serve(client: Client, request: ProgramRequest, reply: Json, delivery: Delivery) -> None:
    # A client retries as it did then, but need not wait.
    waits = {"retry-after-ms": "1"} if delivery.status >= 400 else {}
    headers = [*(delivery.headers | waits).items()]
    is_streamed = request.wants_a_stream and delivery.status < 300
    if delivery.text is not None:
        headers += [("content-type", delivery.media_type)] if delivery.media_type else []
        body = delivery.text.encode("latin-1" if delivery.is_binary else "utf-8", "replace")
        client.respond(delivery.status, headers, body)
    elif delivery.events and (is_streamed or not calls_a_model(request.api)):
        form = APIS[request.api].stream
        frames = frames_of(form, delivery.events, reply)
        media_type = delivery.media_type or form.media_type
        _send(client, delivery, media_type, written(frames, media_type))
    elif is_streamed and (reply or delivery.error) and not reply.get("error"):
        _serve_as_a_stream(client, request, reply, delivery)
    elif delivery.cut:
        client.drop()
    elif delivery.error:
        client.respond_with_json(500, delivery.error, headers)
    else:
        client.respond_with_json(delivery.status, reply, headers)


def _serve_as_a_stream(
    client: Client, request: ProgramRequest, reply: Json, delivery: Delivery
) -> None:
    """For a reply that has no events: it was not streamed, or is in a file of format 2."""
    form = APIS[request.api].stream
    options = {"stream_options": request.value("stream_options")}
    frames = list(map(form.frame, form.events(reply, delivery.pieces)))
    if delivery.error:
        frames.append(form.frame(delivery.error))
    elif not delivery.cut:
        frames += [*map(form.frame, form.last_events(reply, options)), form.last_frame]
    _send(client, delivery, form.media_type, b"".join(frames))


def _send(client: Client, delivery: Delivery, media_type: str, data: bytes) -> None:
    client.begin(delivery.status, [("content-type", media_type)])
    is_broken = delivery.cut in ("client", "upstream")
    client.send(data, is_last=not is_broken)
    if is_broken:
        client.drop()
