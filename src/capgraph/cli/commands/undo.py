"""`capgraph undo`."""

import sys
from contextlib import closing

import click

from capgraph.cli.options import Project
from capgraph.cli.output import eprint, fail, print_json
from capgraph.cli.parameters import pass_project, yes_option
from capgraph.cli.render import undo_text
from capgraph.undo.checkpoints import Checkpoints
from capgraph.undo.restore import UndoPlan, choose_plan, perform


@click.command()
@click.argument("number", type=click.IntRange(1), required=False)
@click.option("--list", "only_list", is_flag=True, help="Show the latest turns that changed the project.")
@click.option("--json", "as_json", is_flag=True, help="With --list, print JSON.")
@click.option("--redo", is_flag=True, help="Take back the latest undo.")
@click.option("-n", "--dry-run", is_flag=True, help="Show what would change, and change nothing.")
@click.option("--keep-edits", "edits", flag_value="keep", help="Leave the files that were edited since.")
@click.option("--force", "edits", flag_value="discard", help="Undo those too. --redo brings the edits back.")
@yes_option
@pass_project
def undo(
    project: Project,
    number: int | None,
    only_list: bool,
    as_json: bool,
    redo: bool,
    dry_run: bool,
    edits: str | None,
    yes: bool,
) -> None:
    """Put the project back as it was before the latest turn or call that changed it, or before turn NUMBER alone.

    Run it again to go further back. Files that the turn did not change are left as they are. If one that it changed
    has been edited since, nothing is undone until you say what becomes of that edit.
    """
    if as_json and not only_list:
        raise click.UsageError("--json goes with --list.")
    with closing(Checkpoints(project.root)) as checkpoints:
        if only_list:
            return _list(checkpoints, as_json)
        chosen = choose_plan(checkpoints, number, redo=redo)
        if not (chosen and chosen.changes):
            fail(undo_text.nothing_to("redo" if redo else "undo", checkpoints))
        chosen = chosen.keeping_edits() if edits == "keep" else chosen
        print(f"{undo_text.headline(chosen)}:", *undo_text.plan_lines(chosen), sep="\n", flush=True)
        if dry_run:
            return None
        if not (agreed := _agreed(chosen, asks=sys.stdin.isatty() and not yes, forced=edits == "discard")):
            fail("Nothing was changed.")
        if failures := perform(checkpoints, agreed):
            fail(*failures)
    print("Done." if chosen.turn.is_undo else "Done. `capgraph undo --redo` takes it back.")
    return None


def _agreed(chosen: UndoPlan, *, asks: bool, forced: bool) -> UndoPlan | None:
    """The plan that the user agrees to, if any."""
    if not chosen.changes:
        return None
    if forced or not chosen.later_edits:
        return chosen if not asks or click.confirm("Go ahead?", err=True) else None
    if not asks:
        eprint("That would discard later edits. Pass --keep-edits to undo only the rest, or --force to undo it all.")
        return None
    choices = click.Choice(["keep", "discard", "cancel"])
    answer = click.prompt("Keep or discard the later edits?", type=choices, default="cancel", err=True)
    return {"keep": chosen.keeping_edits(), "discard": chosen}.get(answer)


def _list(checkpoints: Checkpoints, as_json: bool) -> None:
    turns = undo_text.recent(checkpoints)
    if as_json:
        fields = ("number", "label", "time", "undone")
        listed = [{name: getattr(turn, name) for name in fields} | {"paths": sorted(turn.changes)} for turn in turns]
        print_json({"turns": listed})
    else:
        print("\n".join(map(undo_text.turn_line, turns)) or undo_text.nothing_to("undo", checkpoints))
