"""`check` with options. Without any, the entry point skips click and this module."""

import click

from capgraph.cli.check import ProposedCall, answer, judge
from capgraph.cli.inputs import read_lines
from capgraph.cli.options import Options
from capgraph.cli.output import print_json
from capgraph.cli.parameters import (
    json_option,
    with_agent_options,
)


@click.command()
@click.argument("tool", required=False)
@click.argument("input", default="")
@click.option("--batch", metavar="FILE", help='Judge lines of {"tool", "input"}; - is stdin. One JSON line each.')
@json_option
@with_agent_options
def check(options: Options, tool: str | None, input: str, batch: str | None, as_json: bool) -> None:
    """Say whether a call may happen, part by part. INPUT is a JSON object, or plain text for the tool's main field.

    Nothing runs. Exits 0 for allow, 1 for deny and 3 for ask.
    """
    if batch is not None and tool is None:
        questions = read_lines(batch, ProposedCall, '{"tool": "Bash", "input": "ls"}')
        for decision in judge(options, questions, lenient=True):
            print_json(decision.as_json(), indent=False)
        return
    if tool is None or batch is not None:
        raise click.UsageError("Give either TOOL and INPUT, or --batch FILE.")
    answer(options, tool, input, as_json=as_json)
