"""A program: listen on PORT in the network namespace of PID, and send the socket down standard input.

A process with threads cannot join a user namespace, so capgraph cannot do this itself. It starts with every command
that has a network, and so imports as little as it can.
"""

import _socket
import ctypes
import os
import sys

_NS_GET_USERNS = 0xB701


def listen(pid: int, port: int) -> _socket.socket:
    libc = ctypes.CDLL(None, use_errno=True)
    network = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)
    libc.setns(libc.ioctl(network, _NS_GET_USERNS), 0)  # fails for root, who is in the owning namespace already
    if libc.setns(network, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    listener = _socket.socket()
    listener.setsockopt(_socket.IPPROTO_IP, 15, 1)  # IP_FREEBIND: the loopback device may not be up yet
    listener.bind(("127.0.0.1", port))
    listener.listen(128)
    return listener


if __name__ == "__main__":
    channel = _socket.socket(fileno=0)
    try:
        made = listen(*map(int, sys.argv[1:]))
    except OSError as error:
        channel.send(str(error).encode())
    else:
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, made.fileno().to_bytes(4, sys.byteorder))
        channel.sendmsg([b"\n"], [rights])
    os._exit(0)
