"""`capgraph report`."""

import os

import click

from capgraph.cli.output import print_bytes, tell
from capgraph.cli.running import run_async
from capgraph.cli.viewpoint import Viewpoint, with_viewpoint
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.text import counted
from capgraph.core.tools import Json
from capgraph.review.lint.findings import lint
from capgraph.review.reach import Reach
from capgraph.review.report.content import content
from capgraph.review.report.page import page
from capgraph.system.files import write_atomic


@click.command()
@click.option(
    "-o", "--output", required=True, type=click.Path(dir_okay=False, allow_dash=True), help="The file, or - for stdout."
)
@with_viewpoint
def command(view: Viewpoint, output: str) -> None:
    """Write every agent's tools, their trails and cost, delegation and lint findings as one HTML page.

    The page needs no other file and makes no network request. --agent picks the agent that it opens on.
    """
    data = run_async(_gather(view))
    if output == "-":
        print_bytes(page(data))
    else:
        _write(output, page(data))
        sizes = (counted(len(data[f"{noun}s"]), noun) for noun in ("agent", "tool", "finding"))
        tell(f"Wrote {output}: {', '.join(sizes)}.")


async def _gather(view: Viewpoint) -> Json:
    async with view.connected() as runtime:
        reach = await Reach.of(runtime)
    tell(*reach.diagnostics)
    findings = lint(reach, view.as_written(runtime.config))
    return content(reach.cast(view.agent, view.role, view.mode), reach, findings, chosen=view.agent)


def _write(path: str, html: bytes) -> None:
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device must not be replaced
            with open(path, "wb") as stream:
                stream.write(html)
        else:
            write_atomic(path, html)
    except OSError as error:
        raise CapgraphError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
