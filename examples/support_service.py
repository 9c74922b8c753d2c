"""A customer-support service: streamed replies, a typed answer, and refunds that staff approve.

    pip install fastapi uvicorn aiosqlite
    uvicorn support_service:app
    curl -N localhost:8000/chat --json '{"message": "Please refund all of order A1"}'
    curl localhost:8000/runs/RUN/decision --json '{"call": "ID", "approve": true, "by": "ops"}'

It has no login. Put yours in front of it, and take `by` from that.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Annotated

import aiosqlite
import msgspec
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field

import agentdb
from agentdb.errors import NotFoundError, RunLockedError, UsageError

SHOP = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, cents INTEGER);
CREATE TABLE IF NOT EXISTS refunds (call_id TEXT PRIMARY KEY, order_id TEXT, cents INTEGER);
INSERT OR IGNORE INTO orders VALUES ('A1', 4200);
"""


class Pool:
    """Connections to the shop's own database. An asyncpg pool would be used in the same way."""

    def __init__(self) -> None:
        self.idle: asyncio.Queue[aiosqlite.Connection] = asyncio.Queue()

    @asynccontextmanager
    async def acquire(self) -> AsyncIterator[aiosqlite.Connection]:
        connection = await self.idle.get()
        try:
            yield connection
        finally:
            self.idle.put_nowait(connection)


@agentdb.tool(readonly=True, timeout=5)
async def order_total(context: agentdb.ToolContext[Pool], order_id: str) -> int:
    """What an order cost, in cents."""
    async with context.deps.acquire() as shop:
        for (cents,) in await shop.execute_fetchall(
            "SELECT cents FROM orders WHERE id = ?", [order_id]
        ):
            return int(cents)
    raise agentdb.ToolError(f"There is no order {order_id}.")


# With the call's id as the key, a retry after a crash cannot pay twice.
@agentdb.tool(protected=True, idempotent=True)
async def refund(
    context: agentdb.ToolContext[Pool], order_id: str, cents: Annotated[int, Field(gt=0, le=50_000)]
) -> str:
    """Pay money back."""
    async with context.deps.acquire() as shop:
        row = (context.call_id, order_id, cents)
        await shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", row)
        await shop.commit()
    return "Refunded."


class Verdict(BaseModel):
    refunded: bool
    reply: str = Field(description="What to tell the customer.")


support = agentdb.Agent(
    "support",
    instructions="You handle refunds. Look the order up first, and never refund more than it cost.",
    tools=[order_total, refund],
    output=Verdict,
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.pool = pool = Pool()
    connections = [await aiosqlite.connect("shop.db") for _ in range(4)]
    await connections[0].executescript(SHOP)
    for connection in connections:
        pool.idle.put_nowait(connection)
    with agentdb.open("agent.db") as app.state.db:
        yield
    for connection in connections:
        await connection.close()


app = FastAPI(lifespan=lifespan)


class Chat(BaseModel):
    message: str = Field(pattern=r"\S", max_length=10_000)


class Decision(BaseModel):
    call: str
    approve: bool
    by: str
    reason: str | None = None


@app.post("/chat")
async def chat(chat: Chat) -> Response:
    """If the client hangs up, the run pauses."""
    return as_stream(app.state.db.astream(chat.message, memory=False, **options()))


@app.post("/runs/{run_id}/resume")
async def resume(run_id: str) -> Response:
    run = app.state.db.result(run_id)
    return as_stream(app.state.db.astream(resume=run.id, **options()))


@app.get("/runs/{run_id}")
def show(run_id: str) -> Response:
    return Response(
        as_json(app.state.db.result(run_id, agent=support)), media_type="application/json"
    )


@app.post("/runs/{run_id}/decision")
async def decide(run_id: str, decision: Decision) -> Response:
    call = decision.call
    verdict = {"approve": [call]} if decision.approve else {"deny": {call: decision.reason}}
    run = await app.state.db.aresume(run_id, by=decision.by, **verdict, **options())
    return Response(as_json(run), media_type="application/json")


@app.exception_handler(UsageError)
def refuse(_: Request, error: UsageError) -> Response:
    status = {NotFoundError: 404, RunLockedError: 409}.get(type(error), 400)
    return JSONResponse({"error": str(error)}, status)


def options() -> dict[str, object]:
    return {"agent": support, "deps": app.state.pool, "on_denied": "pause"}


def as_stream(events: AsyncGenerator[agentdb.StreamEvent[Verdict], None]) -> Response:
    async def lines() -> AsyncIterator[bytes]:
        async with aclosing(events):
            async for event in events:
                yield b"data: " + as_json(event) + b"\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


def as_json(value: object) -> bytes:
    return msgspec.json.encode(value, enc_hook=BaseModel.model_dump)
