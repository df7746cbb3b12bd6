"""An agent, as a program holds it."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from typing import TYPE_CHECKING, Any, Self

from capgraph.agents import calls
from capgraph.agents.actor import Actor
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.events import Event
from capgraph.core.graph import ToolGraph
from capgraph.core.messages import Answer, ToolResult
from capgraph.core.rules import Decision
from capgraph.core.settings import Format, ProviderName
from capgraph.core.tools import Json
from capgraph.wire.registry import FORMATS

if TYPE_CHECKING:
    from capgraph.agents.loop import Conversation
    from capgraph.wire.overlay import Overlay
    from capgraph.wire.thread import Entry


class Agent:
    """What `Session.agent` gives. It has its own loaded tools, so use one for each conversation."""

    def __init__(self, actor: Actor, past: Sequence[Entry] = ()) -> None:
        self._actor = actor
        self._past = past
        self._conversation: Conversation | None = None
        self._running = False
        self._overlay: Overlay | None = None
        self._sent: ToolGraph | None = None

    @property
    def id(self) -> str:
        """What its events carry as `agent`."""
        return self._actor.id

    @property
    def conversation_id(self) -> str:
        """What `Session.resume` takes, once `run` has been used."""
        return self._actor.tree.id

    @property
    def prompt(self) -> str:
        """The body of its definition, for the system prompt of a loop of your own. Empty for the plain main thread."""
        return self._actor.definition.prompt

    @property
    def graph(self) -> ToolGraph:
        """The tools of its next request, and the reason for the state of every other."""
        return self._actor.graph

    def check(self, tool: str, input: Json | str) -> Decision:
        """May this call happen? Nothing runs. Plain text stands for the tool's main field."""
        return calls.check(self._actor, tool, input)

    async def call(self, tool: str, input: Json | str) -> ToolResult:
        """Authorise and run one call, loading a deferred tool first. A refusal is an error result."""
        require_open(self._actor)
        return (await calls.call(self._actor, tool, input)).result

    def request(self, format: Format, messages: Sequence[Any], *, model: str | None = None) -> dict[str, Any]:
        """Keyword arguments for the provider's SDK: the tools, and your messages with any announcements.

        `model` selects the kind of deferral, and is passed on. Your messages are not changed.
        """
        from capgraph.wire.overlay import Overlay

        actor = self._actor
        if format not in FORMATS.values():
            raise CapgraphError(f"There is no format {format!r}. Choose from {', '.join(FORMATS.values())}.")
        if isinstance(messages, str | dict):
            raise CapgraphError('messages takes a list. Write [{"role": "user", "content": "..."}].')
        models = actor.tree.models
        named = models.resolved(model, format) if model else None
        if self._overlay is None or format != actor.model.format or named not in (None, actor.model):
            actor.model = named or models.named(actor.definition.model, format=format)
            self._overlay = Overlay(actor.model, announce_tokens=actor.runtime.environment.search.announce_tokens)
        actor.load(self._overlay.found_in(messages))
        self._sent = actor.graph
        actor.runtime.warm(self._sent)
        return self._overlay.request(self._sent, messages) | ({"model": actor.model.id} if model else {})

    async def execute(self, reply: Any) -> list[Any]:
        """Run the calls in a provider's reply. Gives what to add to your messages after it: nothing, if it has none."""
        from capgraph.wire.overlay import Overlay, format_of

        actor = self._actor
        require_open(actor)
        overlay = self._overlay or Overlay(actor.tree.models.named(actor.definition.model, format=format_of(reply)))
        outcomes = await actor.runtime.executor.run(actor, self._sent or actor.graph, overlay.calls(reply))
        answers = [Answer(outcome.call.id, outcome.result) for outcome in outcomes]
        return overlay.results(actor.graph, answers) if answers else []

    async def run(
        self,
        prompt: str | None = None,
        *,
        model: str | None = None,
        provider: ProviderName | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        max_turns: int | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Work on a prompt in capgraph's own loop, giving the events of this agent and of those that it starts.

        The last is this agent's `AgentFinished`. A further call goes on with the same conversation. Closing the
        iterator, or cancelling the task that reads it, cancels the work.
        """
        import asyncio

        from capgraph.system.cancellation import uninterrupted

        actor = self._actor
        require_open(actor)
        if self._running:
            raise CapgraphError("This agent is already running. Ask the session for another.")
        actor.tree.models.use(provider, base_url, api_key)
        conversation = self._converse(model)

        events: asyncio.Queue[Event | None] = asyncio.Queue()
        actor.listeners.append(events.put_nowait)
        work = asyncio.ensure_future(conversation.run(prompt, max_turns=max_turns or actor.definition.max_turns))
        work.add_done_callback(lambda _: events.put_nowait(None))
        self._running = True
        try:
            while event := await events.get():
                yield event
            work.result()
        finally:
            self._running = False
            actor.listeners.remove(events.put_nowait)
            if work.cancel():
                await uninterrupted(asyncio.wait([work]))

    def _converse(self, model: str | None) -> Conversation:
        from capgraph.agents.starting import begin

        actor = self._actor
        before = actor.model
        actor.model = actor.tree.models.to_run(model or before.id, actor.definition.model)
        if self._conversation is None or actor.model != before:
            self._conversation = begin(actor, entries=actor.thread.entries if actor.thread else self._past)
            self._past = ()
        return self._conversation

    async def aclose(self) -> None:
        """End its background tasks and its own servers now. Closing the session does so too."""
        await self._actor.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def require_open(actor: Actor) -> None:
    """Work after the end would start processes that nothing is left to stop."""
    if actor.id not in actor.runtime.actors:
        raise CapgraphError("This agent is closed. Use it inside the session's `async with` block.")
