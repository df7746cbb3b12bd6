"""The folders that rules are read against, and the port through which pure code looks at them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, Protocol

from msgspec import Struct


class Files(Protocol):
    """A read-only view of the machine. No method raises: what cannot be seen is absent."""

    def real(self, path: str) -> str:
        """The path with every link resolved, whether or not it exists."""

    def kind(self, path: str) -> Literal["file", "folder"] | None:
        """What is at the path, following links."""

    def names(self, folder: str) -> Sequence[str]:
        """The entries of a folder, sorted."""

    def walk(self, folder: str) -> Iterator[tuple[str, bool]]:
        """Every path below a folder and whether it is a link, without following links."""

    def git_top(self, folder: str) -> str | None:
        """The root of the repository that git would use in a folder.

        Git follows links first. The root keeps the folder's spelling where it can, since a rule may name the link.
        """

    def git_names(self, folder: str, arguments: Sequence[str]) -> Sequence[str] | None:
        """The files that a git command lists, from the repository's root. If it fails, all that git tracks.

        `("blob", ID)` lists the files that have had that object as their contents. None if git is missing, or too
        slow to say even what it tracks.
        """

    def environment(self) -> Mapping[str, str]:
        """The variables that a command would inherit."""


class Workspace(Struct, frozen=True):
    root: str
    home: str
    files: Files
    extra: tuple[str, ...] = ()
    """More working directories."""
    protected: tuple[str, ...] = ()
    """Files and folders that hold policy or state, beyond the names that are protected everywhere."""
    readable: tuple[str, ...] = ()
    """Folders outside the working directories that need no approval to read: where oversized results go."""
    private: tuple[str, ...] = ()
    """Folders that hold what other principals own. No rule opens them. Only `readable` and `temp` are exempt."""
    temp: str | None = None
    """Where this principal's /tmp really is."""
    passed_env: tuple[str, ...] = ()
    """The variables that the user has opened to commands, by name or by glob."""
    unsaved: Callable[[str, bool], Iterator[tuple[str, str]]] | None = None
    """Lists the files at or below a path that `undo` could not bring back, each with the reason. The flag says whether
    the path is removed, and not only written. None when undo is off."""

    @property
    def folders(self) -> tuple[str, ...]:
        return (self.root, *self.extra)
