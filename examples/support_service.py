"""A support service: conversations, a billing specialist, refunds that staff approve, and a bank.

    pip install fastapi uvicorn
    uvicorn support_service:app --workers 3
    curl -N localhost:8000/chats/today -H 'X-User: alice' -H 'Idempotency-Key: 1' \\
         --json '{"message": "Please refund order A1"}'
    curl localhost:8000/inbox -H 'X-Staff: ops'
    curl localhost:8000/inbox/RUN/CALL -H 'X-Staff: ops' \\
         --json '{"approve": {"order": "A1", "cents": 1000}}'

It needs a provider, such as ANTHROPIC_API_KEY in the environment or in .env.
It believes the headers X-User and X-Staff, and the bank's call. Put your login in front of it.
"""

import asyncio
import sqlite3
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from typing import Annotated, Any

import msgspec
from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field

import agentdb
from agentdb.errors import NotFoundError, RunLockedError, UsageError

LEDGER = "CREATE TABLE IF NOT EXISTS refunds (call_id PRIMARY KEY, customer, order_id, cents)"


# With the call's id as the key, a retry after a crash cannot pay twice.
@agentdb.tool(protected=True, idempotent=True)
def refund(context: agentdb.ToolContext, order: str, cents: Annotated[int, Field(gt=0)]) -> str:
    """Pay money back."""
    with closing(sqlite3.connect("shop.db", timeout=30)) as shop, shop:
        shop.execute(LEDGER)
        row = (context.call_id, context.user, order, cents)
        shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?, ?)", row)
    return f"Refunded {cents} cents."


@agentdb.tool(idempotent=True)
def ask_the_bank(context: agentdb.ToolContext, order: str) -> str:
    """Find out whether an order's payment has arrived."""
    print(f"Asked the bank about {order}. It will call /bank/{context.run_id}/{context.call_id}")
    raise agentdb.Wait("The bank answers within a day.")


billing = agentdb.Agent(
    "billing", "You handle refunds. If in doubt, ask the bank.", tools=[refund, ask_the_bank]
)
triage = agentdb.Agent("triage", "You help customers. Billing sees to money.", tools=[billing])
db = agentdb.open()  # .agentdb/agent.db, which `agentdb pending` and `agentdb ui` read too


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    async with db:  # closing it gives running tools time to end
        recovery = asyncio.create_task(db.arecover([triage]))
        yield
    await recovery


app = FastAPI(lifespan=lifespan)


def handle_of(x_user: Annotated[str, Header()]) -> agentdb.AgentDB:
    return db.for_user(x_user)


Customer = Annotated[agentdb.AgentDB, Depends(handle_of)]
FromHeader = Annotated[str, Header()]


@app.post("/chats/{conversation}")
async def chat(
    customer: Customer,
    conversation: str,
    message: Annotated[str, Body(embed=True)],
    idempotency_key: FromHeader,
) -> Response:
    """The run goes on if the client hangs up. The same request again joins it."""
    events = customer.astream(
        message,
        agent=triage,
        conversation=conversation,
        key=idempotency_key,
        on_denied="pause",
        detach=True,
    )
    return await as_stream(events)


@app.get("/runs/{run}/events")
async def follow(customer: Customer, run: str, last_event_id: FromHeader = "") -> Response:
    """A browser's EventSource comes back with the id of the last event that it got."""
    return await as_stream(customer.astream(follow=run, after=last_event_id))


@app.get("/inbox")
def inbox(x_staff: FromHeader) -> Response:
    return as_json(db.pending())


@app.post("/inbox/{run}/{call}")
async def decide(
    run: str,
    call: str,
    approve: Annotated[bool | dict[str, Any], Body(embed=True)],
    x_staff: FromHeader,
) -> Response:
    """`approve` is true, false, or the arguments that the call is to have."""
    return as_json(await db.aresume(run, agent=triage, approve={call: approve}, by=x_staff))


@app.post("/bank/{run}/{call}")
async def hear_from_the_bank(run: str, call: str, status: Annotated[str, Body(embed=True)]) -> None:
    """The bank may call twice, or before the run has paused."""
    await db.aresume(run, agent=triage, results={call: status}, by="bank")


@app.exception_handler(UsageError)
def refuse(_: Request, error: UsageError) -> Response:
    status = {NotFoundError: 404, RunLockedError: 503}.get(type(error), 400)
    return JSONResponse({"error": str(error)}, status)


async def as_stream(events: AsyncGenerator[agentdb.StreamEvent, None]) -> Response:
    first = await anext(events)  # so that a refusal gets its own status

    def line(event: agentdb.StreamEvent) -> bytes:
        return b"id: %s\ndata: %s\n\n" % (event.id.encode(), msgspec.json.encode(event))

    async def lines() -> AsyncIterator[bytes]:
        async with aclosing(events):
            yield line(first)
            async for event in events:
                yield line(event)

    return StreamingResponse(lines(), media_type="text/event-stream")


def as_json(value: object) -> Response:
    return Response(msgspec.json.encode(value), media_type="application/json")
