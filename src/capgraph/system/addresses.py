"""Where an IP address leads. WebFetch and the sandbox's proxy both go by this."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Literal

Address = IPv4Address | IPv6Address

_TRANSLATED = ip_network("64:ff9b::/96")
_METADATA = frozenset(map(ip_address, ("100.100.100.200", "168.63.129.16", "192.0.0.192", "fd00:ec2::254")))
"""Cloud services that hand out credentials, beyond those with link-local addresses."""
_NOT_PUBLIC = tuple(map(ip_network, ("192.0.0.0/24", "192.88.99.0/24", "fec0::/10", "3fff::/20")))
"""Some versions of Python call these global."""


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
    return "public" if address.is_global and not any(address in network for network in _NOT_PUBLIC) else "private"


def is_private(host: str) -> bool:
    """Whether it is localhost, or an address anywhere but on the public internet."""
    address = literal(host)
    return classify(address) != "public" if address else f".{host}".endswith(".localhost")


def literal(host: str) -> Address | None:
    """The address that a host is a spelling of, such as `0x7f.1`."""
    if any(map(str.isspace, host)):  # inet_aton would ignore what follows
        return None
    try:
        return ip_address(host) if ":" in host else IPv4Address(socket.inet_aton(host))
    except (OSError, ValueError):
        return None
