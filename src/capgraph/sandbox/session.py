"""What the commands of one session, or of one principal in it, share: a temp folder and a network namespace.

Several processes may be in one world, as when a host runs each command through `capgraph exec`. No daemon keeps it. The
folder is on disk, and each member holds the namespace open and leaves a link to it for those who join later. When the
last member has gone, nothing is left in the namespace either, so a new one is as good.
"""

import os
import stat
import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from hashlib import sha256

from capgraph.sandbox.layout import TEMP
from capgraph.system.files import locked
from capgraph.system.folders import user_folder

_LARGEST_COPY = 64 << 20
_KEPT_SECONDS = 3 * 24 * 3600
"""How long a named world outlasts its latest command."""


class SandboxSession:
    """It is in our cache folder, which no command can read. Nothing is made until `enter`."""

    def __init__(self, root: str = "", name: str | None = None, *, parent: "SandboxSession | None" = None) -> None:
        self._is_named, self._parent = name is not None, parent
        key = "n" + sha256(os.fsencode(f"{root}\0{name}")).hexdigest()[:11] if name is not None else os.urandom(4).hex()
        above = parent.folder if parent else os.path.realpath(user_folder("cache", "tmp"))
        self.folder: str = os.path.join(above, str(len(parent._principals)) if parent else key)
        self.temp = os.path.join(self.folder, "tmp")
        self._cleanup: ExitStack | None = None
        self._network: int | None = None
        self._holders = 0
        self._principals: dict[str, SandboxSession] = {}
        self._entering = threading.Lock()

    def of(self, principal: str) -> "SandboxSession":
        """One principal's own world, which ends with this one. It holds no descriptor between commands."""
        if principal not in self._principals:
            self._principals[principal] = SandboxSession(parent=self)
        return self._principals[principal]

    def enter(self) -> ExitStack:
        """Also removes the worlds that crashed or idle sessions left."""
        if self._parent:
            cleanup = self._parent.enter()
            os.makedirs(self.temp, mode=0o700, exist_ok=True)
            return cleanup
        with self._entering:
            return self._enter()

    def _enter(self) -> ExitStack:
        if self._cleanup is None:
            import fcntl  # Windows has none

            cleanup, parent = ExitStack(), os.path.dirname(self.folder)
            with locked(os.path.join(parent, "lock")):
                for name in set(os.listdir(parent)) - {"lock", os.path.basename(self.folder)}:
                    _remove_if_abandoned(os.path.join(parent, name))
                os.makedirs(self.folder, mode=0o700, exist_ok=True)
                member = cleanup.enter_context(open(os.path.join(self.folder, "lock"), "ab"))  # noqa: SIM115
                fcntl.flock(member, fcntl.LOCK_SH)
            os.makedirs(self.temp, mode=0o700, exist_ok=True)
            if not self._is_named:
                cleanup.callback(_remove, self.folder)
            self._cleanup = cleanup
        os.utime(self.folder)
        return self._cleanup

    def close(self) -> None:
        if self._cleanup:
            self._cleanup.close()
        self._cleanup = None

    def idle_seconds(self) -> float:
        return _idle_seconds(self.folder)

    def provide(self, name: str, text: str) -> str:
        """Put a file of ours in the temp folder, and give its name there."""
        name = f".capgraph-{name}"
        self._place(name, os.fsencode(text))
        return name

    def furnish(self, shared: Collection[str], *, copies: Iterable[str]) -> None:
        """Make way for the shared entries of the host's /tmp, and copy the files that a call names there."""
        for path in shared:
            point = os.path.join(self.temp, os.path.basename(path))
            if os.path.islink(point):  # a command's link would send the mount elsewhere
                os.unlink(point)
        for path in (path for path in copies if os.path.dirname(path) == TEMP and path not in shared):
            name = os.path.basename(path)
            with suppress(OSError):
                theirs, point = os.lstat(path), os.path.join(self.temp, name)
                is_newer = not os.path.lexists(point) or os.lstat(point).st_ctime_ns < theirs.st_mtime_ns
                if stat.S_ISREG(theirs.st_mode) and theirs.st_size <= _LARGEST_COPY and is_newer:
                    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                        self._place(name, file.read(), theirs.st_mode & 0o700)

    def network(self, create: Callable[[], int], command: ExitStack) -> int:
        """A descriptor for the world's network namespace, open at least until `command` closes."""
        session = self.enter()
        with locked(os.path.join(self.folder, "network.lock")):
            if self._network is None:
                self._network = self._join() or create()
                self.announce()
            if self._parent or not self._holders:
                self._holders += 1
                (command if self._parent else session).callback(self._leave_network)
        return self._network

    def _leave_network(self) -> None:
        self._holders -= 1
        if self._network is not None and not self._holders:
            os.close(self._network)
            self._network = None

    def announce(self) -> None:
        """Leave the link by which others find our namespace. A forked process must leave its own."""
        if self._network is not None and self._cleanup and self._is_named:
            link = os.path.join(self.folder, f"network-{os.getpid()}-{self._network}-{os.fstat(self._network).st_ino}")
            with suppress(FileExistsError):
                os.symlink(f"/proc/{os.getpid()}/fd/{self._network}", link)

    def _place(self, name: str, data: bytes, mode: int = 0o600) -> None:
        """Written beside the temp folder and renamed into it, so that no link that a command left is followed."""
        draft = os.path.join(self.folder, f"draft-{os.urandom(4).hex()}")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(data)
        with suppress(IsADirectoryError):
            os.replace(draft, os.path.join(self.temp, name))

    def _join(self) -> int | None:
        for name in (name for name in os.listdir(self.folder) if name.startswith("network-")):
            link, inode = os.path.join(self.folder, name), name.rpartition("-")[2]
            with suppress(OSError):
                if (
                    os.readlink(os.readlink(link)) == f"net:[{inode}]"
                ):  # its process may have gone, and its id be reused
                    return os.open(link, os.O_RDONLY)
            os.unlink(link)
        return None


def _idle_seconds(folder: str) -> float:
    return time.time() - os.stat(folder).st_mtime


def _remove_if_abandoned(folder: str) -> None:
    with suppress(OSError):
        if not os.path.basename(folder).startswith("n") or _idle_seconds(folder) > _KEPT_SECONDS:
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
