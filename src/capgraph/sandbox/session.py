"""What the commands of one session, or of one principal in it, share: a /tmp and a network namespace.

A named session may span processes, as when a host runs each command through `capgraph exec`, and no daemon keeps it.
Its /tmp is a folder on disk. Each process holds the namespace open, and leaves a link by which later processes join.
When the last process has gone, nothing runs in the namespace any more, so the next process can make a new namespace.
"""

import os
import stat
import time
from _thread import allocate_lock  # the hook does without `threading`
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from hashlib import sha256

from capgraph.sandbox.layout import TEMP
from capgraph.system.files import locked
from capgraph.system.folders import user_folder

_LARGEST_COPY = 64 << 20
_KEPT_SECONDS = 3 * 24 * 3600
"""How long a named session outlasts its latest command."""
_NAMED = "n"
"""The prefix of a named session's folder. An unnamed session's folder has a hexadecimal name."""


class SandboxSession:
    """Its files are in capgraph's cache folder, which no command can read. Nothing is made until `enter`."""

    def __init__(self, root: str = "", name: str | None = None, *, parent: "SandboxSession | None" = None) -> None:
        self._is_named, self._parent = name is not None, parent
        if parent:
            self._folder: str = os.path.join(parent._folder, str(len(parent._principals)))
        else:
            digest = sha256(os.fsencode(f"{root}\0{name}")).hexdigest()
            key = _NAMED + digest[:11] if self._is_named else os.urandom(4).hex()
            self._folder = os.path.join(os.path.realpath(user_folder("cache", "tmp")), key)
        self.temp = os.path.join(self._folder, "tmp")
        self._principals: dict[str, SandboxSession] = {}
        self._entering, self._cleanup, self._is_entered = allocate_lock(), ExitStack(), False
        self._network: int | None = None
        self._network_users = 0

    def of(self, principal: str) -> "SandboxSession":
        """A principal's own child session, which ends with its parent and holds no descriptor between commands."""
        if principal not in self._principals:
            self._principals[principal] = SandboxSession(parent=self)
        return self._principals[principal]

    def real_path(self, path: str) -> str:
        """Where a path in the session's /tmp is on the real file system."""
        return self.temp + path[len(TEMP) :]

    def enter(self) -> None:
        """Make the temp folder, and remove those that crashed or idle sessions have left."""
        if self._parent:
            self._parent.enter()
            os.makedirs(self.temp, mode=0o700, exist_ok=True)
            return
        with self._entering:
            if not self._is_entered:
                above, name = os.path.split(self._folder)
                with locked(os.path.join(above, "lock")):
                    for other in set(os.listdir(above)) - {"lock", name}:
                        _remove_if_abandoned(os.path.join(above, other))
                    self._cleanup.enter_context(locked(os.path.join(self._folder, "lock"), shared=True))
                os.makedirs(self.temp, mode=0o700, exist_ok=True)
                if not self._is_named:
                    self._cleanup.callback(_remove, self._folder)
                self._is_entered = True
            os.utime(self._folder)

    def close(self) -> None:
        self._cleanup.close()
        self._is_entered = False

    def idle_seconds(self) -> float:
        return _idle_seconds(self._folder)

    def provide(self, name: str, text: str) -> str:
        """Put a file of capgraph's in the temp folder, and give its name there."""
        self._put(name := f".capgraph-{name}", os.fsencode(text))
        return name

    def share(self, mounted: Collection[str], copied: Iterable[str]) -> None:
        """Share entries of the real /tmp: clear the way for `mounted` entries, and copy other regular files."""
        for mount_point in filter(os.path.islink, map(self.real_path, mounted)):
            os.unlink(mount_point)  # a command's link would send the mount elsewhere
        for path in {path for path in copied if os.path.dirname(path) == TEMP}.difference(mounted):
            with suppress(OSError):
                original, copy = os.lstat(path), self.real_path(path)
                is_newer = not os.path.lexists(copy) or os.lstat(copy).st_ctime_ns < original.st_mtime_ns
                if stat.S_ISREG(original.st_mode) and original.st_size <= _LARGEST_COPY and is_newer:
                    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                        self._put(os.path.basename(path), file.read(), original.st_mode & 0o700)

    def network(self, create: Callable[[], int], command: ExitStack) -> int:
        """A descriptor for the session's network namespace, open at least until `command` closes."""
        self.enter()
        with locked(os.path.join(self._folder, "network.lock")):
            if self._network is None:
                self._network = self._join_network() or create()
                self.publish_network()
            if self._parent or not self._network_users:
                self._network_users += 1
                (command if self._parent else self._cleanup).callback(self._leave_network)
        return self._network

    def publish_network(self) -> None:
        """Leave the link by which other processes find the namespace. A forked process must leave its own."""
        if self._network is not None and self._is_named:
            name = f"network-{os.getpid()}-{self._network}-{os.fstat(self._network).st_ino}"
            with suppress(FileExistsError):
                os.symlink(f"/proc/{os.getpid()}/fd/{self._network}", os.path.join(self._folder, name))

    def _join_network(self) -> int | None:
        for link in (
            os.path.join(self._folder, name) for name in os.listdir(self._folder) if name.startswith("network-")
        ):
            with suppress(OSError):
                # Compare the namespace's inode: the link's process may have gone, and its pid been reused.
                if os.readlink(os.readlink(link)) == f"net:[{link.rpartition('-')[2]}]":
                    return os.open(link, os.O_RDONLY)
            os.unlink(link)
        return None

    def _leave_network(self) -> None:
        self._network_users -= 1
        if self._network is not None and not self._network_users:
            os.close(self._network)
            self._network = None

    def _put(self, name: str, data: bytes, mode: int = 0o600) -> None:
        """Write beside the temp folder and rename into it, so that no link that a command has left is followed."""
        draft = os.path.join(self._folder, f"draft-{os.urandom(4).hex()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(data)
        try:
            os.replace(draft, os.path.join(self.temp, name))
        except IsADirectoryError:
            os.unlink(draft)


def _idle_seconds(folder: str) -> float:
    return time.time() - os.stat(folder).st_mtime


def _remove_if_abandoned(folder: str) -> None:
    with suppress(OSError):  # a process that is in the session holds its lock
        if not os.path.basename(folder).startswith(_NAMED) or _idle_seconds(folder) > _KEPT_SECONDS:
            with locked(os.path.join(folder, "lock"), wait=False):
                _remove(folder)


def _remove(top: str) -> None:
    import shutil

    with suppress(OSError, RecursionError):
        for folder, inside, _ in os.walk(top):  # some programs leave read-only folders
            for path in (os.path.join(folder, name) for name in inside):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(top, ignore_errors=True)
