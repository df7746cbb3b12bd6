"""The record that describes a host, and the host-neutral values that pass between a host's module and the hook."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from capgraph.config.load import Config, Overrides, configure
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.rules import Mode, Verdict
from capgraph.core.tools import Json
from capgraph.hosts.settings import HostSettings

Moment = Literal["prompt", "before", "after"]
OwnSandbox = Literal["off", "exempts exec", "confines exec"]
"""How the host's own sandbox treats `capgraph exec`. Our sandbox cannot start inside another."""


class HostEvent(Struct, frozen=True, kw_only=True):
    """The user has sent a prompt, or a call is about to run, or has run."""

    host: str
    moment: Moment
    project: str
    """The folder that the host was started in, which chooses the policy. The model has no say in it."""
    cwd: str
    """Where the call's relative paths start. The model may choose this."""
    session: str = ""
    call_id: str = ""
    parent_id: str = ""
    """The id of the enclosing call, if the host reports a part of a call separately."""
    tool: str = ""
    """The host's own name for the tool, or `mcp__SERVER__TOOL`."""
    input: Json = {}
    server: str | None = None
    """The MCP server, if the host names it apart from the tool."""
    mode: Mode | None = None
    agent: str | None = None
    can_ask: bool = False
    """The host would put an ask to a person, and wait for the answer."""
    scratch: tuple[str, ...] = ()
    """The host's folders for this session's plans and long results, which it guards itself."""
    text: str = ""
    """The user's prompt, or the call's result."""
    failed: bool = False

    @property
    def conversation(self) -> str:
        return f"{self.host}-{self.session}"


class HookOptions(Struct, frozen=True):
    """What the hook's command line adds to the event."""

    root: str | None = None
    trust: bool = False
    overrides: Overrides = Overrides()

    def config(self, event: HostEvent) -> Config:
        """The host starts agents itself, so read their files only for an agent's call. The first takes 12 ms."""
        return configure(self.root or ".", self.overrides, trust=self.trust, agent_files=bool(event.agent))


class TranslatedCall(Struct, frozen=True):
    """A host's call, or a part of it such as one file of a patch, expressed as a call of our tool."""

    tool: str
    arguments: Json


class HookAnswer(Struct, frozen=True):
    verdict: Verdict | None = None
    """None leaves the call to the host's own rules."""
    reason: str = ""
    changes: Json = {}
    """Fields of the host's input to replace, such as its command."""
    found: Sequence[str] | None = None
    """After a search: the matches that the model gets in place of its result."""

    @property
    def result(self) -> str | None:
        note = "(The search ran. Files that the policy withholds are left out, and a long list may be cut short.)"
        return None if self.found is None else "\n".join([*(self.found or ["No matches found."]), "", note])


ToolTranslator = Callable[[Json], Sequence[TranslatedCall]]
SearchMatches = Sequence[tuple[str, str]]
"""The result of a search: each file, with the text that the host shows for it."""


class Host(Struct, frozen=True, kw_only=True):
    name: str
    """The value of `--host`, and the name of the host's program."""
    title: str
    settings: type[HostSettings]
    events: Mapping[str, Moment]
    """The host's names for the events that the hook must be wired to."""
    read: Callable[[Json, Moment], HostEvent]
    reply: Callable[[HostEvent, HookAnswer], Json]
    tools: Mapping[str, ToolTranslator]
    """The tools that touch files, commands, the network or agents. A call that translates to nothing is unknown."""
    harmless: frozenset[str]
    """The tools that are left to the host unless a rule names them. A tool in neither list asks."""
    keeps_cwd: bool = False
    """A command's `cd` carries over to the next."""
    own_sandbox: Callable[[HostEvent], OwnSandbox] = lambda event: "off"
    """Read from the host's settings. Otherwise `capgraph exec` detects an outer sandbox, and gives the remedy."""
    result_splitters: Mapping[str, Callable[[str], SearchMatches]] = {}
    """For each search tool, a function that splits its result by file, so that denied files can be taken out."""
    skip_paths: Callable[[Json, Sequence[str]], Json] | None = None
    """For a Grep that can skip files beforehand: the changes to its input that make it skip the given paths."""
    redirects_paths: bool = False
    """The file tools can be redirected to another path, and so can share the sandbox's private /tmp."""


def program() -> str:
    """The absolute path of this installation's `capgraph`, which a rewritten command starts with."""
    started = os.path.abspath(sys.argv[0])
    beside_python = os.path.join(os.path.dirname(sys.executable), "capgraph")
    return started if os.path.basename(started) == "capgraph" else beside_python


def as_tool(tool: str, fixed: Json | None = None, /, **fields: str) -> ToolTranslator:
    """The translation into one call of `tool`. `fields` gives the host's name for each of our fields."""

    def translate(given: Json) -> Sequence[TranslatedCall]:
        renamed = {ours: given[theirs] for ours, theirs in fields.items() if given.get(theirs) is not None}
        return [TranslatedCall(tool, {**(fixed or {}), **renamed})]

    return translate


def path_lines(result: str) -> SearchMatches:
    """For a result with a path on each line. A line of prose names no existing file, so screening drops it."""
    return [(line, line) for line in result.splitlines() if line]


def unchanged(tool: str) -> ToolTranslator:
    return lambda given: [TranslatedCall(tool, given)]


def working_folder(folder: str, relative: object) -> str:
    """The working folder of a call, which may name one relative to `folder`."""
    if not isinstance(relative, str | None):
        raise CapgraphError(f"the call's working folder must be text, and not {relative!r}")
    return os.path.join(folder, relative) if relative else folder
