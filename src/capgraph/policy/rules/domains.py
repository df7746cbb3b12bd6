"""`WebFetch(domain:example.com)`: rules on hosts, for WebFetch and for the sandbox's proxy."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from capgraph.core.actions import Action, Connects
from capgraph.core.rules import Rule, Verdict
from capgraph.core.workspace import Workspace
from capgraph.policy.globs import AffixIndex, wildcard_matches
from capgraph.policy.rules.matcher import Advice, Entry, Key, Matcher, fixed_start

_PUBLIC_HOST = r"(?:[\w*-]+\.)+(?!(?:localhost|local|internal|lan|home|arpa)$)[a-z][a-z0-9-]+"


class DomainMatcher(Matcher):
    """`*` is every host, and `*.h` every subdomain of `h` but not `h`. Any other `*` stays within one label.

    A pattern that ends in `:port` matches that port only. People also write the host bare, or as a URL.
    """

    kind = "domain"

    def __init__(self, tool: str, argument: str) -> None:
        address, _, self._url_path = argument.removeprefix("domain:").strip().split("://", 1)[-1].partition("/")
        super().__init__(tool, address)
        host, self.port = _split_port(address)
        self.host = canonical_host(host)

    @property
    def may_be_private(self) -> bool:
        """Whether the host may be private. A connection to a private host is refused unless a rule names the host."""
        return self.host != "*" and not re.fullmatch(_PUBLIC_HOST, self.host)

    def matches(self, subject: tuple[str, int | None]) -> bool:
        host, port = subject
        if self.port is not None and self.port != port:
            return False
        wanted, labels = self.host.split("."), canonical_host(host).split(".")
        if wanted[0] == "*" and len(labels) >= len(wanted):
            labels = labels[-len(wanted) :]
        return len(wanted) == len(labels) and all(map(wildcard_matches, wanted, labels))

    @classmethod
    def covers(cls, wide: Entry, narrow: Entry, workspace: Workspace) -> bool:
        outer, inner = cls.of(wide.rule), cls.of(narrow.rule)
        if outer.host == "*" and narrow.listing == "allow" and inner.may_be_private:
            return False
        # A leading `*` stands for any number of labels, so only another leading `*` can cover it.
        spans = inner.host.split(".")[0] != "*" or outer.host.split(".")[0] == "*"
        return spans and outer.matches((inner.host, inner.port))

    @classmethod
    def suggest(cls, action: Action, workspace: Workspace) -> list[str]:
        if isinstance(action, Connects) and "*" not in action.host:
            host = canonical_host(action.host)
            if action.private and action.port:  # the other ports of such a host are other services
                host = f"[{host}]:{action.port}" if ":" in host else f"{host}:{action.port}"
            return [f"WebFetch(domain:{host})"]
        return []

    def syntax_error(self) -> Advice | None:
        if re.fullmatch(r"[\w*.:\[\]-]+", self.pattern) and self.pattern.strip(".:[]"):
            return None
        return "names no host", "write it as WebFetch(domain:example.com)"

    def why_not_granting(self) -> Advice | None:
        if self._url_path.strip("*"):
            return "rules go by host, which is more than this URL", f"write WebFetch(domain:{self.pattern})"
        return None

    def warnings(self, rule: Rule, verdict: Verdict) -> Iterable[Advice]:
        if rule.argument != f"domain:{self.pattern}":
            yield f"{rule} is read as WebFetch(domain:{self.pattern})", f"write WebFetch(domain:{self.pattern})"

    @classmethod
    def keys(cls, entry: Entry, workspace: Workspace) -> list[Key]:
        return [fixed_start(entry.rule.tool, *reversed(cls.of(entry.rule).host.split(".")))]


class DomainRules:
    """An index over the domain rules of one list."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: AffixIndex[Rule] = AffixIndex()
        for rule in rules:
            self._rules.add("", DomainMatcher.of(rule).host.rpartition("*")[2], rule)

    def match(self, host: str, port: int | None = None) -> Rule | None:
        return next(self._matching(host, port), None)

    def naming(self, host: str, port: int | None = None) -> Rule | None:
        """A rule that matches by more than wildcards alone."""
        return next((rule for rule in self._matching(host, port) if DomainMatcher.of(rule).host.strip("*.")), None)

    def _matching(self, host: str, port: int | None) -> Iterator[Rule]:
        candidates = self._rules.candidates(canonical_host(host))
        return (rule for rule in candidates if DomainMatcher.of(rule).matches((host, port)))


def canonical_host(host: str) -> str:
    """One spelling for each host: lower case, ASCII, with no brackets and no final dot."""
    host = host.strip().strip("[]").lower()
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.rstrip(".")


def _split_port(pattern: str) -> tuple[str, int | None]:
    host, colon, port = pattern.rpartition(":")
    if not colon or (":" in host and not host.endswith("]")):  # a bare IPv6 address
        return pattern, None
    if port == "*":
        return host, None
    return (host, int(port)) if port.isdecimal() and len(port) <= 5 else (pattern, None)
