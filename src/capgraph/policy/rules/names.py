"""`Tool`, `mcp__server` and globs: which tools a rule's name reaches. Assembly and the judges both go by this."""

from collections.abc import Iterable, Iterator, Sequence

from capgraph.core.graph import plain_name, prefix_of
from capgraph.core.rules import Rule
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.policy.globs import WildcardIndex
from capgraph.policy.rules.matcher import Matcher

_LONGEST_WIRE_NAME = 64


class WholeToolMatcher(Matcher):
    """A rule with no argument, which covers every call. `ToolNames` matches its name, as it does any rule's."""

    kind = "whole"


class ToolNames:
    """An index of rules by name: a tool's, a server's or a glob. Arguments are ignored.

    A server's tools are known by their identity, never by the shape of their names. Where a name could mean two
    things, a list that restricts reads it both ways, and a `granting` list only the narrow way.
    """

    def __init__(self, rules: Iterable[Rule], *, granting: bool = False) -> None:
        self._granting = granting
        self._rules = tuple(rules)
        self._names: WildcardIndex[int] = WildcardIndex()
        self._servers: dict[str, list[int]] = {}
        self._known: dict[tuple[str, str | None, str | None], tuple[Rule, ...]] = {}
        for at, rule in enumerate(self._rules):
            self._names.add(rule.tool, at)
            if rule.tool.startswith("mcp__"):
                self._servers.setdefault(rule.tool.removeprefix("mcp__"), []).append(at)

    def match(self, tool: ToolInfo) -> Rule | None:
        """The first rule that names the tool."""
        rules = self.matching(tool)
        return rules[0] if rules else None

    def matching(self, tool: ToolInfo) -> tuple[Rule, ...]:
        """Every rule that names the tool, in the order given."""
        if not self._rules:
            return ()
        identity = (tool.spec.name, tool.server, tool.raw_name)
        rules = self._known.get(identity)
        if rules is None:
            rules = self._known[identity] = tuple(self._rules[at] for at in sorted(set(self._search(tool))))
        return rules

    def _search(self, tool: ToolInfo) -> Iterator[int]:
        servers, spellings = self._spellings(tool)
        for spelling in spellings:
            for at in self._names.matching(spelling):
                if not (self._granting and _is_for_another_server(self._rules[at].tool, servers)):
                    yield at
        for server in servers:
            for name in self._server_names(server):
                yield from self._servers.get(name, ())

    def _spellings(self, tool: ToolInfo) -> tuple[set[str], set[str]]:
        """The ways in which a rule may write the tool's server, and the tool itself."""
        if tool.server is None:
            return set(), {tool.name}
        raw = tool.raw_name or tool.name
        plain = plain_name(f"mcp__{tool.server}__{raw}")
        # A tool that did not get its plain name, though that name fits, lost the name to another tool.
        taken = tool.name != plain and tool.name.startswith("mcp__") and len(plain) <= _LONGEST_WIRE_NAME
        if self._granting and taken:
            # If the tool's own name was already plain, it is the server's plain name that belongs to another server.
            granted = {tool.server} if raw == plain_name(raw) else {tool.server, plain_name(tool.server)}
            return granted, {tool.name, f"mcp__{tool.server}__{raw}"}
        servers = {tool.server, plain_name(tool.server)}
        return servers, {tool.name, *(f"mcp__{at}__{name}" for at in servers for name in (raw, plain_name(raw)))}

    def _server_names(self, server: str) -> list[str]:
        """`mcp__a__b` may be a tool of server `a`, so it never grants server `a__b`. Denying `mcp__a` hits both."""
        parts = server.split("__")
        if self._granting:
            return [f"{server}__*", *([server] if len(parts) == 1 else [])]
        return ["__".join(parts[:count]) for count in range(1, len(parts) + 1)]


def tool_named(name: str, servers: Iterable[str] = ()) -> ToolInfo:
    """A tool of which only the name is known. Its server is the longest of `servers` that the name starts with."""
    spec = ToolSpec(name, "", {"type": "object"})
    if not name.startswith("mcp__"):
        return ToolInfo(spec=spec)
    rest = name.removeprefix("mcp__")
    fitting = (server for server in servers if rest.startswith(f"{plain_name(server)}__"))
    server = max(fitting, key=len, default=rest.partition("__")[0])
    return ToolInfo(spec=spec, origin="mcp", server=server, raw_name=rest[len(server) + 2 :])


def any_tool_of(server: str) -> ToolInfo:
    """A stand-in for all of a server's tools. Only a rule on the whole server, or a glob as wide, matches it."""
    return ToolInfo(spec=ToolSpec(prefix_of(server), "", {}), origin="mcp", server=server, raw_name="")


def reaches_server(rules: Sequence[Rule], server: str) -> bool:
    """Whether any of the rules could name a tool of this server, whatever the server turns out to offer."""
    names_one = any(plain_name(rule.tool).startswith(prefix_of(server)) for rule in rules)
    return names_one or ToolNames(rules).match(any_tool_of(server)) is not None


def _is_for_another_server(pattern: str, servers: set[str]) -> bool:
    fixed, star, _ = pattern.partition("*")
    names_a_server = bool(star) and fixed.startswith("mcp__") and "__" in fixed[6:]
    return names_a_server and not any(fixed.startswith(f"mcp__{server}__") for server in servers)
