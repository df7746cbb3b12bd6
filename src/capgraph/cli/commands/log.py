"""`capgraph log`."""

import re
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import datetime
from functools import cache
from typing import get_args

import click
from msgspec import json
from msgspec.structs import asdict

from capgraph.agents.setup import Setup
from capgraph.cli.options import Project
from capgraph.cli.output import one_line, print_json
from capgraph.cli.parameters import json_option, pass_project
from capgraph.core.text import counted, elided, some
from capgraph.core.tools import Json
from capgraph.executor.audit import AuditLog, AuditOutcome
from capgraph.executor.prepare import AgentView
from capgraph.review.log import Selection, Suggestion, Summary, deciding, decisions, subject, suggest, summarise
from capgraph.system.folders import project_folder

_SHOWN = 30
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 24 * 3600}


def _moment(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    if ago := re.fullmatch(r"(\d{1,9})([smhd])", text):
        return time.time() - int(ago[1]) * _UNITS[ago[2]]
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        raise click.BadParameter("give an age such as 30m, 2h or 7d, or a date such as 2026-07-28") from None


@click.command()
@click.option("--since", metavar="AGE|DATE", callback=_moment, help="Such as 30m, 2h, 7d or 2026-07-28.")
@click.option("--host", metavar="GLOB", help="The product that the call came through.")
@click.option("--principal", metavar="GLOB", help="Whom the agent worked for.")
@click.option("--agent", metavar="GLOB", help="The agent's name.")
@click.option("--tool", metavar="GLOB", help="Such as Bash or 'mcp__git__*'.")
@click.option("--outcome", type=click.Choice(get_args(AuditOutcome)), help="What became of the call.")
@click.option("--conversation", metavar="GLOB", help="The conversation's id.")
@click.option("-n", "--last", type=click.IntRange(0), help=f"Show this many. Default: {_SHOWN}, or all as JSON.")
@click.option(
    "--suggest", "suggests", is_flag=True, help="Propose rules that would remove the commonest prompts. Writes nothing."
)
@json_option
@pass_project
def log(
    project: Project, /, since: float | None, last: int | None, suggests: bool, as_json: bool, **globs: str
) -> None:
    """Show what the hook, the gateway and runs decided in this project, with a summary."""
    audit = AuditLog(project_folder(project.root, "audit.jsonl"))
    lines = list(filter(Selection(since, **globs).matches, audit.entries()))
    if suggests:
        found = _suggestions(Setup.of(project.config()), lines)[: _SHOWN if last is None else last]
        return print_json({"suggestions": found}) if as_json else print("\n".join(_suggestion_text(found)))
    if as_json:
        return print_json({"entries": _tail(lines, last), "summary": summarise(lines)})
    if not lines:
        return print(f"No such call is in {one_line(audit.path)}.")
    rows = _rows(_tail(decisions(lines), _SHOWN if last is None else last))
    return print("\n".join([*rows, "", *_summary_text(summarise(lines))]).lstrip("\n"))


def _tail(lines: Sequence[Json], count: int | None) -> Sequence[Json]:
    return lines if count is None else lines[max(0, len(lines) - count) :]


def _suggestions(setup: Setup, lines: Sequence[Json]) -> list[Suggestion]:
    @cache
    def view_of(agent: str) -> AgentView:
        return setup.view(setup.agent(agent if agent in setup.definitions else None, "main", "default"))

    with closing(setup.sandboxes):
        return suggest(lines, view_of)


def _rows(lines: Sequence[Json]) -> Iterator[str]:
    """A line for each decision, with the reason below unless the rules simply allowed the call."""
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 200
    cells = [
        [
            time.strftime("%m-%d %H:%M:%S", time.localtime(line["time"])),
            one_line("/".join(filter(None, [line.get("host"), line.get("principal"), _agent(line)])) or "-"),
            "failed" if line.get("failed") else line["outcome"],
            one_line(line["tool"]),
        ]
        for line in lines
    ]
    widths = [min(32, max(map(len, column))) for column in zip(*cells, strict=True)]
    for line, row in zip(lines, cells, strict=True):
        start = "  ".join(map(str.ljust, row, widths))
        yield elided(f"{start}  {one_line(subject(line))}".rstrip(), width)
        if line["outcome"] != "allowed" or "approved_by" in line:
            whys = dict.fromkeys(reason["why"] for reason in deciding(line) if _is_worth_showing(reason, line))
            notes = [*whys, line.get("detail"), line.get("approval") and f"approval {line['approval']}"]
            if why := "; ".join(filter(None, notes)):
                yield elided(" " * 16 + one_line(why), width)


def _is_worth_showing(reason: Json, line: Json) -> bool:
    return line["outcome"] != "allowed" or "approved" in reason["why"]


def _agent(line: Json) -> str | None:
    return None if line["agent"] == "main" else str(line["agent"])


def _summary_text(summary: Summary) -> Iterator[str]:
    for name, counts in asdict(summary).items():
        text = some([f"{key} {n}" for key, n in counts.items()], 8) if isinstance(counts, dict) else str(counts)
        if text:
            yield f"{name.replace('_', ' ').capitalize():14}  {one_line(text)}"
    if summary.prompts:
        yield "`capgraph log --suggest` proposes rules for the prompts."


def _suggestion_text(found: Sequence[Suggestion]) -> Iterator[str]:
    if not found:
        yield "No allow rule would remove a prompt in the log. Ask rules always ask, and refused calls are left out."
        return
    yield "# Add those that you agree with to `allow` under [permissions] in capgraph.toml, then run `capgraph trust`."
    for each in found:
        rules = " ".join(f"{one_line(json.encode(rule).decode())}," for rule in each.rules)
        example = elided(one_line(each.example), 60)
        yield f"{rules}  # {counted(each.prompts, 'prompt')}, {each.approved} approved: {example}"
