"""Whether a command may connect to a host: first by its name, and then by the address that the name leads to."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

from capgraph.core.actions import Action, Connects
from capgraph.core.rules import Decision
from capgraph.policy.domains import DomainRules, canonical_host
from capgraph.sandbox.boundary import Boundary, cite

Address = IPv4Address | IPv6Address
Authorise = Callable[[Action], Awaitable[Decision]]
Resolve = Callable[[str, int], Awaitable[Sequence[str]]]

_TRANSLATED = ip_network("64:ff9b::/96")
_METADATA = frozenset(map(ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254")))
"""Cloud services that hand out credentials, beyond those with link-local addresses."""


class Refused(Exception):
    """Its text says why, and what would allow it."""


def plain(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv4Address):
        return address
    translated = IPv4Address(int(address) & 0xFFFFFFFF) if address in _TRANSLATED else None
    return address.ipv4_mapped or address.sixtofour or translated or address


def classify(address: Address) -> Literal["public", "private", "special"]:
    """A private address needs a rule that names its host. A special one needs a rule that names the address."""
    address = plain(address)
    if address.is_loopback:
        return "private"
    if address in _METADATA or any(
        (address.is_link_local, address.is_multicast, address.is_unspecified, address.is_reserved)
    ):
        return "special"
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return "public" if address.is_global and not site_local else "private"


def literal(host: str) -> Address | None:
    """The address that a host is a spelling of, such as `0x7f.1`."""
    try:
        return ip_address(host) if ":" in host else IPv4Address(socket.inet_aton(host))
    except (OSError, ValueError):
        return None


async def system_resolver(host: str, port: int) -> Sequence[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


class Gate:
    """For one command. An answer holds until it ends."""

    def __init__(self, boundary: Boundary, authorise: Authorise | None, resolve: Resolve = system_resolver) -> None:
        self._allowed = DomainRules(boundary.allowed_domains)
        self._denied = DomainRules(boundary.denied_domains)
        self._asked = boundary.policy.asking.domains
        self._strict = boundary.settings.strict_allowlist
        self._authorise, self._resolve = authorise, resolve
        self._answers: dict[Connects, Decision] = {}
        self._asking = asyncio.Lock()

    async def admit(self, host: str, port: int) -> list[Address]:
        """The addresses that may be connected to. Raises `Refused`, or `OSError` if the name leads nowhere."""
        address = literal(host := canonical_host(host))
        host = str(plain(address)) if address else host
        self._check_denies(host, port)
        if address:
            await self._check_addresses(host, port, [address], approved=False)
            return [address]
        # This comes before the look-up, since a name alone can carry data out.
        await self._check(Connects(host, port, private=host.rpartition(".")[2] == "localhost"))
        addresses = [ip_address(text) for text in await self._resolve(host, port)]
        await self._check_addresses(host, port, addresses, approved=True)
        return addresses

    async def _check_addresses(self, host: str, port: int, addresses: Sequence[Address], *, approved: bool) -> None:
        for address in map(plain, addresses):
            self._check_denies(str(address), port, by_name_only=approved)
            if classify(address) == "special" and not self._allowed.naming(str(address), port):
                raise Refused(f"it leads to the special address {address}, which only a rule for that address allows")
        private = any(classify(address) != "public" for address in addresses)
        if private or not approved:
            await self._check(Connects(host, port, private))

    def _check_denies(self, host: str, port: int, *, by_name_only: bool = False) -> None:
        if rule := (self._denied.naming if by_name_only else self._denied.match)(host, port):
            raise Refused(f"it is denied by {cite(rule)}")

    async def _check(self, action: Connects) -> None:
        host, port = action.host, action.port
        allowed = (self._allowed.naming if action.private else self._allowed.match)(host, port)
        if allowed and not self._asked.match(host, port):
            return
        problem = "it is a private address, which a rule must name" if action.private else "no rule allows it"
        remedy = f'To allow it, add "{host}" to sandbox.network.allowedDomains'
        if self._authorise is None or (self._strict and not allowed):
            raise Refused("an ask rule covers it, and nobody can be asked" if allowed else f"{problem}. {remedy}")
        async with self._asking:
            if action not in self._answers:
                self._answers[action] = await self._authorise(action)
        if (decision := self._answers[action]).verdict != "allow":
            why = "; ".join(reason.why for reason in decision.deciding) or "it was not approved"
            raise Refused(why if allowed else f"{why}. {remedy}")
