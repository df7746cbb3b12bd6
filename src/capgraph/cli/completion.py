"""What the shell offers on Tab, beyond what click knows. It reads files, and starts and changes nothing."""

import re

import click

from capgraph.agents.definitions import BUILTIN_AGENTS
from capgraph.config.load import load_config
from capgraph.config.scopes import find_root


def agent_names(ctx: click.Context, _: click.Parameter, incomplete: str) -> list[str]:
    """Bash puts a name on the line unquoted, so one that it would read as syntax is left out."""
    root = ctx.find_root().params.get("root")
    agents = BUILTIN_AGENTS.keys() | load_config(root if isinstance(root, str) else find_root(".")).agents.keys()
    return sorted(name for name in agents if name.startswith(incomplete) and re.fullmatch(r"[\w.:-]+", name))
