"""What a call would do. A tool describes its input in these terms, and the policy judges them.

Paths are absolute and normalised, with links unresolved: the policy looks at both a link and its target.
"""

from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct

from capgraph.core.rules import Rule

HOLE = "\ufdd0"
"""Stands for computed text within one word. Like `HOLES`, it is a code point that Unicode keeps for internal use."""
HOLES = "\ufdd1"
"""Stands for computed text that the shell may split into any number of words, or none."""

InSandbox = Literal["unasked", "temp"] | None
"""For a file tool: a confined command could do the same without asking, or the path is in the session's temp folder."""

Programs = Literal["any", "utilities", "utilities and git", "git"]
"""How much is known of the programs that a call runs, which tells the sandbox what it can safely leave in view.

`utilities` are programs whose effects are known. With `git`, none of them can print a file that the call does not name,
so the sandbox need not hide a closed file of which git has a copy.
"""


class Runs(Struct, frozen=True, cache_hash=True):
    """One command that a shell would start."""

    argv: tuple[str, ...]
    """For display, as it would run. A computed part of a word shows as `…`. Rules are matched by `CommandRules`."""
    shell: Literal["Bash", "PowerShell"] = "Bash"
    nature: Literal["reads", "edits", "other"] = "other"
    """`reads` is a reader such as cat, and `edits` an editor such as mv. Neither changes more than its `Writes`."""
    caveat: str | None = None
    """Why an ordinary allow rule does not cover the command. The rule must spell out the cause, or be a bare `Bash`."""
    wrapper: bool = False
    """The command only starts another listed command. Deny and ask rules apply, but no allow rule is needed."""
    words: tuple[str, ...] = ()
    """`argv` with `HOLE` or `HOLES` for each computed part. Empty when no part is computed."""
    plain: tuple[str, ...] = ()
    """The words without the program's system folder and its harmless global options, where that differs."""
    spellings: tuple[tuple[str, ...], ...] = ()
    """Other ways to write the same command, for deny and ask rules: `npm install` for `npm i`."""
    written: tuple[str, ...] = ()
    """The words with `~`, variables and globs as they were typed, where that differs."""
    prefix: tuple[str, ...] = ()
    """The wrappers and `NAME=value` settings ahead of the command, which a rule may spell out."""
    exact: bool = False
    """The caveat is due to an option, so a rule with a wildcard does not lift it."""
    uses_network: bool = False
    hosts: tuple[str, ...] = ()
    """The remote hosts that the command's words name."""

    @property
    def changes_nothing(self) -> bool:
        """Whether the command itself is known to change nothing. Its `Writes` and inner commands are listed apart."""
        return not self.caveat and (self.nature == "reads" or self.wrapper)


class Filter(Struct, frozen=True):
    """Which of the paths below a folder a recursive read or write reaches."""

    only: tuple[str, ...] = ()
    """Globs, one of which a file's name must match. Empty is any name."""
    skip: tuple[str, ...] = ()
    """Globs for names of files that are passed over."""
    prune: tuple[str, ...] = ()
    """Globs for names of folders that are not entered."""
    links: bool = False
    """Links below the folder are followed."""
    under: str = "*"
    """A glob that the whole path below the folder must match. Here `*` crosses folders."""
    omit: tuple[str, ...] = ()
    """Globs like `under` for paths that are passed over."""

    def reaches(self, relative: str) -> bool:
        """Whether the file at this `/`-separated path below the folder is reached."""
        *folders, name = relative.split("/")
        return (
            (not self.only or any(fnmatchcase(name, glob) for glob in self.only))
            and not any(fnmatchcase(name, glob) for glob in self.skip)
            and not any(fnmatchcase(folder, glob) for glob in self.prune for folder in folders)
            and fnmatchcase(relative, self.under)
            and not any(fnmatchcase(relative, glob) for glob in self.omit)
        )


class Reads(Struct, frozen=True):
    path: str
    recursive: bool = False
    """The contents of everything below the path may be read, with nobody filtering the results."""
    guess: bool = False
    """The path is an operand of an unknown program, and may not be read at all. Only deny and ask rules apply."""
    filter: Filter | None = None
    """Narrows a recursive read: `grep -r --include`, or the files that `find` hands to a reader."""
    by: Runs | None = None
    """The command that reads. A rule that allows the command covers a read outside the workspace."""
    names_only: bool = False
    """A recursive listing, which shows the names below the path and none of the contents."""
    in_sandbox: InSandbox = None


class ReadsCommitted(Struct, frozen=True):
    """A git command prints the contents of files from a repository, without naming them."""

    top: str
    """The root of the repository."""
    listings: tuple[tuple[str, tuple[str, ...]], ...]
    """Git commands that list those files by name, each as a folder to run in and its arguments."""


class ReadsVariable(Struct, frozen=True):
    """A command is given, or prints, a variable of the environment."""

    name: str | None
    """None is all of them, as `env` prints."""
    by: Runs | None = None


class Writes(Struct, frozen=True):
    path: str
    recursive: bool = False
    removes: bool = False
    by: Runs | None = None
    """The command that exists to make this write. A rule that allows the command covers a write in the workspace."""
    filter: Filter | None = None
    """Narrows a recursive write to some files below the path. The folder itself then stays as it is."""
    guess: bool = False
    """Guessed from the usual meaning of an option, such as `--output`: only a deny, an ask or a protection applies."""
    reverts: bool = False
    """The write only restores what is checked in, as `git restore` does."""
    in_sandbox: InSandbox = None


class Connects(Struct, frozen=True):
    host: str
    port: int | None = None
    private: bool = False
    """The host is, or resolves to, a loopback or private address, which only a rule that names it allows."""


class Spawns(Struct, frozen=True):
    agent_type: str
    background: bool = False
    name: str | None = None
    """Asks for a teammate."""


class Fetches(Struct, frozen=True):
    """Reads an MCP server's resource, or gets one of its prompts."""

    kind: Literal["resource", "prompt"]
    server: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.title()}({self.server}:{self.name})"


class Unknown(Struct, frozen=True):
    """Something that cannot be known before it runs, so that a deny rule of this kind might apply to it.

    `run` might be any command: only a bare `Bash` covers it, and only while no deny or ask rule could apply.
    `read` and `write` are of computed files, which may lie anywhere.
    """

    text: str
    why: str
    kind: Literal["run", "read", "write"] = "run"
    past_limits: bool = False
    """The command is past the limits of the analysis, so no rule or mode allows it."""
    unparsed: bool = False
    """The script cannot be parsed, so not even a bare `Bash` covers it."""
    by: Runs | None = None
    """The command that reads the files. A rule that allows it covers them wherever they are."""


class Opening(Struct, frozen=True):
    """A path that the sandbox keeps closed, and opens for one call once that is allowed."""

    path: str
    access: Literal["read", "write"]
    why: str | None = None
    """Why this needs approval. None if it does not, or if another of the call's actions asks for it."""


class Sandboxed(Struct, frozen=True):
    """The call's other actions happen inside the sandbox."""

    auto_allow: bool
    read_only: bool = False
    unenforced: tuple[Rule, ...] = ()
    """Rules that this backend cannot enforce."""
    guards_protected: bool = True
    """Whether protected paths are unwritable inside."""
    opens: tuple[Opening, ...] = ()
    programs: Programs = "any"
    unsealed: bool = False
    """Under Landlock, the call may add and remove files beside closed ones, which leaves some rules `unenforced`."""

    def opened(self, access: Literal["read", "write"]) -> list[str]:
        return [opening.path for opening in self.opens if opening.access == access]


class LeavesSandbox(Struct, frozen=True):
    """The call asks to run outside a sandbox that is on. No allow rule or mode grants that."""

    permitted: bool = True
    """False when the settings forbid leaving the sandbox outright."""
    why: str = "that always needs an approval of its own"


Action = (
    Runs
    | Reads
    | ReadsCommitted
    | ReadsVariable
    | Writes
    | Connects
    | Spawns
    | Fetches
    | Unknown
    | Sandboxed
    | LeavesSandbox
)
