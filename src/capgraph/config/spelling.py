"""Typos in keys and in the names of tools. A misspelt deny or ask rule also applies to the tool that it probably means.

The loader corrects the names of built-ins. All other names wait for `Corrections`, because whether `Cash` is a typo
depends on the tools that code and servers bring later.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property

from msgspec.structs import replace

from capgraph.core.agents import AgentDefinition
from capgraph.core.graph import plain_name
from capgraph.core.rules import Rule
from capgraph.core.tools import BUILTIN_NAMES, ITEM_TOOLS, Catalogue
from capgraph.policy.policy import Policy
from capgraph.policy.rules.names import ToolNames
from capgraph.policy.rules.resources import ResourceMatcher

COMMENT_KEYS = ("$", "_", "//", "#")
"""How keys such as `$schema` and `_comment` start."""

_BUILTINS = sorted({*BUILTIN_NAMES, *ITEM_TOOLS})
_OTHER_PRODUCTS = frozenset(
    """
    Artifact BashOutput EndConversation EnterWorktree ExitWorktree KillBash KillShell LS LSP ListMcpResourcesTool
    Monitor MultiEdit NotebookRead ReadMcpResourceTool ScheduleWakeup Skill SlashCommand TaskGet TodoRead WebSearch
    Workflow
    """.split()  # noqa: SIM905
)


def fold(key: str) -> str:
    """`defaultMode`, `default_mode` and `Default-Mode` are one key."""
    return "".join(key.split()).lower().replace("_", "").replace("-", "")


def near_miss(word: str, known: Collection[str]) -> str | None:
    """The known word that is one typo away, or two for a long word.

    This is narrower than `did_you_mean` on purpose: a near miss stops commands, so it must not fire on the keys of
    other products.
    """
    word = fold(word)
    for typos in (1, 2):
        for candidate in known:
            folded = fold(candidate)
            if (typos == 1 or min(len(word), len(folded)) > 6) and _within(word, folded, typos):
                return candidate
    return None


def _within(a: str, b: str, typos: int) -> bool:
    """Whether at most `typos` insertions, deletions, replacements or swaps turn one word into the other."""
    if abs(len(a) - len(b)) > typos:
        return False
    same = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
    if same is None:
        return True
    if not typos:
        return False
    a, b = a[same:], b[same:]
    edits = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        edits.append((a[2:], b[2:]))
    return any(_within(x, y, typos - 1) for x, y in edits)


def is_known(word: str) -> bool:
    """Whether a rule names a built-in, another product's tool or an MCP tool."""
    name = word.partition("(")[0].strip()
    return name in _BUILTINS or name in _OTHER_PRODUCTS or name == "Task" or name.startswith("mcp__")


def builtin_meant(name: str) -> str | None:
    """The built-in that a name is a typo for."""
    return None if is_known(name) or "*" in name else near_miss(name, _BUILTINS)


class Corrections:
    """Corrects rules against one catalogue. Results are cached, and a correct value comes back as the same object."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self._policies: dict[Policy, Policy | None] = {}
        self._disallowed: dict[int, tuple[AgentDefinition, AgentDefinition]] = {}

    def policy(self, policy: Policy) -> Policy:
        if policy not in self._policies:
            if len(self._policies) >= 256:
                self._policies.clear()
            self._policies[policy] = self._corrected(policy)
        return self._policies[policy] or policy

    def definition(self, agent: AgentDefinition) -> AgentDefinition:
        if not agent.disallowed or agent.inline_servers:  # its own servers' tools are not in the catalogue
            return agent
        if id(agent) not in self._disallowed:
            meant = tuple(self._meant(agent.disallowed).values())
            self._disallowed[id(agent)] = agent, replace(agent, disallowed=agent.disallowed + meant) if meant else agent
        return self._disallowed[id(agent)][1]

    def doubts(self, policy: Policy) -> Policy:
        """Correct against a partial catalogue. A near miss may be the name of an unlisted tool, so it only asks."""
        meant = self._tools_meant(_restrictions(policy))
        return policy | Policy(ask=list(meant.values())) if meant else policy

    def _corrected(self, policy: Policy) -> Policy | None:
        conditional = [each for each in policy.rules if not each.grants]
        described = [(Rule(name, name), traits) for name, traits in policy.tools]
        meant = self._meant([*_restrictions(policy), *(rule for rule, _ in described)])
        if not meant:
            return None
        return policy | Policy(
            deny=[meant[rule] for rule in policy.deny if rule in meant],
            ask=[meant[rule] for rule in policy.ask if rule in meant],
            rules=[replace(each, **{each.verdict: meant[each.rule]}) for each in conditional if each.rule in meant],
            quotas=[replace(quota, tool=meant[quota.tool]) for quota in policy.quotas if quota.tool in meant],
            tools=[(meant[rule].tool, replace(traits, trusted=False)) for rule, traits in described if rule in meant],
        )

    def _meant(self, rules: Sequence[Rule]) -> dict[Rule, Rule]:
        items = {rule: self.item_meant(rule) for rule in rules if rule.tool in ITEM_TOOLS and rule.argument}
        return self._tools_meant(rules) | {
            rule: replace(rule, text=f"{rule}, read as {rule.tool}({argument})", argument=argument)
            for rule, argument in items.items()
            if argument
        }

    def item_meant(self, rule: Rule) -> str | None:
        """The argument of a `Resource` or `Prompt` rule, if its server or its prompt's name needs correcting."""
        given, servers = ResourceMatcher.of(rule), self.catalogue.servers
        named = [each for each in servers if given.is_for(each.name)]
        server, name = given.server, given.name
        if not named and "*" not in server and (near := near_miss(server, [each.name for each in servers])):
            named, server = [each for each in servers if each.name == near], near
        if rule.tool == "Prompt" and len(named) == 1:
            name = name.removeprefix(f"{plain_name(named[0].name)}__")  # as the gateway offers it
            prompts = [item.name for item in named[0].items if item.kind == "prompt"]
            name = next(iter(_near(name, prompts)), name) if "*" not in name else name
        return f"{server}:{name}" if (server, name) != (given.server, given.name) else None

    def _tools_meant(self, rules: Iterable[Rule]) -> dict[Rule, Rule]:
        doubtful = [rule for rule in rules if _may_be_misspelt(rule.tool) and rule.tool not in self._names]
        if not doubtful:
            return {}
        index = ToolNames(doubtful)
        matched = {rule for tool in self.catalogue.tools for rule in index.matching(tool)}
        names = {rule: self.candidates(rule.tool) for rule in doubtful if rule not in matched}
        return {
            rule: replace(rule, text=f"{rule}, read as {near[0]}", tool=near[0])
            for rule, near in names.items()
            if len(near) == 1
        }

    def candidates(self, name: str) -> list[str]:
        """The tools and servers that a name which matches nothing may have been meant for."""
        respelt = [meant for spellings in self._spellings if (meant := spellings.get(fold(name)))]
        if not name.startswith("mcp__"):
            return [*_near(name, self._by_server.get("", ())), *respelt]
        server, _, tool = name.removeprefix("mcp__").partition("__")
        if server in self._by_server:
            return [f"mcp__{server}__{each}" for each in _near(tool, self._by_server[server]) if tool not in ("", "*")]
        for near in _near(server, filter(None, self._by_server)):
            if tool not in ("", "*") and (listed := self._by_server[near]):
                return [f"mcp__{near}__{each}" for each in _near(tool, listed)] or respelt
            if len(near) > 3:  # no tool's name confirms the guess, and short names are all alike
                return [f"mcp__{near}" if tool in ("", "*") else f"mcp__{near}__{tool}"]
        return respelt

    @cached_property
    def _spellings(self) -> list[dict[str, str]]:
        """For each server, its names by their folded forms, with all, part or none of the prefix `mcp__server__`."""
        return [
            {fold(f"mcp{server}{end}"): f"mcp__{server}" for end in ("", "*")}
            | {fold(start + raw): f"mcp__{server}__{raw}" for raw in tools for start in ("", server, f"mcp{server}")}
            for server, tools in self._by_server.items()
            if server
        ]

    @cached_property
    def _names(self) -> set[str]:
        return {tool.name for tool in self.catalogue.tools}

    @cached_property
    def _by_server(self) -> dict[str, list[str]]:
        """Each server's own names for its tools. Built-in and Python tools are under ""."""
        tools: dict[str, list[str]] = {plain_name(server.name): [] for server in self.catalogue.servers}
        for tool in self.catalogue.tools:
            tools.setdefault(plain_name(tool.server or ""), []).append(tool.raw_name or tool.name)
        return tools


def _restrictions(policy: Policy) -> list[Rule]:
    conditional = (each.rule for each in policy.rules if not each.grants)
    return [*policy.deny, *policy.ask, *conditional, *(quota.tool for quota in policy.quotas)]


def _may_be_misspelt(name: str) -> bool:
    return "*" not in name.removesuffix("__*") and (name.startswith("mcp__") or not is_known(name))


def _near(word: str, known: Iterable[str]) -> list[str]:
    """The word if it is known, or else its closest near miss, as a list of at most one."""
    known = list(known)
    return [word] if word in known else list(filter(None, [near_miss(word, known)]))
