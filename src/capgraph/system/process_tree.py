"""Finding and signalling everything that one command started.

A process belongs to a tree if it is in the leader's session, carries the tree's mark in its environment, or descends
from such a process. So a daemon is found although it left the session and lost its parent.

The watchdog runs this file as a script once capgraph is dead, so it imports the standard library only.
"""

import os
import signal
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

MARK_VARIABLE = "CAPGRAPH_TREE"

_Row = tuple[int, int, bool]
"""A live process, its parent, and whether it is a member in its own right."""


class ProcessTree:
    def __init__(self, mark: str, leader: int = 0) -> None:
        self.mark = mark
        self.leader = leader
        """Zero until it has started."""
        self._born = _birth(leader)
        self._seen: set[tuple[int, int]] = set()

    def led_by(self, leader: int) -> None:
        self.leader, self._born = leader, _birth(leader)

    def members(self) -> set[int]:
        """The pids that are alive. A process stays a member after its parent has ended."""
        children: dict[int, list[int]] = {}
        found = []
        for pid, parent, belongs in self._read_proc() if os.path.exists("/proc/self/stat") else self._read_ps():
            children.setdefault(parent, []).append(pid)
            if belongs:
                found.append(pid)
        for pid in found:
            found += children.pop(pid, ())
        self._seen.update((pid, _birth(pid)) for pid in found)
        return set(found)

    def terminate(self) -> set[int]:
        """Ask every member to stop, and say who was asked."""
        if sys.platform == "win32":
            return self.kill()
        members = self.members()
        _send(members, signal.SIGTERM)
        return members

    def kill(self) -> set[int]:
        """Kill every member, and those that they fork meanwhile."""
        killed: set[int] = set()
        if sys.platform == "win32":
            _output_of("taskkill", "/F", "/T", "/PID", str(self.leader))
            return killed
        while fresh := self.members() - killed:
            _send(fresh, signal.SIGKILL)
            killed |= fresh
        return killed

    def _read_proc(self) -> Iterator[_Row]:
        # A pid can be reused by an unrelated process once the leader's session is empty.
        session = self.leader if self.leader and _birth(self.leader) in (0, self._born) else None
        mark = self.mark.encode()
        for pid in _every_pid():
            state, parent, its_session, born = _status(pid)
            if state not in b"ZX" and born >= self._born:
                known = its_session == session or (pid, born) in self._seen
                yield pid, parent, known or mark in _environment(pid)

    def _read_ps(self) -> Iterator[_Row]:
        for line in _output_of("/bin/ps", "-axEww", "-o", "pid=,ppid=,pgid=,state=,command=").splitlines():
            with suppress(ValueError):
                pid, parent, group, state, command = line.split(None, 4)
                if not state.startswith("Z"):
                    marked = f"{MARK_VARIABLE}=" in command and self.mark in command
                    yield int(pid), int(parent), marked or 0 < self.leader == int(group)


def is_running(pid: int) -> bool:
    if os.path.exists("/proc/self/stat"):
        return _status(pid)[0] not in b"ZX"
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def _every_pid() -> Iterator[int]:
    """/proc is listed again for new processes, because a daemon's parent may fork and exit while we read."""
    seen: set[str] = set()
    for _ in range(3):
        fresh = set(os.listdir("/proc")) - seen
        yield from map(int, filter(str.isdigit, fresh))
        if not fresh:
            return
        seen |= fresh


def _stat(pid: int) -> list[bytes]:
    """The fields of proc_pid_stat(5) from the third on. None at all once the process is gone."""
    try:
        descriptor = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 2048).rpartition(b")")[2].split()
        finally:
            os.close(descriptor)
    except OSError:
        return []


def _status(pid: int) -> tuple[bytes, int, int, int]:
    """State, parent, session and time of birth."""
    fields = _stat(pid)
    return (fields[0], int(fields[1]), int(fields[3]), int(fields[19])) if fields else (b"X", 0, 0, 0)


def _birth(pid: int) -> int:
    return _status(pid)[3]


def _environment(pid: int) -> bytes:
    """Retry while the process is inside `exec`, when its environment reads as empty. A new daemon often is."""
    for _ in range(50):
        between_programs = (fields := _stat(pid))[48:49] == [b"0"] and fields[0] in b"RD" and fields[3] != b"0"
        try:
            with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
                if environment := file.read():
                    return environment
        except OSError:
            break
        if between_programs:
            time.sleep(0.001)
        elif _stat(pid)[47:49] == fields[47:49]:
            break
    return b""


def _output_of(*argv: str) -> str:
    import subprocess

    return subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False).stdout


def _send(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _end_orphans(entries: list[str]) -> None:
    trees = [ProcessTree(mark, int(leader)) for mark, leader in (entry.split(":") for entry in entries)]
    asked = [pid for tree in trees for pid in tree.terminate()]
    deadline = time.monotonic() + 0.3
    while any(map(is_running, asked)) and time.monotonic() < deadline:
        time.sleep(0.01)
    for tree in trees:
        tree.kill()


if __name__ == "__main__":
    _end_orphans(sys.argv[1:])
