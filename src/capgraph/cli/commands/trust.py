"""`capgraph trust`."""

import sys

import click

from capgraph.cli.output import FAILED, eprint, sanitize
from capgraph.cli.project import Project, pass_project
from capgraph.config.load import Overrides, configure
from capgraph.config.trust import forget


@click.command()
@click.option("--revoke", is_flag=True, help="Withdraw all trust in this project.")
@click.option(
    "--list", "only_list", is_flag=True, help="Show what waits, and approve nothing. Exits 1 if anything does."
)
@click.option("--forget-approvals", is_flag=True, help='Drop the rules that "always allow" has saved.')
@click.option("-y", "--yes", is_flag=True, help="Do not ask first. Nor does it ask without a terminal.")
@pass_project
def command(project: Project, revoke: bool, only_list: bool, forget_approvals: bool, yes: bool) -> None:
    """Show what the project's own files would run or allow, and approve it.

    Each item is approved by a hash of its content, so one that changes waits again. Denies need no trust.
    """
    if forget_approvals:
        print("The saved approvals are forgotten." if forget(project.root) else "No approvals were saved.")
        if not revoke:
            return
    trust = configure(project.root, Overrides(), sound=not revoke).trust
    if revoke:
        print("Trust is withdrawn." if trust.revoke() else "This project was not trusted.")
        return
    if not trust.pending:
        print("All that this project asks for is trusted." if trust.claims else "This project asks for no trust.")
        return

    width = max(len(str(claim.source)) for claim in trust.pending)
    print(f"{sanitize(trust.root)} asks for:\n")
    for claim in trust.pending:
        print(sanitize(f"  {claim.source!s:{width}}  {claim}"))
    print(flush=True)
    if only_list or (sys.stdin.isatty() and not yes and not click.confirm("Trust these?", err=True)):
        eprint("Nothing was approved.")
        sys.exit(FAILED)
    trust.grant()
    print("Trusted. `capgraph trust --revoke` undoes it.")
