"""`Resource(SERVER:URI)` and `Prompt(SERVER:NAME)`: rules on what MCP servers offer besides tools.

A request for a resource or a prompt is judged as a call of a tool named `Resource` or `Prompt`, so modes, conditions,
hooks, approvals and the log treat it like any other call.

Servers decode and normalise URIs in ways that we cannot see. So a rule that restricts is tried on every form that the
URI could take, and a rule that allows must also cover where `..` leads.
"""

import posixpath
import re
import unicodedata
from collections.abc import Sequence

from capgraph.core.actions import Action, Fetches, Reads
from capgraph.core.calls import PreparedCall
from capgraph.core.graph import plain_name
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool, ToolError
from capgraph.core.text import percent_decoded
from capgraph.core.tools import ItemKind, Json, ToolInfo, ToolSpec
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Matcher


def _tool(name: str, field: str) -> ToolInfo:
    properties = {"server": {"type": "string"}, field: {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return ToolInfo(spec=ToolSpec(name, "", schema), access="actions", main_field=field)


RESOURCE, PROMPT = _tool("Resource", "uri"), _tool("Prompt", "name")


class ResourceMatcher(Matcher):
    """The subject is a server's name and a URI."""

    kind = "resource"
    action = Fetches

    def __init__(self, tool: str, argument: str) -> None:
        super().__init__(tool, argument)
        server, _, name = argument.partition(":")
        self.server, self.name = server.strip().removeprefix("mcp__"), name.strip()

    def matches(self, subject: tuple[str, str]) -> bool:
        server, name = subject
        return self.is_for(server) and wildcard_matches(self.name, name)

    def applies_to(self, action: Fetches, *, granting: bool) -> bool:
        return action.kind == self.kind and (self.grants if granting else self.restricts)(action.server, action.name)

    def grants(self, server: str, name: str) -> bool:
        decoded = _decoded(name)
        return self.matches((server, name)) and (".." not in decoded or self.matches((server, _resolved(decoded))))

    def restricts(self, server: str, name: str) -> bool:
        decoded = _decoded(name).casefold()
        forms = decoded, _resolved(decoded), _resolved(decoded, query=False), _resolved(name.casefold(), query=False)
        pattern = _decoded(self.name).casefold()
        return self.is_for(server) and any(
            wildcard_matches(pattern, each) for form in forms for each in (form, form.rstrip("/"))
        )

    def is_for(self, server: str) -> bool:
        return wildcard_matches(self.server, server) or wildcard_matches(self.server, plain_name(server))

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        inner = cls.of(narrow.rule)
        return cls.of(wide.rule).matches((inner.server, inner.name))

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        is_ours = isinstance(action, Fetches) and action.kind == cls.kind and "*" not in str(action)
        return [str(action)] if is_ours else []

    def syntax_error(self) -> Advice | None:
        if self.name.startswith("//") or not self.server:
            return "names no server", f"write {self.tool}(SERVER:{self.pattern.lstrip(':')}), with * for every server"
        if not self.name:
            return "has no pattern after the server's name", f"write {self.tool}({self.server}:*)"
        return None


class PromptMatcher(ResourceMatcher):
    kind = "prompt"


def fetching(kind: ItemKind, server: str, name: str, workspace: Workspace) -> PreparedCall:
    """The call that reads a resource or gets a prompt. A template is judged by its text."""
    if kind == "prompt":
        return PreparedCall(PROMPT, {"server": server, "name": name}, (Fetches("prompt", server, name),))
    paths = _paths(name, workspace.root) if kind == "resource" else ()
    actions: list[Action] = [Fetches("resource", server, name), *(Reads(path, guess=True) for path in paths)]
    return PreparedCall(RESOURCE, {"server": server, "uri": name}, tuple(actions))


class Fetch(Tool):
    """Reading a resource or getting a prompt, as a tool that is in no graph. Only the gateway can run it."""

    def __init__(self, kind: ItemKind) -> None:
        self.kind = kind
        self.info = PROMPT if kind == "prompt" else RESOURCE
        self.field = self.info.main_field or ""

    def written(self, text: str) -> Json:
        """The input that `SERVER:URI` or `SERVER:NAME` stands for."""
        server, _, name = text.partition(":")
        if not name or name.startswith("//"):
            raise ToolError(f"Give {self.info.name} its server too, as SERVER:{self.field.upper()}.")
        return {"server": server, self.field: name}

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return fetching(self.kind, arguments["server"], arguments[self.field], context.workspace).actions

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        raise ToolError("Only `capgraph serve` passes resources and prompts on.")


FETCHES = {fetch.info.name: fetch for fetch in (Fetch("resource"), Fetch("prompt"))}


def _paths(uri: str, root: str) -> list[str]:
    """The files that a `file:` URI may mean. Servers differ on the host and the query, and on where a path starts."""
    scheme, slashes, path, query = _parts(re.sub("[\t\r\n]", "", uri.strip()))  # URL parsers drop these
    if scheme.lower() != "file:":
        return []
    texts = {path, path + query, *([path.partition("/")[2]] if len(slashes) == 2 else ())}
    names = {name.lstrip("/") for text in texts for name in (percent_decoded(text), _decoded(text)) if "\0" not in name}
    return sorted({posixpath.normpath(posixpath.join(start, name)) for name in names for start in ("/", root)})


def _parts(uri: str) -> tuple[str, str, str, str]:
    """The scheme, the slashes after it, the host with the path, and the query with the fragment."""
    parts: tuple[str, str, str, str] = re.findall(r"(?s)^([^:/?#]*:)?(/*)([^?#]*)(.*)", uri)[0]
    return parts


def _decoded(uri: str) -> str:
    """Decoded twice, since a server may decode a template's variable again."""
    text = percent_decoded(percent_decoded(uri)).replace("\\", "/")
    return unicodedata.normalize("NFC", re.sub("[\t\r\n]", "", text).strip())


def _resolved(uri: str, *, query: bool = True) -> str:
    scheme, slashes, path, rest = _parts(uri)
    folder = "/" if path.endswith("/") else ""
    return scheme + slashes + posixpath.normpath(f"/{path}").lstrip("/") + folder + (rest if query else "")
