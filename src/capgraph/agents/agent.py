"""An agent, as a program holds it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from capgraph.agents.actor import Actor
from capgraph.agents.calls import call_directly, finish_turn
from capgraph.agents.loop import AgentLoop
from capgraph.agents.resume import restore, write_header
from capgraph.agents.transcript import Turn
from capgraph.core.calls import Paused, Pending
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import AgentFinished, Event
from capgraph.core.facts import Principal
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Prompt, Reply, ToolCall, ToolResult
from capgraph.core.ports import ToolError
from capgraph.core.rules import Decision
from capgraph.core.settings import Format, ProviderName
from capgraph.core.tools import Json
from capgraph.executor import prepare
from capgraph.system.cancellation import uninterrupted
from capgraph.wire import sdk_messages
from capgraph.wire.message_thread import Restarted
from capgraph.wire.models import HTTP_FORMATS, api_id
from capgraph.wire.sdk_thread import SdkThread, format_of

if TYPE_CHECKING:
    from pydantic_ai.models import Model as PydanticModel

OnAsk = Literal["refuse", "pause"]
"""For a call that needs approval: `refuse` asks the approver and refuses if there is none, and `pause` waits."""


class Agent:
    """What `Session.agent` gives. An agent keeps the tools that it has loaded, so give each conversation its own."""

    def __init__(self, actor: Actor, on_ask: OnAsk | None = None) -> None:
        self._actor = actor
        self._on_ask = on_ask
        self._is_suspended = False
        self._loop: AgentLoop | None = None
        self._running = False
        self._sdk_thread: SdkThread | None = None
        self._sent_graph: ToolGraph | None = None

    @property
    def id(self) -> str:
        """What its events carry as `agent`."""
        return self._actor.id

    @property
    def conversation_id(self) -> str:
        """What `Session.resume` takes, once `run` has been used."""
        return self._actor.conversation_id

    @property
    def principal(self) -> Principal | None:
        return self._actor.principal

    @property
    def prompt(self) -> str:
        """The body of its definition and its instructions, for the system prompt of a loop of your own."""
        return "\n\n".join(filter(None, (self._actor.definition.prompt, self._actor.conversation.owner.instructions)))

    @property
    def status(self) -> Literal["new", "unfinished", "paused", "done"]:
        """Where the conversation stands. `run` continues an `unfinished` or `paused` conversation without a prompt."""
        actor = self._actor
        last = next((entry for entry in reversed(actor.entries) if isinstance(entry, Prompt | Reply | Restarted)), None)
        if actor.turn.waiting:
            return "paused"
        if last is None:
            return "new"
        has_ended = isinstance(last, Reply) and last.stop in ("end", "refusal") and not last.calls
        return "done" if has_ended else "unfinished"

    @property
    def graph(self) -> ToolGraph:
        """The tools of the next request, and why each other tool is deferred or removed."""
        return self._actor.graph

    def check(self, tool: str, input: Json | str) -> Decision:
        """May this call happen? Nothing runs. Plain text stands for the tool's main field."""
        return prepare.check(self._actor.view(), tool, input)

    @property
    def labels(self) -> frozenset[str]:
        """The conversation's labels. Empty unless the policy uses labels."""
        history = self._actor.history
        return frozenset(history.labels() if history else ())

    def vouch(self, text: str) -> None:
        """Take the text as the user's own, so that `[flow]` trusts the destinations in it.

        `run`, `request` and the adapters do this for the user's messages. Call it when you drive `call` yourself.
        """
        if history := self._actor.history:
            history.vouch(text)

    async def call(self, tool: str, input: Json | str, *, on_ask: OnAsk | None = None) -> ToolResult:
        """Authorise and run one call, loading a deferred tool first. A refusal is an error result."""
        actor = await self._live_actor()
        outcome = await call_directly(actor, tool, input, pause=self._pauses(on_ask))
        if isinstance(outcome, Pending):
            if not self._running:
                await self._suspend()
            raise Paused(outcome.approvals)
        return outcome.result

    def request(self, format: Format, messages: Sequence[Any], *, model: str | None = None) -> dict[str, Any]:
        """Keyword arguments for the provider's SDK: the tools, and your messages with any announcements.

        `model` selects the kind of deferral, and is passed on. Your messages are not changed.
        """
        actor = self._actor
        if format not in HTTP_FORMATS:
            raise CapgraphError(f"There is no format {format!r}. Choose from {', '.join(HTTP_FORMATS)}.")
        if isinstance(messages, str | dict):
            raise CapgraphError('messages takes a list. Write [{"role": "user", "content": "..."}].')
        models = actor.conversation.models
        named = models.resolved(model, format) if model else None
        if self._sdk_thread is None or format != actor.model.format or named not in (None, actor.model):
            actor.use_model(named or models.named(actor.definition.model, format=format))
            self._sdk_thread = SdkThread(actor.model, announce_tokens=actor.context.environment.search.announce_tokens)
        actor.load(self._sdk_thread.found_in(messages))
        if actor.history:
            items = sdk_messages.plain(list(messages))
            observe(actor, sdk_messages.user_texts(items), sdk_messages.answered_calls(items))
        self._sent_graph = actor.graph
        actor.runtime.warm(self._sent_graph)
        return self._sdk_thread.request(self._sent_graph, messages) | (
            {"model": api_id(actor.model.id)} if model else {}
        )

    async def execute(self, reply: Any, *, on_ask: OnAsk | None = None) -> list[Any]:
        """Run the calls in a provider's reply, and return the messages to append after the reply, if there are any.

        Raises `Paused` if a call waits for approval. Once that is answered, pass the same reply: no call runs twice.
        """
        actor = await self._live_actor()
        models = actor.conversation.models
        thread = self._sdk_thread or SdkThread(models.named(actor.definition.model, format=format_of(reply)))
        calls = tuple(thread.calls(reply))
        if history := actor.history:
            history.submitted.update(call.id for call in calls)
        is_resumed = actor.thread is None and actor.turn.is_restored and actor.turn.calls == calls
        pause = self._pauses(on_ask, continuing=is_resumed)
        if not is_resumed:
            if pause and not actor.transcript.has_begun:
                write_header(actor)
            actor.turn = Turn(calls)
            if calls and actor.thread is None:
                actor.transcript.write(Reply(calls, "calls"))
        try:
            stop = await finish_turn(actor, self._sent_graph or actor.graph, pause=pause)
        except Paused:
            await self._suspend()
            raise
        if stop:
            raise CapgraphError(stop)
        answers, actor.turn = actor.turn.in_order(), Turn()  # a model may repeat a call, id and all, in its next turn
        return thread.results(actor.graph, answers) if answers else []

    async def run(
        self,
        prompt: str | None = None,
        *,
        model: str | PydanticModel | None = None,
        provider: ProviderName | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        max_turns: int | None = None,
        on_ask: OnAsk | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Work on a prompt in capgraph's own loop, giving the events of this agent and of those that it starts.

        The last event is this agent's `AgentFinished`. Another `run` continues the same conversation. Closing the
        iterator, or cancelling the task that reads it, cancels the work. `model` is a model's id, a Pydantic AI model,
        or a Pydantic AI model name.
        """
        if self._running:
            raise CapgraphError("This agent is already running. Ask the session for another.")
        actor = await self._live_actor()
        pause = self._pauses(on_ask, continuing=not prompt)
        loop = self._loop_for(actor.conversation.models.use(model, provider, base_url, api_key))

        events: asyncio.Queue[Event | None] = asyncio.Queue()
        actor.listeners.append(events.put_nowait)
        work = asyncio.ensure_future(loop.run(prompt, max_turns=max_turns or actor.definition.max_turns, pause=pause))
        work.add_done_callback(lambda _: events.put_nowait(None))
        self._running = True
        try:
            while event := await events.get():
                if isinstance(event, AgentFinished) and event.agent == actor.id and event.outcome == "paused":
                    await self._suspend()  # before the caller learns of the pause, and hands it to another worker
                yield event
            work.result()
        finally:
            self._running = False
            actor.listeners.remove(events.put_nowait)
            if work.cancel():
                await uninterrupted(asyncio.wait([work]))

    def _loop_for(self, model: str | None) -> AgentLoop:
        actor = self._actor
        before = actor.model
        actor.use_model(actor.conversation.models.to_run(model or before.id, actor.definition.model))
        if self._loop is None or actor.model != before:
            self._loop = AgentLoop.begin(actor)
        return self._loop

    def _pauses(self, on_ask: OnAsk | None, *, continuing: bool = False) -> bool:
        """Whether an ask pauses. With no `on_ask`, it does only for a paused turn that still has no approver."""
        chosen = on_ask or self._on_ask
        if chosen is None:
            actor = self._actor
            has_waited = continuing and bool(actor.turn.waiting)
            return has_waited and actor.runtime.responders.approver_for(actor.context.launch) is None
        if chosen not in get_args(OnAsk):
            raise CapgraphError(f'on_ask is "refuse" or "pause", and not {chosen!r}.')
        return chosen == "pause"

    async def _suspend(self) -> None:
        """Close the actor and leave the conversation in the store, so that any process can resume it."""
        if not self._actor.transcript.has_begun:
            write_header(self._actor)
        await self._actor.aclose()
        self._is_suspended, self._loop = True, None

    async def _live_actor(self) -> Actor:
        """After a pause, restore the actor from its transcript, to which another process may have added."""
        before = self._actor
        if self._is_suspended and not before.runtime.closed:
            actor = restore(before.conversation, mode=before.context.mode)
            actor.use_model(before.model)
            self._actor, self._is_suspended = actor, False
            await actor.open()
        self._actor.require_open()
        return self._actor

    async def aclose(self) -> None:
        """End its background tasks and its own servers now. Closing the session does so too."""
        self._is_suspended = False
        await self._actor.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def actor_of(agent: Agent) -> Actor:
    """For the adapters, which run a framework's calls as this agent."""
    return agent._actor


def observe(
    actor: Actor, user_messages: Iterable[str], finished: Iterable[ToolCall], *, has_unseen_part: bool = False
) -> None:
    """Tell `[flow]` of a history that a program or a framework keeps: the user's messages, and the finished calls."""
    if history := actor.history:
        history.vouch_messages(user_messages, has_unseen_part=has_unseen_part)
        for call in (call for call in finished if call.id not in history.submitted):
            history.submitted.add(call.id)
            with suppress(ToolError):  # the tool is the framework's own, or the call never ran
                history.label_for(prepare.prepare(call, actor.view(), hypothetical=True)[1], actor.context)
