"""`[flow]`: what a call brings into a conversation, and what a call may do after untrusted text has come in.

Nothing can tell which of the model's words injected text has steered. So once a conversation has the label
`untrusted`, a call asks if it cannot be undone, or if it sends data to a destination that nobody has vouched for.

The user's messages and trusted results vouch. Their text is cut into whole values, and a destination must equal one
of those values. So `bob@example.com` never vouches for `ob@example.com`, or for `example.com`.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from msgspec import DecodeError, Struct, json

from capgraph.core.actions import Connects, Fetches, Runs
from capgraph.core.calls import PreparedCall
from capgraph.core.messages import ToolResult
from capgraph.core.rules import Reason, Rule
from capgraph.core.tables import UNTRUSTED
from capgraph.core.text import printable, some
from capgraph.core.tools import Json, ToolInfo
from capgraph.policy.context import AgentContext
from capgraph.policy.policy import Policy
from capgraph.policy.rules.domains import DomainMatcher, canonical_host
from capgraph.policy.rules.parameters import ParameterMatcher, matches_address
from capgraph.policy.traits import at_path, default_labels, is_builtin, scalars, traits_of

_MOST_VALUES = 20_000
_LONGEST_VALUE = 300
_WORD = r"""[^\s,;<>()\[\]{}"`“”‘’「」（），。；：、！？]+"""
_PHRASES = (
    r"""["“「`]([^"“”「」`\n]{1,300})["”」`]|(?<!\w)['‘]([^'‘’\n]{1,300})['’](?!\w)""",  # in quotes
    r"(?m)^[ \t*-]*+(?:[^:\n]{1,40}: +)?(.{1,300})$",  # a line, or what follows its label
    r"(?<![\w-])([A-Z][\w-]*+(?: [A-Z0-9][\w-]*+)+)",  # a name of several words
    r"(?<=[\u2e80-\ud7ff])([!-~]{3,300}+)|(?<![!-~])([!-~]{3,300}+)(?=[\u2e80-\ud7ff])",  # amid Chinese
)
_HOST = r"(?:[\w-]+\.)*[\w-]+\.?|\[[0-9a-f:.]+\]"
_URL = rf"(?i)(?:[a-z][a-z0-9+.-]*://)?(?:[^/?#\\\s]*@)?({_HOST})(?::\d+)?(?:[/?#\\]\S*)?"
_LINK = r"""(?i)(?<![\w@.-])(?:https?://|www\.)[^\s<>"'`)\]]+"""
_LOWER = str.maketrans("ABCDEFGHIJKLMNOPQRSTUVWXYZ", "abcdefghijklmnopqrstuvwxyz")


def judge_flow(call: PreparedCall, context: AgentContext, policy: Policy) -> Iterator[Reason]:
    """`policy` includes the conditional rules that hold, since an allow rule may name a destination."""
    origin = context.facts.labels.get(UNTRUSTED)
    if origin is None or not policy.flow.enabled:
        return
    tool, traits = call.tool, traits_of(call.tool, policy)
    rule, after = Rule("[flow]", tool.name, source=policy.flow.source), f"untrusted text came in with {origin}"
    if traits.irreversible and not call.late:
        yield Reason(tool.readable_name, "ask", f"it cannot be undone, and {after}", rule, mandatory=True)
    elif not traits.trusted and tool.access == "unknown" and not call.late:
        why = f"nothing says what it does, and {after}; describe it under [tools] or in @tool"
        yield Reason(tool.readable_name, "ask", why, rule, mandatory=True)
    unvouched = [each.text for each in destinations(call, policy) if not _is_vouched(each, tool, context, policy)]
    if unvouched:
        why = f"neither the user nor a trusted source named that destination, and {after}"
        yield Reason(f"send to {some([printable(text, 120) for text in unvouched])}", "ask", why, rule, mandatory=True)


def _is_vouched(destination: "Destination", tool: ToolInfo, context: AgentContext, policy: Policy) -> bool:
    if not context.facts.vouched.isdisjoint(destination.spellings):
        return True
    host, field = destination.host, destination.field
    for pattern in policy.flow.trusted_destinations:
        if field and matches_address(pattern.lower(), destination.text.lower()):
            return True
        if host and not re.search("[@/]", pattern) and DomainMatcher("WebFetch", pattern).matches((host, None)):
            return True
    if host and policy.allowing.domains.naming(host, 443):
        return True
    rule = policy.allowing.parameter(tool, {field: destination.text}) if field else None
    return rule is not None and bool(ParameterMatcher.of(rule).pattern.strip("*"))


def labels_brought(call: PreparedCall, policy: Policy) -> tuple[str, ...]:
    """The labels that the call's result will put on the conversation."""
    labels = traits_of(call.tool, policy).returns
    if labels is None:
        labels = default_labels(call.tool) if policy.flow.enabled else ()
    actions = [call.late] if call.late else call.actions
    fetches = any(
        isinstance(each, Connects | Fetches) or (isinstance(each, Runs) and each.uses_network) for each in actions
    )
    return (*labels, *([UNTRUSTED] if fetches else ()))


def values_vouched(call: PreparedCall, result: ToolResult, policy: Policy) -> set[str]:
    """The values that a result vouches for. Of the built-ins only AskUserQuestion vouches: a model can write files."""
    traits = traits_of(call.tool, policy)
    if result.is_error or (is_builtin(call.tool) and call.tool.name != "AskUserQuestion"):
        return set()
    if is_builtin(call.tool) or (traits.trusted and traits.returns == ()):
        return _values_returned(result, call.arguments)
    return _values_returned(result, call.arguments, traits.vouches) if traits.vouches else set()


# Destinations


class Destination(Struct, frozen=True):
    text: str
    field: str | None = None
    """The input field that names the destination. None for a host that is connected to: any URL on it vouches."""

    @property
    def host(self) -> str | None:
        return _host_of(self.text) if self.field else canonical_host(self.text)

    @property
    def spellings(self) -> list[str]:
        """The values that vouch for the destination. A URL in a field needs that very URL, or else its bare host."""
        if self.field is None:
            return [f"//{self.host}"]
        return [_normal(self.text), *filter(None, [self.host])]


def destinations(call: PreparedCall, policy: Policy) -> list[Destination]:
    found: list[Destination] = []
    for action in [call.late] if call.late else call.actions:
        if isinstance(action, Connects):
            found.append(Destination(action.host))
        elif isinstance(action, Runs):
            found += map(Destination, action.hosts)
    if not call.late and (fields := traits_of(call.tool, policy).sends_to):
        found += (each for field in fields for each in _destinations_in(field, call.arguments))
        # A link in a message sends data too, when a preview fetches it or a reader follows it.
        for text in scalars([value for name, value in call.arguments.items() if name not in fields]):
            found += (Destination(_host_of(link.rstrip(".,;:!?")) or link) for link in re.findall(_LINK, text))
    return list(dict.fromkeys(found))


def _destinations_in(field: str, arguments: Json) -> Iterator[Destination]:
    """Each address in a field, in a list or as an object's key. `"Lee, Bo" <bo@example.com>` gives the address."""
    given = at_path(arguments, field)
    for value in dict.fromkeys((*scalars(given), *sorted(addresses_among(scalars(given, keys=True))))):
        bare = re.sub(r'"[^"@<>]{0,200}" ?(?=<)', "", value)
        for piece in re.split(r"[,;\n]" if "://" not in bare else r"\s|[,;](?=\w{1,20}://)", bare):
            named = re.fullmatch(r"[^<>@]*<([^<>]+)>\s*", piece)
            if address := (named[1] if named else piece).strip():
                yield Destination(address, field)


def _host_of(text: str) -> str | None:
    """The host of a URL, with or without its scheme. An email address has none: it does not vouch for its domain."""
    has_scheme = "://" in text
    found = re.fullmatch(_URL, text) if has_scheme or ("." in text and "@" not in text.partition("/")[0]) else None
    return canonical_host(found[1]) if found else None


# Values that vouch


def values_in(text: str) -> set[str]:
    """The words and phrases of a text, and `//host` for each of them that names a host."""
    words = (re.sub(r"['’]s$", "", word.strip(".:!?'*_|")) for word in re.findall(_WORD, text))
    phrases = (found[found.lastindex or 0] for pattern in _PHRASES for found in re.finditer(pattern, text))
    values = set()
    for value in islice((*words, *phrases), _MOST_VALUES):
        if 0 < len(value) <= _LONGEST_VALUE:
            values.add(_normal(value.rstrip(". ")))
            if "." in value and (host := _host_of(value)):
                values.add(f"//{host}")
    return values


def _values_returned(result: ToolResult, arguments: Json, fields: Iterable[str] | None = None) -> set[str]:
    """The values in a result, or in some fields of it, less any that the model put into the call."""
    data = _unwrapped(result.text if result.structured is None else result.structured)
    if fields is None:
        texts = list(scalars(data, keys=True))
    else:
        texts = [text for name in fields for text in scalars(_named(data, name))]
    values = {value for text in texts[:_MOST_VALUES] for value in (_normal(text), *values_in(text))}
    written = "\n".join(scalars(arguments, keys=True)).translate(_LOWER)
    return {value for value in values if len(value) <= _LONGEST_VALUE and value.removeprefix("//") not in written}


def addresses_among(values: Iterable[str]) -> set[str]:
    """The values that could be a mail address, a host or an account."""
    return {value for value in values if " " not in value and re.search(r"@|\.[a-z]|\d{6}", value)}


def _unwrapped(data: object) -> object:
    """A result's JSON, out of the text and the MCP content blocks that servers and hosts put it in."""
    if isinstance(data, str):
        with suppress(DecodeError, RecursionError, UnicodeError):
            return _unwrapped(inner) if isinstance(inner := json.decode(data), str | list | dict) else data
    if isinstance(data, dict) and (data.keys() == {"result"} or data.get("type") == "text"):
        return _unwrapped(data.get("result", data.get("text")))
    if isinstance(data, dict) and isinstance(data.get("content"), list):
        return {**data, "content": _unwrapped(data["content"])}
    return [_unwrapped(item) for item in data] if isinstance(data, list) else data


def _named(value: object, name: str) -> list[object]:
    """The values of every field of this name, at any depth."""
    if isinstance(value, dict):
        return [item if key == name else _named(item, name) for key, item in value.items()]
    return [_named(item, name) for item in value] if isinstance(value, list) else []


def _normal(value: str) -> str:
    """A value's canonical spelling. Lower only ASCII, so that no Unicode lookalike folds into an ASCII letter."""
    return re.sub(r"^(?:https?://|mailto:|[#@](?=\w))", "", " ".join(value.translate(_LOWER).split())).rstrip("/")
