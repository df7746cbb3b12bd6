"""What Linux lets a process do. It has a module to itself because every hook imports it first."""

import os


def confinement(process: int | str) -> list[str]:
    """A process's user, groups, privileges, filters and namespaces."""
    with open(f"/proc/{process}/status", "rb") as status:
        fields = [line for line in status if line.startswith((b"Uid", b"Gid", b"Groups", b"CapEff", b"NoNew", b"Secc"))]
    spaces = (os.readlink(f"/proc/{process}/ns/{kind}") for kind in ("user", "mnt", "net", "pid"))
    return [*map(bytes.decode, fields), *spaces]
