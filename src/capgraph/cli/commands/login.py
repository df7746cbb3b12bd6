"""`capgraph login`."""

import os
import webbrowser

import click

from capgraph.cli.event_loop import run_async
from capgraph.cli.options import Project
from capgraph.cli.output import eprint, sanitize
from capgraph.cli.parameters import mcp_config_option, pass_project
from capgraph.config.load import Overrides
from capgraph.core.diagnostics import CapgraphError
from capgraph.mcp import oauth
from capgraph.system.programs import path_outside


@click.command()
@click.argument("server")
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
@mcp_config_option
@pass_project
def login(project: Project, server: str, no_browser: bool, mcp_files: tuple[str, ...]) -> None:
    """Sign in to a remote MCP server with OAuth. The tokens are kept private to you, and are refreshed."""
    config = project.config(Overrides(mcp_files=mcp_files))
    inline = (own for agent in config.agents.values() for own in agent.inline_servers)
    known = {each.name: each for each in (*inline, *config.servers)}
    if server not in known:
        remote = ", ".join(name for name, each in known.items() if each.url)
        advice = f"The remote ones are: {remote}" if remote else "Declare it with a `url` under [mcp.NAME] first"
        raise CapgraphError(f"There is no server {server!r}. {advice}.")

    def open_url(url: str) -> None:
        eprint(f"To sign in, open: {url}")
        if not no_browser:
            # The browser is found by name, and must not be one that a sandboxed command has put in the project.
            os.environ["PATH"] = path_outside(config.workspace.folders)
            webbrowser.open(url)

    run_async(oauth.login(known[server], open_url=open_url))
    print(f"Signed in to {sanitize(server)}.")
