"""`capgraph trust`."""

import click

from capgraph.cli.options import Project
from capgraph.cli.output import fail, sanitize
from capgraph.cli.parameters import confirmed, pass_project, yes_option
from capgraph.config.load import Overrides, configure
from capgraph.config.trust import Trust


@click.command()
@click.option("--revoke", is_flag=True, help="Withdraw all trust in this project.")
@click.option(
    "--list", "only_list", is_flag=True, help="Show what waits, and approve nothing. Exits 1 if anything does."
)
@click.option("--forget-approvals", is_flag=True, help='Drop the rules that "always allow" has saved.')
@yes_option
@pass_project
def trust(project: Project, revoke: bool, only_list: bool, forget_approvals: bool, yes: bool) -> None:
    """Show what the project's own files would run or allow, and approve it.

    Each item is approved by a hash of its content, so one that changes waits again. Denies need no trust.
    """
    if forget_approvals:
        print("The saved approvals are forgotten." if Trust(project.root).forget() else "No approvals were saved.")
        if not revoke:
            return
    record = configure(project.root, Overrides(), sound=not revoke).trust
    if revoke:
        print("Trust is withdrawn." if record.revoke() else "This project was not trusted.")
        return
    if not record.pending:
        print("All that this project asks for is trusted." if record.claims else "This project asks for no trust.")
        return

    width = max(len(str(claim.source)) for claim in record.pending)
    print(f"{sanitize(record.root)} asks for:\n")
    for claim in record.pending:
        print(sanitize(f"  {claim.source!s:{width}}  {claim}"))
    print(flush=True)
    if only_list or not confirmed("Trust these?", yes=yes):
        fail("Nothing was approved.")
    record.grant()
    print("Trusted. `capgraph trust --revoke` undoes it.")
