"""`capgraph run`."""

import shlex
import sys
from asyncio import CancelledError
from collections import deque
from contextlib import aclosing, suppress
from itertools import pairwise

import click
from msgspec.structs import replace

from capgraph.agents.actor import Actor
from capgraph.agents.agent import Agent, OnAsk
from capgraph.agents.resume import resume
from capgraph.agents.runtime import Runtime
from capgraph.cli.event_loop import run_async
from capgraph.cli.live import connect, new_actor, new_runtime, owner_of
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, WOULD_ASK, can_draw, eprint, print_json
from capgraph.cli.parameters import with_agent_options
from capgraph.cli.render.events import OUTPUT_FORMATS, usage_summary
from capgraph.core.events import AgentFinished, Event
from capgraph.wire.models import FORMATS


@click.command()
@click.argument("prompt", required=False)
@click.option("--provider", type=click.Choice(tuple(FORMATS)), help="Default: by the model id, or the key that is set.")
@click.option("--base-url", metavar="URL", help="As that provider's SDK takes it.")
@click.option("--max-turns", type=click.IntRange(min=1), help="Stop after this many requests to the model.")
@click.option("--resume", metavar="ID", help="Go on with a stored conversation; `last` is the latest.")
@click.option("--on-ask", type=click.Choice(("refuse", "pause")), help="For a headless run. Default: refuse.")
@click.option("--output-format", type=click.Choice(tuple(OUTPUT_FORMATS)), default="text", help="For a headless run.")
@with_agent_options
def run(
    options: Options,
    prompt: str | None,
    provider: str | None,
    base_url: str | None,
    max_turns: int | None,
    resume: str | None,
    on_ask: OnAsk | None,
    output_format: str,
) -> None:
    """Run an agent on PROMPT, or talk with it in the terminal.

    With a PROMPT nobody is asked anything: a call that needs approval is refused, or with `--on-ask pause` waits for
    `capgraph approvals`. Without a terminal, the prompt is read from stdin. Exits 0 when the agent finishes, whatever
    it was refused on the way, and 3 when it pauses.
    """
    attended = prompt is None and sys.stdin.isatty() and not options.headless and on_ask is None
    if prompt == "-" or (prompt is None and not attended and not (resume and sys.stdin.isatty())):
        prompt = sys.stdin.buffer.read().decode(errors="replace")
    prompt = prompt and prompt.strip()
    if not attended and not prompt and not resume:
        raise click.UsageError("Give a PROMPT, or run in a terminal to talk with the agent.")

    options = replace(options, role="main", headless=not attended)
    config = options.config()
    given = {key: value for key, value in {"provider": provider, "base_url": base_url}.items() if value}
    runtime = new_runtime(options, options.setup(replace(config, model=replace(config.model, **given))))

    async def start() -> int:
        async with aclosing(runtime):
            actor = _main_thread(options, runtime, resume)
            if attended:
                return await _run_interactive(actor, max_turns)
            await connect(runtime)
            await actor.open()
            eprint(*actor.setup.diagnostics)
            return await _run_headless(actor, prompt, max_turns, on_ask, output_format)

    sys.exit(run_async(start()))


def _main_thread(options: Options, runtime: Runtime, resumed_id: str | None) -> Actor:
    """Raises `CapgraphError` when there is no model to run it on."""
    if resumed_id:
        actor = resume(runtime, resumed_id, owner_of(options, runtime), name=options.agent, mode=options.mode)
    else:
        actor = new_actor(options, runtime)
    actor.use_model(actor.conversation.models.to_run(options.model or actor.model.id, actor.definition.model))
    return actor


async def _run_headless(
    actor: Actor, prompt: str | None, max_turns: int | None, on_ask: OnAsk | None, output: str
) -> int:
    """Returns the exit status. A run that a signal cancels still prints its last events and its result."""
    agent, (on_event, on_end) = Agent(actor, on_ask), OUTPUT_FORMATS[output]
    unshown: deque[Event] = deque()
    actor.listeners.append(unshown.append)
    status = FAILED

    def catch_up() -> None:
        nonlocal status
        while unshown:
            on_event(agent, event := unshown.popleft())
            if isinstance(event, AgentFinished) and event.agent == agent.id:
                status = {"done": 0, "paused": WOULD_ASK}.get(event.outcome, FAILED)
                _print_failure(event)
                on_end(agent, event)

    if output == "stream-json":
        print_json({"type": "init", "session_id": agent.conversation_id, "agent": agent.id}, indent=False)
    try:
        async with aclosing(agent.run(prompt, max_turns=max_turns)) as steps:
            async for _ in steps:
                catch_up()
    except CancelledError:
        with suppress(OSError):  # after SIGHUP there may be nowhere to print
            catch_up()
        raise
    return status


def _print_failure(finished: AgentFinished) -> None:
    if finished.outcome == "error":
        eprint(f"error: {finished.text}")
    elif finished.outcome == "limit":  # only the last line is the error; the rest is the agent's reply
        eprint(f"error: {finished.text.splitlines()[-1]}")


async def _run_interactive(actor: Actor, max_turns: int | None) -> int:
    if not can_draw(stderr=False):
        raise click.UsageError("Give a PROMPT: talking needs stdout to be a terminal that can move its cursor.")
    from capgraph.cli.terminal.chat import Chat  # takes 150 ms to import, which a headless run must not pay

    try:
        await Chat(actor, max_turns).run()
    finally:
        if actor.transcript.has_begun:
            with suppress(OSError):  # the terminal may be gone
                eprint("", usage_summary(actor.usage), f"To go on: {_resume_command(actor.conversation.id)}")
    return 0


def _resume_command(conversation_id: str) -> str:
    """Repeats this run's options, which may name the provider and the rules."""
    words = sys.argv[1:]
    kept = (word for before, word in pairwise(["", *words]) if "--resume" not in (before, word.partition("=")[0]))
    return shlex.join(["capgraph", *kept, "--resume", conversation_id])
