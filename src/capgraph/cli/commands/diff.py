"""`capgraph diff`."""

import sys

import click
from msgspec.structs import asdict

from capgraph.cli.decorators import json_option
from capgraph.cli.output import FAILED, diagnostic_json, eprint, has_colour, location, print_json
from capgraph.cli.project import Project, pass_project
from capgraph.cli.running import run_async
from capgraph.core.tools import Json
from capgraph.review.diff.changes import Diff, Effect
from capgraph.review.diff.compare import diff
from capgraph.review.diff.render import as_markdown, as_text

_COLOURS: dict[Effect, str] = {"widens": "red", "narrows": "green", "neutral": "cyan"}


@click.command()
@click.argument("ref")
@click.option("--format", "form", type=click.Choice(("text", "json", "markdown")), help="Default: text.")
@click.option("--fail-on", type=click.Choice(("widen", "change")), help="Exit 1 if anything gains power, or changes.")
@click.option("--offline", is_flag=True, expose_value=False, help="Always so: it goes by the snapshots.")
@json_option
@pass_project
def command(project: Project, ref: str, form: str | None, fail_on: str | None, as_json: bool) -> None:
    """Compare what the agents may do in the working tree with what they might at a git REF.

    Both sides are read as if trusted, from the project's files and its snapshot alone. Nothing of either is run.
    """
    if as_json and form not in (None, "json"):
        raise click.UsageError(f"Give either --json or --format {form}.")
    found = run_async(diff(project.root, ref))
    if as_json or form == "json":
        print_json(_as_json(found))
    else:
        eprint(*found.diagnostics)
        print(as_markdown(found) if form == "markdown" else as_text(found, _painted))
    if (fail_on == "widen" and found.widens) or (fail_on == "change" and found.effects):
        sys.exit(FAILED)


def _painted(effect: Effect, word: str) -> str:
    return click.style(word, fg=_COLOURS[effect], bold=True) if has_colour() else word


def _as_json(found: Diff) -> Json:
    return {
        "ref": found.ref,
        "commit": found.commit,
        "widens": found.widens,
        "changes": found.tools,
        "settings": [asdict(change) | {"source": location(change.source)} for change in found.settings],
        "tokens": found.costs,
        "diagnostics": [diagnostic_json(diagnostic) for diagnostic in found.diagnostics],
    }
