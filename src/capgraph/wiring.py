"""From a configuration to a runtime with the built-in tools."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from capgraph.agents.runtime import Runtime
from capgraph.agents.toolset import standard_tools
from capgraph.config.load import Config
from capgraph.core.ports import Tool
from capgraph.core.settings import Environment
from capgraph.core.tools import Platform
from capgraph.system.folders import this_platform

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
    environment = Environment(
        platform=platform or this_platform(),
        flags=config.flags,
        interactive=interactive,
        simple=simple,
        search=config.search,
        roles=config.roles,
    )
    runtime = Runtime(config, environment, offline=offline, snapshot=snapshot)
    runtime.offer([*standard_tools(config, builtins), *tools])
    return runtime
