"""Which of the user's rules lift a default protection: only those that name the thing."""

import posixpath
from functools import lru_cache

from msgspec.structs import replace

from capgraph.core.rules import Rule
from capgraph.core.workspace import Workspace
from capgraph.policy.defaults import ASKED_READS, DENIED_READS
from capgraph.policy.paths import PathRules, placements
from capgraph.policy.policy import Policy
from capgraph.policy.rules import pattern_of


@lru_cache(maxsize=64)
def lifting(policy: Policy, workspace: Workspace) -> tuple[Rule, ...]:
    """The Read rules that take a path out of `DENIED_READS` and `ASKED_READS`, to be matched as grants.

    An allow, an ask and a `!` exemption each count, if a default still covers its pattern with the wildcards left out.
    So `Read(.env*)` and `Read(~/.ssh/config)` lift, and `Read(**)` and `Read(~/**)` do not.
    """
    exemptions = [rule for rule in policy.denying.of_kind("read") if pattern_of(rule).startswith("!")]
    own = (*policy.allowing.of_kind("read"), *policy.asking.of_kind("read"), *exemptions)
    if not own:
        return ()
    defaults = PathRules((*DENIED_READS, *ASKED_READS), workspace, granting=False)
    plain = (replace(rule, argument=pattern_of(rule).removeprefix("!")) for rule in own)
    return tuple(rule for rule in plain if any(map(defaults.match, _without_wildcards(rule, workspace))))


def _without_wildcards(rule: Rule, workspace: Workspace) -> list[str]:
    return [
        posixpath.normpath(posixpath.join(placed.folder, *(name.replace("*", "") for name in placed.names)))
        for placed in placements(rule, workspace, granting=True)
    ]
