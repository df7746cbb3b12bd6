"""The support agent as a service: FastAPI takes tickets and approvals, and Celery workers run the agent.

    pip install '../..[conditions,redis]' fastapi uvicorn celery
    export SUPPORT_TOKENS='{"TOKEN-1": ["ann", "customers"], "TOKEN-2": ["max", "managers"]}' SUPPORT_MODEL=MODEL
    redis-server &
    celery --app service worker &
    uvicorn service:api

Redis is Celery's broker, capgraph's store, and the stream of each ticket's events. No process keeps any state.
"""

import asyncio
import json
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from celery import Celery
from fastapi import Body, Depends, FastAPI, Header, HTTPException
from fastapi.responses import StreamingResponse
from redis.asyncio import Redis
from shop import POLICY, TOOLS

from capgraph import Busy, CapgraphError, PendingApproval, Principal, Session, StoreDown

REDIS_URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
USERS = json.loads(os.environ["SUPPORT_TOKENS"])
"""Stands for your own sign-in: each token with a name, and then groups."""
EVENTS_KEPT_SECONDS = 7 * 24 * 3600


def open_session() -> Session:
    return Session(tools=TOOLS, policy=POLICY, builtins=False, store=REDIS_URL, on_ask="pause")


def principal_named(name: str) -> Principal:
    return next(Principal(name, tuple(groups)) for known, *groups in USERS.values() if known == name)


def stream_of(customer: str, ticket: str) -> str:
    return f"events:{json.dumps([customer, ticket])}"


# The workers

celery = Celery(broker=REDIS_URL)
celery.conf.update(
    task_acks_late=True,  # so that the job of a worker that dies is delivered again
    task_reject_on_worker_lost=True,
    worker_prefetch_multiplier=1,
    broker_transport_options={"visibility_timeout": int(os.environ.get("SUPPORT_REDELIVERY_SECONDS", "60"))},
)


@celery.task(autoretry_for=(Busy, StoreDown), max_retries=None, default_retry_delay=2)
def work(customer: str, ticket: str, message: str | None = None) -> None:
    """Safe to deliver twice: only one worker holds the conversation, and it goes on from what is stored."""
    asyncio.run(_work(customer, ticket, message))


async def _work(customer: str, ticket: str, message: str | None) -> None:
    async with (
        open_session() as session,
        Redis.from_url(REDIS_URL) as redis,
        await session.agent(principal=principal_named(customer), conversation_id=ticket) as agent,
    ):
        if agent.status == "done":
            return
        stream = stream_of(customer, ticket)
        async for event in agent.run(message if agent.status == "new" else None, model=os.environ["SUPPORT_MODEL"]):
            await redis.xadd(stream, {"event": json.dumps(event.as_json())})
        await redis.expire(stream, EVENTS_KEPT_SECONDS)


# The API


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with open_session() as app.state.session, Redis.from_url(REDIS_URL, decode_responses=True) as app.state.redis:
        yield


api = FastAPI(lifespan=lifespan)


def signed_in(authorization: Annotated[str, Header()] = "") -> Principal:
    for token, (name, *_) in USERS.items():
        if secrets.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            return principal_named(name)
    raise HTTPException(401)


def manager(user: Annotated[Principal, Depends(signed_in)]) -> Principal:
    if "managers" not in user.groups:
        raise HTTPException(403)
    return user


User = Annotated[Principal, Depends(signed_in)]
Manager = Annotated[Principal, Depends(manager)]


@api.post("/tickets")
def open_ticket(user: User, message: Annotated[str, Body(embed=True, min_length=1)]) -> dict[str, str]:
    ticket = secrets.token_hex(8)
    work.delay(user.name, ticket, message)
    return {"ticket": ticket}


@api.get("/tickets/{ticket}/events")
async def follow(user: User, ticket: str, last_event_id: Annotated[str, Header()] = "0") -> StreamingResponse:
    """Server-sent events, from the first or from where the client left off, until the ticket is over."""

    async def lines(after: str) -> AsyncIterator[str]:
        while True:
            batches = await api.state.redis.xread({stream_of(user.name, ticket): after}, block=2000)
            for position, fields in batches[0][1] if batches else ():
                yield f"id: {position}\ndata: {fields['event']}\n\n"
                after, event = position, json.loads(fields["event"])
                if event["type"] == "agent_finished" and event["outcome"] != "paused":
                    return
            yield ": waiting\n\n"

    return StreamingResponse(lines(last_event_id), media_type="text/event-stream")


@api.get("/approvals")
async def waiting(_: Manager) -> list[dict]:
    approvals: list[PendingApproval] = await api.state.session.approvals.pending()
    return [{"id": a.id, "for": a.principal, "tool": a.tool, "input": a.input, "why": a.reasons} for a in approvals]


@api.post("/approvals/{id}", status_code=204)
async def answer(user: Manager, id: str, allow: Annotated[bool, Body(embed=True)]) -> None:
    approvals = api.state.session.approvals
    try:
        approval = await (approvals.allow if allow else approvals.deny)(id, by=user.name)
    except StoreDown as error:
        raise HTTPException(503) from error
    except CapgraphError as error:
        raise HTTPException(404, str(error)) from error
    await asyncio.to_thread(work.delay, approval.principal, approval.conversation)
