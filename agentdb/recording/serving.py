"""Give a program a recorded reply, in the form that it asks for, and end as the recording did."""

from agentdb.base.records import Json
from agentdb.journal.kinds.steps import Delivery
from agentdb.recording.bodies import Asked
from agentdb.recording.client import Client
from agentdb.recording.streams import STREAMS, Stream


def serve(client: Client, asked: Asked, reply: Json, delivery: Delivery) -> None:
    # A client retries as it did then, but need not wait.
    waits = {"retry-after-ms": "1"} if delivery.status >= 400 else {}
    headers = [*(delivery.headers | waits).items()]
    is_streamed = asked.wants_a_stream and asked.api in STREAMS and delivery.status < 300
    if delivery.text is not None:
        client.respond(delivery.status, headers, delivery.text.encode())
    elif is_streamed and (reply or delivery.error) and not reply.get("error"):
        _stream(client, STREAMS[asked.api], asked, reply, delivery)
    elif delivery.cut:
        client.drop()
    elif delivery.error:
        client.respond_with_json(500, delivery.error, headers)
    else:
        client.respond_with_json(delivery.status, reply, headers)


def _stream(
    client: Client, form: type[Stream], asked: Asked, reply: Json, delivery: Delivery
) -> None:
    request = {"stream_options": asked.value("stream_options")}
    frames = list(map(form.frame, form.events(reply, request, delivery.pieces)))
    if delivery.error:
        frames.append(form.frame(delivery.error))
    elif not delivery.cut:
        frames += [*map(form.frame, form.last_events(reply, request)), form.last_frame]
    client.begin(delivery.status, [("content-type", form.media_type)])
    is_broken = delivery.cut in ("client", "upstream")
    client.send(b"".join(frames), is_last=not is_broken)
    if is_broken:
        client.drop()
