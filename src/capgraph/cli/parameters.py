"""The options that several commands share, as click declares and passes them."""

import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import click

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.cli.options import Options, Project
from capgraph.config.load import load_config
from capgraph.config.scopes import find_root
from capgraph.core.agents import ROLES
from capgraph.core.rules import MODES
from capgraph.core.settings import FLAGS
from capgraph.core.tools import PLATFORMS

Command = Callable[..., Any]

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask first. Nor does it ask without a terminal.")
allow_option = click.option("--allow", metavar="RULE", multiple=True, help="One more allow rule.")
deny_option = click.option("--deny", metavar="RULE", multiple=True, help="One more deny rule.")
_file_option = partial(click.option, type=click.Path(), multiple=True)
settings_option = _file_option("--settings", "settings_files", help="One more settings file.")
mcp_config_option = _file_option("--mcp-config", "mcp_files", help="One more file of MCP servers.")


def _agent_names(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """Tab completion. Bash inserts a name unquoted, so names with shell syntax in them are left out."""
    root = ctx.find_root().params.get("root")
    agents = BUILTIN_AGENTS.keys() | load_config(root if isinstance(root, str) else find_root(".")).agents.keys()
    return sorted(name for name in agents if name.startswith(incomplete) and re.fullmatch(r"[\w.:-]+", name))


_FLAG = click.Choice(tuple(FLAGS))
_AGENT_OPTIONS = (
    click.option("--agent", metavar="NAME", shell_complete=_agent_names, help="Default: the plain main thread."),
    click.option("--as", "role", type=click.Choice(ROLES), help="Default: subagent with --agent, else main."),
    click.option("--mode", type=click.Choice(MODES), help="The main thread's permission mode."),
    click.option("--platform", type=click.Choice(PLATFORMS), help="Default: this one."),
    click.option("--flag", "flags_on", type=_FLAG, multiple=True, help="Turn a feature on."),
    click.option("--no-flag", "flags_off", type=_FLAG, multiple=True, help="Turn a feature off."),
    click.option("--headless", is_flag=True, help="A run that nobody attends."),
    click.option("--simple", is_flag=True, help="A simplified run: Bash, Read and Edit."),
    allow_option,
    deny_option,
    settings_option,
    mcp_config_option,
    click.option("--tool-search", metavar="on|auto|auto:N|off", help="When tools are deferred. Default: on."),
    click.option("--model", metavar="ID", help="The model, which decides how tools are deferred."),
    click.option("--offline", is_flag=True, help="Start no server: use the snapshot."),
    click.option("--principal", metavar="NAME", help="Whom the agent acts for."),
    click.option("--group", "groups", metavar="NAME", multiple=True, help="A group that the principal is in."),
    click.option("--label", "labels", metavar="WORD", multiple=True, help="A label that the conversation has."),
)


def pass_project(command: Command) -> Command:
    """Pass a command the project that the global options choose, as its first argument."""

    @wraps(command)
    def invoke(**given: Any) -> Any:
        chosen = click.get_current_context().find_root().params
        return command(Project.chosen(chosen["root"], trust=chosen["trust"]), **given)

    return invoke


def with_agent_options(command: Command) -> Command:
    """Add the agent options to a command, which receives them as one `Options`, its first argument."""

    @pass_project
    @wraps(command)
    def invoke(project: Project, /, **given: Any) -> Any:
        ours = {name: given.pop(name) for name in Options.__struct_fields__[1:]}
        return command(Options(project, **ours), **given)

    for option in reversed(_AGENT_OPTIONS):
        invoke = option(invoke)
    return invoke


def confirmed(question: str, *, yes: bool) -> bool:
    """Ask the user to confirm, unless `--yes` was given or stdin is not a terminal."""
    return yes or not sys.stdin.isatty() or click.confirm(question, err=True)
