"""The click program: global options, the table of commands, and errors without tracebacks."""

from typing import TYPE_CHECKING, Any

import click

from capgraph.cli.entry import load
from capgraph.cli.output import errors_reported, prepare_streams
from capgraph.core.diagnostics import did_you_mean
from capgraph.core.version import __version__

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMMANDS = {
    "See": {
        "show": ("graph", "Every tool with its state, cost and reason."),
        "explain": ("graph", "One tool's way through the stages."),
        "request": ("request", "The tools[] array, exactly as it is sent."),
        "search": ("search", "What ToolSearch would find."),
        "check": ("check", "The verdict on a call. Runs nothing."),
    },
    "Act": {
        "call": ("call", "Run one call through the executor."),
        "exec": ("exec", "Run any command in the project's sandbox."),
        "run": ("run", "Run an agent."),
        "undo": ("undo", "Take back the latest turn or call that changed the project."),
        "approvals": ("approvals", "List the calls that wait for approval, and answer them."),
        "serve": ("serve", "Be one MCP server in front of all the configured ones."),
        "hook": ("hook", "Judge a call for Claude Code, Codex, Gemini CLI or OpenCode."),
    },
    "Review": {
        "lint": ("lint", "Find faults in the configuration."),
        "test": ("test", "Check a file of policy expectations."),
        "snapshot": ("snapshots", "Record the servers' tools, for use offline."),
        "diff": ("snapshots", "Capability changes since a git ref."),
        "report": ("report", "Write the whole graph as an HTML page."),
        "log": ("log", "What was decided, and which rules would spare prompts."),
    },
    "Set up": {
        "init": ("setup", "Write a starter capgraph.toml."),
        "install": ("setup", "Put your coding agents under the policy."),
        "uninstall": ("setup", "Put their settings back."),
        "trust": ("trust", "Approve a project's servers, hooks and allow rules."),
        "login": ("login", "Sign in to a remote MCP server."),
        "prune": ("prune", "Delete old conversations and audit lines."),
        "doctor": ("doctor", "Probe the configuration, servers, sandbox and hosts."),
    },
}
"""By the heading in `--help`: each command's module in `commands`, and its summary.

Commands share a module only if they need the same imports, which are most of a command's time.
"""
_BY_NAME = {name: entry for group in COMMANDS.values() for name, entry in group.items()}
_QUOTED = {
    "check": "check Bash 'ls -la'",
    "call": "call Bash 'ls -la'",
    "run": "run 'What does this project do?'",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_BY_NAME)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _BY_NAME:
            if not ctx.resilient_parsing and (near := did_you_mean(cmd_name, (*_BY_NAME, "--help", "--version"))):
                ctx.fail(f"No such command {cmd_name!r}. Did you mean {near}?")
            return None
        command: click.Command = getattr(load(f"cli.commands.{_BY_NAME[cmd_name][0]}"), cmd_name)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, group in COMMANDS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(9), summary) for name, (_, summary) in group.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        """Complete from the table of commands, because click would import every command to do so."""
        from click.shell_completion import CompletionItem

        commands = [CompletionItem(name, help=_BY_NAME[name][1]) for name in _BY_NAME if name.startswith(incomplete)]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with errors_reported():
                return super().invoke(ctx)
        except click.UsageError as error:
            option = error.option_name if isinstance(error, click.NoSuchOption) else ""
            if option in ("-C", "--trust"):
                ctx.fail(f"{option} goes before the command: capgraph [-C DIR] [--trust] COMMAND")
            is_split = len(option) == 2 or "extra argument" in error.message
            if is_split and (example := _QUOTED.get(ctx.invoked_subcommand or "")):
                ctx.fail(f"{error.message.rstrip('.')}. Put text of several words in quotes: capgraph {example}")
            raise


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option(
    "-C",
    "root",
    type=click.Path(exists=True, file_okay=False),
    help="The project's folder. Default: the nearest with a policy file, from here up to the top of the repository.",
)
@click.option("--trust", is_flag=True, help="Trust the project for this one invocation.")
@click.version_option(__version__, prog_name="capgraph")
def capgraph(root: str | None, trust: bool) -> None:
    """Which tools an agent may see, which calls may happen, and why.

    Exit status: 0 success or allow; 1 deny, findings or a failed tool; 2 bad usage or configuration; 3 would ask.
    """


def main() -> None:
    prepare_streams()
    capgraph(prog_name="capgraph")
