"""Which committed files a git command would print.

Only git knows, so each command is turned into one that lists the same files by name. An option that is not understood
widens the listing, and never narrows it.
"""

import re

from capgraph.shell.invocation import Invocation
from capgraph.shell.options import Arguments
from capgraph.shell.values import known, word_set

Listing = tuple[str, ...]

PATCH = word_set("""
    -p -u --patch -U --unified -c --cc --dd --diff-merges --remerge-diff --word-diff --word-diff-regex --color-words
    --patch-with-stat --patch-with-raw --binary -W --function-context --check
""")
SUMMARY = word_set("""
    --stat --numstat --shortstat --dirstat --compact-summary --name-only --name-status --raw --summary -s --no-patch
    --quiet
""")
LAYOUT = word_set("--oneline --format --pretty --color --no-color --decorate --date --reverse --abbrev-commit -w")
COUNT = ("-N", "-n", "--max-count")
OTHER_STARTS = word_set("""
    --all --branches --tags --remotes --glob --reflog -g --walk-reflogs --not --stdin --alternate-refs --bisect --merge
    --boundary --default --batch --batch-command --batch-all-objects
""")
NAMES = ("--name-only", "--no-renames", "--no-ext-diff", "--no-textconv", "--ignore-submodules")
LOG = ("log", "--format=", "-m", *NAMES)
EVERY_COMMIT = ("--all", "--reflog")
EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
TRACKED = ("ls-files", "--full-name", "--")
LOGS = word_set("log whatchanged reflog diff-tree diff-index diff-files")
"""They print a file's contents only when an option asks for a patch."""
BY_HUNK = word_set("-p --patch --interactive")
"""With these, a command that changes files prints each hunk and asks about it."""
DUMPS = word_set("format-patch range-diff fast-export bundle")


def listings(call: Invocation, name: str, last: str, arguments: Arguments) -> list[Listing]:
    """Empty when the command prints no file's contents. In `git stash show`, `name` is stash and `last` is show."""
    options = {option.name for option in arguments.options}
    patch = arguments.computed or _has(options, PATCH)
    words = arguments.words
    end = words.index("--") if "--" in words else len(words)
    paths = tuple(words[end:]) if all(map(known, words[end:])) and not _has(options, {"--full-diff"}) else ()
    operands = arguments.operands[: len(arguments.operands) - len(words[end + 1 :])]
    revisions = tuple(word for word in operands if ":" not in word or word.startswith(":"))  # `REV:path` is a read
    if name in ("show", "diff") and ((options & SUMMARY and not patch) or (operands and not revisions)):
        return []
    if not all(map(known, revisions)):
        return (
            [(*TRACKED, *(paths[1:] or [":/"]))] if patch or name in ("show", "diff", "grep", "archive", *DUMPS) else []
        )
    everywhere = EVERY_COMMIT if _has(options, OTHER_STARTS) else ()
    match name:
        case "show":
            walk = everywhere or (() if arguments.has(*COUNT) else ("--no-walk",))
            return [(*LOG, *walk, *_count(arguments, options), *revisions, *paths), *_blobs(revisions)]
        case "cat-file" if not options & {"-t", "-s", "-e"}:
            return [(*LOG, *everywhere)] if everywhere else _blobs(revisions)
        case "diff" | "difftool" | "diff-index" | "diff-files" if "--no-index" not in options and (
            patch or name not in LOGS
        ):
            staged = ("--cached",) if _has(options, {"--cached", "--staged"}) else ()
            return [("diff", *NAMES, *staged, *revisions, *paths)]
        case "status" if _has(options, {"-v", "--verbose"}):
            return [("diff", *NAMES, "HEAD")]
        case "stash" if patch and last in ("show", "list"):
            return [(*LOG, "--walk-reflogs", "refs/stash")]
        case "add" | "commit" | "stash" if _has(options, BY_HUNK) or (name == "add" and "-i" in options):
            return [("diff", *NAMES, "HEAD", *paths)]
        case "commit" if _has(options, {"-v", "--verbose"}) and _has(options, {"--dry-run", "--long"}):
            return [("diff", *NAMES, "HEAD")]
        case "checkout" | "restore" | "reset" if _has(options, BY_HUNK):
            return [(*LOG, *EVERY_COMMIT, *paths)]
        case "grep" | "archive" if not options & {"-l", "-L", "-c", "--name-only", "--count"}:
            return _trees(call, name, arguments, operands, paths)
        case "log" | "whatchanged" if patch:
            follow = ("--follow", "--find-renames") if _has(options, {"--follow"}) else ()
            return [(*LOG, *everywhere, *follow, *_count(arguments, options), *revisions, *paths)]
        case "format-patch":
            return [(*LOG, *_count(arguments, options), *(_since(word, arguments) for word in revisions), *paths)]
    return [(*LOG, *EVERY_COMMIT)] if name in DUMPS or (name in LOGS and patch) else []


def staged_by(subcommand: str, arguments: Arguments) -> Listing | None:
    """What a command adds to the index, where a later `git diff --cached` or `git show` would find it."""
    if subcommand == "commit" and arguments.has("-a", "--all"):
        return ("ls-files", "--full-name", "--modified", "--", ":/")
    if subcommand != "add":
        return None
    untracked = () if arguments.has("-u", "--update") else ("--others",)
    ignoring = () if arguments.has("-f", "--force") else ("--exclude-standard",)
    paths = arguments.operands if arguments.operands and all(map(known, arguments.operands)) else [":/"]
    return ("ls-files", "--full-name", "--modified", *untracked, *ignoring, "--", *paths)


def _has(options: set[str], names: frozenset[str] | set[str]) -> bool:
    """Git takes an unambiguous prefix of many long options."""
    return any(name == option or (len(option) > 4 and name.startswith(option)) for option in options for name in names)


def _count(arguments: Arguments, options: set[str]) -> Listing:
    """`-3` means the same three commits only if no other option chooses among them."""
    counts = arguments.values(*COUNT)
    plain = options <= {*PATCH, *SUMMARY, *LAYOUT, *COUNT, "--stdout"}
    return (f"--max-count={counts[-1]}",) if counts and plain and counts[-1].isdecimal() else ()


def _since(revision: str, arguments: Arguments) -> str:
    """To format-patch, a lone revision means the commits after it."""
    return revision if ".." in revision or arguments.has(*COUNT, "--root") else f"{revision}.."


def _blobs(revisions: Listing) -> list[Listing]:
    """An object's id may be that of a file's contents."""
    ids = [word for word in revisions if re.fullmatch(r"[0-9a-fA-F]{4,64}", word)]
    return [("blob", word) for word in ids]


def _trees(call: Invocation, name: str, arguments: Arguments, operands: list[str], paths: Listing) -> list[Listing]:
    """A search or an archive of a revision. One of the working tree is judged as a read of the folder."""
    words = operands[1:] if name == "grep" and not arguments.has("instead") else operands
    revisions = [word for word in words if not call.ledger.exists(f"{call.cwd}/{word}") and "*" not in word]
    paths = paths or ("--", *(word for word in words if word not in revisions))
    listed: list[Listing] = [("diff", *NAMES, EMPTY_TREE, word, *paths) for word in revisions]
    return [*listed, ("ls-files", "--full-name", *paths)] if arguments.has("--cached") else listed
