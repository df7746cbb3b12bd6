"""`git`: its settings and aliases, the files that its revisions name, and what it prints."""

import re
from posixpath import basename, dirname, join, relpath

from capgraph.core.actions import HOLE, Filter, Reads, ReadsCommitted
from capgraph.shell.globs import is_pattern
from capgraph.shell.programs.files import transfer
from capgraph.shell.programs.invocation import Invocation, Readers, Touch
from capgraph.shell.programs.options import Arguments
from capgraph.shell.programs.roles import apply, enter_subcommand, enter_subcommands, name_glob
from capgraph.shell.variables import HARMLESS_COMMANDS
from capgraph.shell.words import NAME, NUMBER, Argv, Listed, PathTree, known, word_set

HARMLESS_SETTING = (
    r"(?:color|advice|column|status|log|format|i18n|grep|blame|gc|pull|rebase|init\.defaultbranch|user\.(?:name|email)"
    r"|(?:commit|tag)\.gpgsign|push\.(?:default|autosetupremote)|merge\.(?:ff|conflictstyle)"
    r"|diff\.(?:renames|algorithm|noprefix|context|mnemonicprefix)"
    r"|core\.(?:quotepath|autocrlf|safecrlf|eol|filemode|abbrev|longpaths|ignorecase|whitespace))(?:\..*)?"
)
COMMAND_SETTING = r"pager\..*|.*(?:pager|editor|command|cmd|external|fsmonitor|textconv|clean|smudge|helper|program)"
SHOWS_CONTENT = ("show", "diff", "log", "cat-file", "blame", "grep", "archive", "whatchanged", "diff-tree")
LISTING = ("-l", "--list", "--contains", "--no-contains", "--merged", "--no-merged", "--points-at")
REWRITES = ("checkout", "restore", "clean")
FILE_IN_REVISION = r"(?s)(?::\d:|:/|:\(top\)|(?:[^:{]|\{[^}]*\})*:)([^!^(].*)"
"""`HEAD:x`, `main@{1:00}:x`, `:2:x` or `:/x`, but not the exclusion `:!x`."""
NAMING = {
    "rev-parse": "--short --verify --abbrev-ref -q --quiet",
    "merge-base": "--fork-point",
    "describe": "--tags --abbrev --always",
    "rev-list": "--count -n -N --max-count --max-parents",
    "symbolic-ref": "--short -q",
}
"""With no options but these, a subcommand prints only the names of revisions."""


def git(call: Invocation) -> None:
    arguments = call.arguments(ordered=True)
    if not arguments.operands:
        apply(call, call.program, call.words[1:])
        call.nature = "reads" if arguments.only("--version") else "other"
        return
    for setting in arguments.values("-c"):
        key, _, value = setting.partition("=")
        if not _is_harmless(call, key, value, arguments.operands):
            call.mark_risky(f"-c {key}")
    arguments.options = [option for option in arguments.options if option.name != "-c"]
    program, words, path = enter_subcommand(call, call.program, arguments, ())
    name = call.program.aliases.get(path[-1], path[-1])
    program, words, path = enter_subcommands(call, program, words, path)
    arguments = apply(call, program, words, path)
    if name in SHOWS_CONTENT:
        _content(call, name, arguments)
    elif name in REWRITES and not arguments.has("-n", "--dry-run", "-b", "-B"):
        _rewrites(call, name, arguments)
    elif name == "mv":
        transfer(call, name, arguments)
    elif name == "config":
        _config(call, arguments)
    elif name == "push":
        _push(call, arguments)
    elif name in ("branch", "tag") and arguments.operands and not arguments.has(*LISTING):
        call.nature = "other"
    _committed(call, name, path[-1], arguments)
    call.output = _output(call, name, arguments)


def _committed(call: Invocation, name: str, last: str, arguments: Arguments) -> None:
    staged = _staged_by(name, arguments)
    listed = _listings(call, name, last, arguments)
    if not (staged or listed):
        return
    ledger = call.ledger
    for folder in ledger.resolve(".", call.cwd or ledger.workspace.root):
        top = ledger.workspace.files.git_top(folder)
        if top and staged:
            ledger.staged.append((folder, staged))
        if top and listed:
            ledger.add(ReadsCommitted(top, (*((folder, each) for each in listed), *ledger.staged)))


def _is_harmless(call: Invocation, key: str, value: str, command: list[str]) -> bool:
    """Whether a setting runs nothing. If it holds a command, that is started, so that deny rules see it."""
    key = key.lower()
    if key.startswith("alias."):
        arguments = command[1:] if command and command[0].lower() == key[len("alias.") :] else []
        if value.startswith("!"):
            call.start_script(value[1:] + ' "$@"', ["git", *arguments], covered=True)
        else:
            call.start(["git", *value.split(), *arguments], covered=True)
    elif re.fullmatch(COMMAND_SETTING, key):
        if value in HARMLESS_COMMANDS and known(key):
            return True
        call.start_script(value.removeprefix("!"), covered=True)
    return known(key) and re.fullmatch(HARMLESS_SETTING, key) is not None


def _config(call: Invocation, arguments: Arguments) -> None:
    operands = arguments.operands
    verb = operands[0] if operands and operands[0] in ("get", "list", "set", "unset", "edit") else ""
    key, value, *_ = [*(operands[1:] if verb else operands), "", ""]
    asks = verb in ("get", "list") or arguments.has("--get", "--get-all", "--get-regexp", "-l", "--list")
    if (asks or (len(operands) == 1 and not verb)) and not arguments.unlisted and not arguments.computed:
        call.nature = "reads"
        return
    for path in arguments.values("read"):
        call.write(path)
    if not _is_harmless(call, key, value, []) and not arguments.has("read"):
        personal = join(call.ledger.workspace.home, ".gitconfig")
        call.write(personal if arguments.has("--global") else join(_top(call) or HOLE, ".git/config"))


def _push(call: Invocation, arguments: Arguments) -> None:
    """`+branch` forces and `:branch` deletes."""
    for mark, options in (("+", ("--force=", "-f=")), (":", ("--delete=", "-d="))):
        if any(word.startswith(mark) for word in arguments.operands):
            call.spellings.append(("git", *options, *(word.removeprefix(mark) for word in call.plain)))


def _content(call: Invocation, name: str, arguments: Arguments) -> None:
    """Record the files that revisions and pathspecs name. Reading a committed copy counts as reading the file."""
    operands = arguments.subjects if name == "grep" else arguments.operands
    ranges = [word.rpartition(":")[2] for word in arguments.values("-L")]
    for word in (*operands, *ranges):
        if found := re.fullmatch(FILE_IN_REVISION, word):
            call.read(found[1] if found[1].startswith(("./", "../")) else join(_top(call) or HOLE, found[1]))
        elif is_pattern(word) and known(word) and not word.startswith(":"):
            tree = _pathspec(word)
            call.touches.append(Touch(Reads(tree.root, recursive=True, guess=True, filter=tree.filter), call.cwd))
        elif word.startswith(":(") and "exclude" not in word.partition(")")[0]:
            call.read(HOLE)  # a pathspec with rules of its own
        elif name != "grep" and not word.startswith((":!", ":^", ":(")):
            call.guess(word)
    if name in ("grep", "archive") or arguments.has("--no-index") or (name == "diff" and _outside(call, operands)):
        paths = [word for word in operands if is_pattern(word) or call.ledger.exists(word, call.cwd)]
        unclear = not all(map(known, operands)) or any(word.startswith(":") for word in operands)
        for tree in map(_pathspec, paths if paths and not unclear else [*paths, "."]):
            call.read(tree.root, recursive=True, filter=tree.filter)


def _outside(call: Invocation, operands: list[str]) -> bool:
    """Given a path outside the repository, `git diff` compares plain files."""
    paths = (path for word in operands if word.startswith(("/", "../")) for path in call.ledger.resolve(word, call.cwd))
    return not all(map(call.ledger.is_inside, paths))


def _rewrites(call: Invocation, name: str, arguments: Arguments) -> None:
    if name == "restore" and arguments.has("--staged", "-S") and not arguments.has("--worktree", "-W"):
        return
    after_dashes = call.words[call.words.index("--") :] if "--" in call.words else ()
    revision = name == "checkout" and arguments.operands[:1] not in (["."], ["HEAD"], list(after_dashes[1:2]))
    reverts = name != "clean" and not revision and not arguments.has("-s", "--source")
    for word in arguments.operands or (["."] if name == "clean" else []):
        if known(word) and is_pattern(word):
            call.write(Listed([_pathspec(word)]), reverts=reverts)
        elif name != "checkout" or word in after_dashes or call.ledger.exists(word, call.cwd):
            call.write(word, recursive=True, reverts=reverts)


def _pathspec(word: str) -> PathTree:
    """In a pathspec `*` crosses folders, so only the text after the last one is sure to be part of a file's name."""
    if not is_pattern(word):
        return PathTree(word, files_only=True)
    root = dirname(re.split(r"[*?\[]", word)[0]) or "."
    ending = basename(word).rpartition("*")[2]
    return PathTree(root, Filter(only=("*" + ending,) if name_glob(ending) and not is_pattern(ending) else ()), True)


def _top(call: Invocation) -> str | None:
    """The root of the repository, or the workspace's where there is none. None if the folder is in doubt."""
    workspace, folders = call.ledger.workspace, call.ledger.resolve(".", call.cwd)
    return (workspace.files.git_top(folders[0]) or workspace.root) if len(folders) == 1 else None


def _output(call: Invocation, name: str, arguments: Arguments) -> str:
    operands = arguments.operands
    if not all(map(known, operands)) or any(word.startswith((":", "-")) for word in operands):
        return HOLE
    if name == "ls-files" and arguments.only("-z -m -o -c --others --modified --cached --exclude-standard"):
        return Listed(map(_pathspec, operands or ["."]))
    if name == "diff" and arguments.has("--name-only") and call.cwd and relpath(call.cwd, _top(call) or "/") == ".":
        patterns = call.words[call.words.index("--") + 1 :] if "--" in call.words else ()
        if arguments.only("--name-only --cached --staged --diff-filter -z"):
            return Listed(map(_pathspec, patterns or ["."]))
    if name == "rev-parse" and arguments.words == ["--show-toplevel"]:
        return _top(call) or HOLE
    if name == "log" and arguments.only("--format --pretty -n -N"):
        formats = set(arguments.values("--format", "--pretty"))
        return NAME if formats and formats <= {"%h", "%H", "format:%h", "format:%H"} else HOLE
    if name == "rev-list" and arguments.has("--count") and arguments.only("--count"):
        return NUMBER
    names_revisions = name in NAMING and arguments.only(NAMING[name]) and "--" not in call.words
    return NAME if names_revisions or arguments.has("--show-current") else HOLE


# Which committed files a command would print
#
# Only git knows, so each command is turned into one that lists the same files by name. An option that is not
# understood widens the listing, and never narrows it.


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
"""These subcommands print a file's contents only when an option asks for a patch."""
BY_HUNK = word_set("-p --patch --interactive")
"""With these, a command that changes files prints each hunk and asks about it."""
DUMPS = word_set("format-patch range-diff fast-export bundle")


def _listings(call: Invocation, name: str, last: str, arguments: Arguments) -> list[Argv]:
    """Empty when the command prints no file's contents. In `git stash show`, `name` is stash and `last` is show."""
    options = {option.name for option in arguments.options}
    patch = arguments.computed or _has(options, PATCH)
    words = arguments.words
    end = words.index("--") if "--" in words else len(words)
    paths = tuple(words[end:]) if all(map(known, words[end:])) and not _has(options, {"--full-diff"}) else ()
    operands = arguments.operands[: len(arguments.operands) - len(words[end + 1 :])]
    revisions = tuple(word for word in operands if ":" not in word or word.startswith(":"))  # `REV:path` is a read
    if name in ("show", "diff") and options & SUMMARY and not patch:
        return []
    if name in ("show", "diff", "difftool") and operands and not revisions:
        return [] if name == "show" else [_files_of(word) for word in operands if known(word)]
    if not all(map(known, revisions)):
        prints = patch or name in ("show", "diff", "grep", "archive", *DUMPS)
        return [(*TRACKED, *(paths[1:] or [":/"]))] if prints else []
    everywhere = EVERY_COMMIT if _has(options, OTHER_STARTS) else ()
    compares = "--no-index" not in options and (patch or name not in LOGS)
    match name:
        case "show":
            walk = everywhere or (() if arguments.has(*COUNT) else ("--no-walk",))
            return [(*LOG, *walk, *_count(arguments, options), *revisions, *paths), *_blobs(revisions)]
        case "cat-file" if not options & {"-t", "-s", "-e"}:
            return [(*LOG, *everywhere)] if everywhere else _blobs(revisions)
        case "diff" | "difftool" | "diff-index" | "diff-files" if compares:
            staged = ("--cached",) if _has(options, {"--cached", "--staged"}) else ()
            subtrees = (_files_of(word) for word in operands if word not in revisions and known(word))
            return [("diff", *NAMES, *staged, *revisions, *paths), *subtrees]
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


def _staged_by(subcommand: str, arguments: Arguments) -> Argv | None:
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


def _count(arguments: Arguments, options: set[str]) -> Argv:
    """`-3` means the same three commits only if no other option chooses among them."""
    counts = arguments.values(*COUNT)
    plain = options <= {*PATCH, *SUMMARY, *LAYOUT, *COUNT, "--stdout"}
    return (f"--max-count={counts[-1]}",) if counts and plain and counts[-1].isdecimal() else ()


def _since(revision: str, arguments: Arguments) -> str:
    """The range that `format-patch` prints: a lone revision means the commits after it."""
    return revision if ".." in revision or arguments.has(*COUNT, "--root") else f"{revision}.."


def _blobs(revisions: Argv) -> list[Argv]:
    """A listing for each word that looks like an object id, since the id may name a file's blob."""
    ids = [word for word in revisions if re.fullmatch(r"[0-9a-fA-F]{4,64}", word)]
    return [("blob", word) for word in ids]


def _files_of(tree: str, paths: Argv = ()) -> Argv:
    """List the files of `REV` or `REV:folder`. Always list through `REV`, so that names start at the root."""
    if found := re.fullmatch(r"(?s)((?:[^:{]|\{[^}]*\})+):(.*)", tree):
        tree, folder = found.groups()
        paths = ("--", f":(literal){folder}" if folder.startswith(("./", "../")) else f":(top,literal){folder}")
    return ("diff", *NAMES, EMPTY_TREE, tree, *paths)


def _trees(call: Invocation, name: str, arguments: Arguments, operands: list[str], paths: Argv) -> list[Argv]:
    """For `grep` or `archive` on a revision. On the working tree, they are judged as a read of the folder."""
    words = operands[1:] if name == "grep" and not arguments.has("instead") else operands
    revisions = [word for word in words if not call.ledger.exists(f"{call.cwd}/{word}", None) and "*" not in word]
    paths = paths or ("--", *(word for word in words if word not in revisions))
    listed = [_files_of(word, paths) for word in revisions]
    return [*listed, ("ls-files", "--full-name", *paths)] if arguments.has("--cached") else listed


READERS: Readers = {"git": git}
