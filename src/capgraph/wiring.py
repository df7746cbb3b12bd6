"""From a configuration to a runtime with the built-in tools."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.config.load import Config
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Tool
from capgraph.core.tools import Platform

if TYPE_CHECKING:
    from capgraph.config.snapshot import Snapshot


def wire(
    config: Config,
    *,
    tools: Iterable[Tool] = (),
    builtins: bool = True,
    platform: Platform | None = None,
    interactive: bool = True,
    simple: bool = False,
    offline: bool = False,
    snapshot: Snapshot | None = None,
) -> Runtime:
    setup = Setup.of(config, tools=tools, builtins=builtins, platform=platform, interactive=interactive, simple=simple)
    runtime = Runtime(config, setup.environment, _spawn, offline=offline, snapshot=snapshot)
    runtime.offer(setup.tools.values())
    return runtime


async def _spawn(*arguments: Any) -> ToolResult:
    from capgraph.agents.delegation import spawn  # the agent loop, which `check` never needs

    return await spawn(*arguments)
