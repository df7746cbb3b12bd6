"""Whether a command may connect to a host: first by its name, and then by the address that the name leads to."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from ipaddress import ip_address

from capgraph.core.actions import Action, Connects
from capgraph.core.rules import Decision
from capgraph.policy.rules.domains import DomainRules, canonical_host
from capgraph.sandbox.boundary import Boundary, cite
from capgraph.system.addresses import Address, classify, literal, plain

Authorise = Callable[[Action], Awaitable[Decision]]
Resolve = Callable[[str, int], Awaitable[Sequence[str]]]


class HostRefused(Exception):
    """Its text says why, and what would allow it."""


async def system_resolver(host: str, port: int) -> Sequence[str]:
    answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


class NetworkGate:
    """Admits or refuses the hosts of one command. Each answer holds until the command ends."""

    def __init__(self, boundary: Boundary, authorise: Authorise | None, resolve: Resolve = system_resolver) -> None:
        self._allowed = DomainRules(boundary.allowed_domains)
        self._denied = DomainRules(boundary.denied_domains)
        self._asked = boundary.policy.asking.domains
        self._strict = boundary.settings.strict_allowlist
        self._authorise, self._resolve = authorise, resolve
        self._answers: dict[Connects, Decision] = {}
        self._asking = asyncio.Lock()

    async def admit(self, host: str, port: int) -> list[Address]:
        """The addresses that may be connected to. Raises `HostRefused`, or `OSError` if the name leads nowhere."""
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

    async def admit_loopback(self, address: str, port: int) -> None:
        """The command named no host, so a rule for `localhost` counts as much as one for the address."""
        self._check_denies(address, port)
        self._check_denies("localhost", port)
        by_name = address in ("127.0.0.1", "::1") and self._allowed.naming("localhost", port)
        await self._check(Connects("localhost" if by_name else address, port, private=True))

    async def _check_addresses(self, host: str, port: int, addresses: Sequence[Address], *, approved: bool) -> None:
        for address in map(plain, addresses):
            self._check_denies(str(address), port, by_name_only=approved)
            if classify(address) == "special" and not self._allowed.naming(str(address), port):
                raise HostRefused(
                    f"it leads to the special address {address}, which only a rule for that address allows"
                )
        private = any(classify(address) != "public" for address in addresses)
        if private or not approved:
            await self._check(Connects(host, port, private))

    def _check_denies(self, host: str, port: int, *, by_name_only: bool = False) -> None:
        if rule := (self._denied.naming if by_name_only else self._denied.match)(host, port):
            raise HostRefused(f"it is denied by {cite(rule)}")

    async def _check(self, action: Connects) -> None:
        host, port = action.host, action.port
        allowed = (self._allowed.naming if action.private else self._allowed.match)(host, port)
        if allowed and not self._asked.match(host, port):
            return
        problem = "it is a private address, which a rule must name" if action.private else "no rule allows it"
        name = f"[{host}]" if ":" in host else host
        remedy = f'To allow it, add "{name}{f":{port}" * action.private}" to sandbox.network.allowedDomains'
        if self._authorise is None or (self._strict and not allowed):
            raise HostRefused("an ask rule covers it, and nobody can be asked" if allowed else f"{problem}. {remedy}")
        async with self._asking:
            if action not in self._answers:
                self._answers[action] = await self._authorise(action)
        if (decision := self._answers[action]).verdict != "allow":
            why = "; ".join(reason.why for reason in decision.deciding) or "it was not approved"
            raise HostRefused(why if allowed else f"{why}. {remedy}")
