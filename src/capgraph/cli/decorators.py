"""The options that several commands share, as click declares and passes them."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.cli.options import Options
from capgraph.cli.project import Project
from capgraph.config.load import load_config
from capgraph.config.scopes import find_root
from capgraph.core.agents import ROLES
from capgraph.core.rules import MODES
from capgraph.core.settings import FLAGS
from capgraph.core.tools import PLATFORMS


def _agent_names(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """Tab completion. Bash inserts a name unquoted, so names with shell syntax in them are left out."""
    root = ctx.find_root().params.get("root")
    agents = BUILTIN_AGENTS.keys() | load_config(root if isinstance(root, str) else find_root(".")).agents.keys()
    return sorted(name for name in agents if name.startswith(incomplete) and re.fullmatch(r"[\w.:-]+", name))


_FLAG = click.Choice(tuple(FLAGS))
_OPTIONS = (
    click.option("--agent", metavar="NAME", shell_complete=_agent_names, help="Default: the plain main thread."),
    click.option("--as", "role", type=click.Choice(ROLES), help="Default: subagent with --agent, else main."),
    click.option("--mode", type=click.Choice(MODES), help="The main thread's permission mode."),
    click.option("--platform", type=click.Choice(PLATFORMS), help="Default: this one."),
    click.option("--flag", "flags_on", type=_FLAG, multiple=True, help="Turn a feature on."),
    click.option("--no-flag", "flags_off", type=_FLAG, multiple=True, help="Turn a feature off."),
    click.option("--headless", is_flag=True, help="A run that nobody attends."),
    click.option("--simple", is_flag=True, help="A simplified run: Bash, Read and Edit."),
    click.option("--allow", metavar="RULE", multiple=True, help="One more allow rule."),
    click.option("--deny", metavar="RULE", multiple=True, help="One more deny rule."),
    click.option("--settings", "settings_files", type=click.Path(), multiple=True, help="One more settings file."),
    click.option("--mcp-config", "mcp_files", type=click.Path(), multiple=True, help="One more file of MCP servers."),
    click.option("--tool-search", metavar="on|auto|auto:N|off", help="When tools are deferred. Default: on."),
    click.option("--model", metavar="ID", help="The model, which decides how tools are deferred."),
    click.option("--offline", is_flag=True, help="Start no server: use the snapshot."),
    click.option("--principal", metavar="NAME", help="Whom the agent acts for."),
    click.option("--group", "groups", metavar="NAME", multiple=True, help="A group that the principal is in."),
    click.option("--label", "labels", metavar="WORD", multiple=True, help="A label that the conversation has."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def with_agent_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the agent options to a command, which receives them as one `Options`, its first argument."""

    @wraps(command)
    def invoke(**given: Any) -> Any:
        ours = {name: given.pop(name) for name in Options.__struct_fields__[1:]}
        project = click.get_current_context().find_object(Project)
        assert project is not None
        return command(Options(project, **ours), **given)

    decorated: Callable[..., Any] = invoke
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated
