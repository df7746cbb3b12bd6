"""What the user answered "always allow" to. It is kept with the user, so no file of the project is rewritten."""

import os
from collections.abc import Iterable

from capgraph.config.stored_set import StoredSet
from capgraph.core.rules import Rule
from capgraph.policy.rules.parse import parse_rule


def approvals_store(root: str | os.PathLike[str]) -> StoredSet:
    return StoredSet(root, "approvals.json", "allow")


def remember(root: str | os.PathLike[str], rules: Iterable[Rule | str]) -> None:
    """Add allow rules for this project: all of them, or none if one does not parse."""
    approvals_store(root).add([parse_rule(str(rule)).text for rule in rules])


def forget(root: str | os.PathLike[str]) -> bool:
    """Drop every remembered approval of this project, and say whether there were any."""
    return approvals_store(root).clear()
