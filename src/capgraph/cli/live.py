"""From a command's options to a runtime and a live agent, for the commands that run calls."""

from collections.abc import Collection

from capgraph.agents.actor import Actor
from capgraph.agents.conversation import Conversation, Owner
from capgraph.agents.delegation import spawn
from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.cli.inspection import showing_progress
from capgraph.cli.options import Options
from capgraph.core.facts import Effects


def new_runtime(options: Options, setup: Setup) -> Runtime:
    return Runtime(setup, spawn, offline=options.offline)


def owner_of(options: Options, runtime: Runtime) -> Owner:
    if options.principal:
        runtime.load_remembered(options.principal)
    return Owner(options.acting_for)


def new_actor(options: Options, runtime: Runtime) -> Actor:
    conversation = Conversation(runtime, owner=owner_of(options, runtime))
    actor = Actor.named(conversation, options.agent, options.role, options.mode)
    if actor.history:
        actor.history.assume(options.facts.labels)
    actor.apply(Effects(cwd=options.project.start))
    return actor


async def connect(runtime: Runtime, only: Collection[str] | None = None) -> None:
    """Start the shared servers, or `only` those, and wait until they have connected or failed."""
    with showing_progress(runtime.servers, only):
        await runtime.servers.listed(only=only)
