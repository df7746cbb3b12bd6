"""Host patterns, for WebFetch and for the sandbox's proxy."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from capgraph.core.rules import Rule
from capgraph.policy.rules import host_of
from capgraph.policy.wildcards import Ends, wildcard_matches


def domain_matches(pattern: str, host: str, port: int | None = None) -> bool:
    """`*` is every host, and `*.h` every subdomain of `h` but not `h`. Any other `*` stays within one label.

    A pattern that ends in `:port` matches that port only.
    """
    pattern, wanted_port = _split_port(pattern)
    if wanted_port is not None and wanted_port != port:
        return False
    wanted, labels = canonical_host(pattern).split("."), canonical_host(host).split(".")
    if wanted == ["*"]:
        return True
    if wanted[0] == "*" and len(labels) >= len(wanted):
        labels = labels[-len(wanted) :]
    return len(wanted) == len(labels) and all(map(wildcard_matches, wanted, labels))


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


class DomainRules:
    """An index over the `WebFetch(domain:...)` rules of one list."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: Ends[tuple[str, Rule]] = Ends()
        for rule in rules:
            pattern = host_of(rule)
            self._rules.add("", canonical_host(_split_port(pattern)[0]).rpartition("*")[2], (pattern, rule))

    def match(self, host: str, port: int | None = None) -> Rule | None:
        return next(self._matching(host, port), None)

    def naming(self, host: str, port: int | None = None) -> Rule | None:
        """A rule that matches by more than wildcards alone."""
        return next((rule for rule in self._matching(host, port) if _split_port(host_of(rule))[0].strip("*.")), None)

    def _matching(self, host: str, port: int | None) -> Iterator[Rule]:
        candidates = self._rules.candidates(canonical_host(host))
        return (rule for pattern, rule in candidates if domain_matches(pattern, host, port))
