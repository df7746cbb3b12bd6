"""`capgraph report`."""

import os
import shlex
import time

import click

from capgraph.cli.inspection import listed
from capgraph.cli.options import Options
from capgraph.cli.output import eprint, print_bytes
from capgraph.cli.parameters import with_agent_options
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import counted
from capgraph.review.lint.findings import lint as findings_in
from capgraph.review.reach import Reach
from capgraph.review.report.content import content
from capgraph.review.report.page import page
from capgraph.system.files import write_atomic


@click.command()
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, allow_dash=True), help="The file, or - for stdout."
)
@with_agent_options
def report(options: Options, output: str) -> None:
    """Write every agent's tools, their trails and cost, delegation and lint findings as one HTML page.

    The page needs no other file and makes no network request. --agent picks the agent that it opens on.
    """
    setup = listed(options, options.setup(), everyone=True)
    eprint(*setup.diagnostics)
    reach = Reach(setup)
    findings = findings_in(reach, options.as_written(setup.config))
    agents = reach.agents(options.agent, options.role, options.mode)
    data = content(agents, reach, findings, made=_provenance(options), chosen=options.agent)
    if output == "-":
        print_bytes(page(data))
    else:
        _write_page(output, page(data))
        sizes = (counted(len(data[f"{noun}s"]), noun) for noun in ("agent", "tool", "finding"))
        eprint(f"Wrote {output}: {', '.join(sizes)}.")


def _provenance(options: Options) -> str:
    """When the report was made, and with which options. SOURCE_DATE_EPOCH fixes the time, for a reproducible file."""
    words, context = ["capgraph", *["--trust"] * options.project.trust, "report"], click.get_current_context()
    for option in context.command.params:
        given = context.params.get(option.name or "") if option.name != "output" else None
        for value in given if isinstance(given, tuple) else [given] if given else ():
            private = isinstance(option.type, click.Path) and os.path.isabs(value)
            words += [option.opts[0], *([] if value is True else [os.path.basename(value) if private else str(value)])]
    epoch = os.environ.get("SOURCE_DATE_EPOCH", "")
    when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(int(epoch) if epoch.isdecimal() else None))
    return f"Made {when} by `{shlex.join(words)}`"


def _write_page(path: str, html: bytes) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            with open(path, "wb") as stream:
                stream.write(html)
        else:
            write_atomic(path, html)
    except OSError as error:
        raise CapgraphError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
