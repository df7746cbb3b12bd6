"""Which local user is at the other end of a loopback TCP connection. Only Linux says, through sock_diag(7)."""

import socket
import struct
import sys

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_ESTABLISHED = 1
_REPLY = struct.Struct("=4xH10x xB62xII")
"""The message's type, then the socket's state, its owner and its inode."""


def peer_uid(peer: tuple[str, int], local: tuple[str, int]) -> int | None:
    """None if it cannot be told. A socket that its process has closed shows as root's, so it does not count."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    try:
        ends = struct.pack("!HH16s16s", peer[1], local[1], *(socket.inet_pton(family, end[0]) for end in (peer, local)))
        query = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY) + ends + struct.pack("=III", 0, _ANY, _ANY)
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHH8x", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _REQUEST) + query)
            kind, state, uid, inode = _REPLY.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT))
    except (OSError, struct.error):
        return None
    return uid if kind == _SOCK_DIAG_BY_FAMILY and state == _ESTABLISHED and inode else None
