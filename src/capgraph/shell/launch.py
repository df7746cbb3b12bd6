"""From the words of one external command to its actions, and to those of the commands that it starts."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module

from msgspec.structs import replace

from capgraph.core.actions import HOLE, ReadsVariable, Runs
from capgraph.shell.interpret import interpret
from capgraph.shell.invocation import Invocation, ShellContext
from capgraph.shell.network import network_use
from capgraph.shell.outputs import output_of
from capgraph.shell.programs import UNFAMILIAR
from capgraph.shell.values import NAME, Listed, shown

SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/sbin", "/usr/sbin", "/usr/local/bin", "/opt/homebrew/bin")
SPECIAL = {
    "env": "wrappers.env", "sudo": "wrappers.env", "xargs": "wrappers.xargs", "bash": "wrappers.shell",
    "find": "find.find", "sed": "editors.sed", "awk": "editors.awk", "git": "git.git", "grep": "searchers.grep",
    "rg": "searchers.ripgrep", "tar": "archives.tar", "dd": "files.dd", "cp": "files.copy", "mv": "files.copy",
    "ln": "files.copy", "install": "files.copy", "rsync": "files.copy", "jq": "editors.jq",
    "make": "wrappers.make", "ls": "files.ls", "unzip": "archives.unzip", "fd": "searchers.fd",
    "pnpm": "wrappers.package_manager", "tee": "files.tee", "parallel": "wrappers.parallel",
    "ps": "wrappers.ps", "envsubst": "wrappers.envsubst",
    "printenv": "wrappers.printenv", "tree": "files.tree", "kubectl": "kubectl.kubectl", "oc": "kubectl.kubectl",
    **dict.fromkeys(("at", "batch", "su"), "wrappers.input_runner"),
}  # fmt: skip
"""Each is imported when its program first comes up, which keeps start-up short."""


def describe(call: Invocation) -> None:
    if call.family in SPECIAL:
        _special(call.family)(call)
    else:
        call.output = output_of(call, interpret(call))


@cache
def _special(family: str) -> Callable[[Invocation], None]:
    module, _, function = SPECIAL[family].partition(".")
    reader: Callable[[Invocation], None] = getattr(import_module(f"capgraph.shell.special.{module}"), function)
    return reader


def record(call: Invocation, context: ShellContext, settings: Sequence[str], written: tuple[str, ...] = ()) -> Runs:
    """Enter a described call in the ledger. Gives the command whose rule covers what it does."""
    folder, slash, name = call.words[0].rpartition("/")
    # A program elsewhere may be anything. What its name suggests counts against it, and never for it.
    genuine = (not slash or folder in SYSTEM_FOLDERS) and name == call.name
    if not genuine:
        call.nature, call.output = "other", HOLE
    if slash and not genuine:
        call.guess(call.words[0])
    run = _runs(call, context, settings, written, (name if genuine else call.words[0], *call.plain))
    call.ledger.add(run)
    call.ledger.may_have_removed |= call.nature not in ("reads", "wrapper", "edits")
    responsible = context.cover or run
    for touch in call.touches:
        call.ledger.touch(touch.access if touch.incidental else replace(touch.access, by=responsible), touch.cwd)
    for variable in call.variables:
        call.ledger.add(ReadsVariable(variable, responsible))
    for path, target in call.links:
        call.ledger.link(path, target)
    return responsible


def _runs(
    call: Invocation, context: ShellContext, settings: Sequence[str], written: tuple[str, ...], plain: tuple[str, ...]
) -> Runs:
    words, argv = _matchable(call.words), tuple(map(shown, call.words))
    plain = _matchable(plain)
    spellings = list(call.spellings)
    if call.name != call.family and call.name.rstrip("0123456789.") == call.family:  # as `pip3` is
        spellings.append((call.family, *plain[1:]))
    if call.name.endswith(".__main__"):  # under `python -m`
        spellings.append((call.name.removesuffix(".__main__"), *plain[1:]))
    host, dash, subcommand = call.name.partition("-")
    if dash and call.programs.get(host).commands:  # as `git-push` and `docker-compose` are
        spellings.append((host, subcommand, *words[1:]))
    uses_network, hosts = network_use(call.family, plain[1:], call.nature)
    run = Runs(
        argv,
        uses_network=uses_network,
        hosts=hosts,
        wrapper=call.nature == "wrapper" or context.cover is not None,
        words=words if words != argv else (),
        plain=plain if plain != words else (),
        spellings=tuple(map(_matchable, spellings)),
        written=written if written != words else (),
        prefix=(*(setting for setting in settings if setting not in context.prefix), *context.prefix),
    )
    if context.cover:
        return run
    if call.caveat or (settings and _is_steered_by(call, settings)):
        caveat = call.caveat or f"{settings[0].partition('=')[0]} may change what it runs"
        return replace(run, caveat=caveat, exact=call.caveat is not None, wrapper=False)
    return replace(run, nature=call.nature) if call.nature == "reads" or call.nature == "edits" else run


def _is_steered_by(call: Invocation, settings: Sequence[str]) -> bool:
    """Steering variables mean nothing to plain readers and editors. `npm --version` is none: it is still node."""
    if call.nature in ("other", "runner"):
        return True
    if call.family == "git":
        return any(setting.startswith("GIT_") for setting in settings)
    return call.program is not UNFAMILIAR and call.program.nature in ("other", "runner")


def _matchable(words: Sequence[str]) -> tuple[str, ...]:
    """Plain strings, in which a listed path is marked as being no option."""
    return tuple(word if type(word) is str else NAME if isinstance(word, Listed) else str(word) for word in words)
