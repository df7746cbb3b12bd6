"""Other ways to write a command, so that a deny or ask rule catches it whichever way the rule is written."""

from collections.abc import Iterator

from capgraph.shell.programs.entries import Program
from capgraph.shell.programs.invocation import Invocation
from capgraph.shell.programs.options import Arguments

SHORT_NAMES = {
    "cm": "configmap", "cj": "cronjob", "crd": "customresourcedefinition", "deploy": "deployment", "ds": "daemonset",
    "ing": "ingress", "no": "node", "ns": "namespace", "po": "pod", "pv": "persistentvolume", "rs": "replicaset",
    "pvc": "persistentvolumeclaim", "sa": "serviceaccount", "sts": "statefulset", "svc": "service",
}  # fmt: skip
"""The short names of Kubernetes resource types."""
MAX_RESOURCES = 32


def add_spellings(call: Invocation, arguments: Arguments) -> None:
    """Add aliases, synonyms of global options, and resource names. Call this after the roles are applied."""
    _add_aliases(call)
    if call.program.commands:
        _rename_global_options(call)
    if call.family in ("kubectl", "oc"):
        _rename_resources(call, arguments.operands)


def attached(arguments: Arguments) -> list[str]:
    """The options as `name=value`, so that no value can be mistaken for an operand."""
    return [f"{option.name}={option.value or ''}" for option in arguments.options if option.name.startswith("-")]


def add_synonyms(call: Invocation, program: Program, arguments: Arguments) -> None:
    """`rm -r` is `rm --recursive` and `rm -R` too."""
    if not program.synonyms or program.commands:  # with subcommands, `_rename_global_options` does this
        return
    given = {option.name for option in arguments.options}
    groups = [[set(member.split("+")) for member in group.split("=")] for group in program.synonyms.split()]
    meant = set(given)
    for group in groups * 2:  # `-D` means `--delete`, which means `-d`
        if any(member <= meant for member in group):
            meant.update(*group)
    if meant != given:
        call.spellings.append((call.name, *(f"{name}=" for name in sorted(meant - given)), *call.plain))


def _rename_global_options(call: Invocation) -> None:
    """`--namespace prod` is `-n prod`, ahead of the subcommand or after it."""
    parts = [word.partition("=") for word in call.words[1:]] if call.program.synonyms else []
    for group in (group.split("=") for group in call.program.synonyms.split()):
        for other in group if any(name in group for name, _, _ in parts) else ():
            renamed = ((other if name in group else name) + equals + value for name, equals, value in parts)
            call.spellings.append((call.name, *_joined_to_value(call, other, renamed)))


def _joined_to_value(call: Invocation, option: str, words: Iterator[str]) -> Iterator[str]:
    """The words with the option joined to its value, so that the value is not mistaken for a subcommand."""
    takes_value = call.program.takes_value(option)
    return (f"{word}={next(words, '')}" if word == option and takes_value else word for word in words)


def _add_aliases(call: Invocation) -> None:
    """`docker image push` is `docker push`, and the reverse."""
    for words in [call.plain, *(spelling[1:] for spelling in call.spellings)] if call.program.aliases else ():
        for given, other in call.program.alias_pairs.get(words[0], ()) if words else ():
            if list(words[: len(given)]) == given:
                call.spellings.append((call.name, *other, *words[len(given) :]))


def _rename_resources(call: Invocation, operands: list[str]) -> None:
    """`secret`, `Secrets`, `secret/db`, `secrets.v1` and `pods,secrets` all name secrets."""
    verb = next((word for word in call.plain if word in call.program.commands), None)
    if verb not in ("get", "describe", "delete", "edit", "patch"):
        return
    options = [word for word in call.plain if word != verb and word not in operands]
    resources = [each for at, word in enumerate(operands) if not at or "/" in word for each in word.split(",")]
    for resource in resources[:MAX_RESOURCES]:
        kind, _, name = resource.partition("/")
        for spelling in _names_of_resource(kind.lower().partition(".")[0]):
            call.spellings.append((call.name, verb, spelling, *([name] if name else operands[1:]), *options))


def _names_of_resource(kind: str) -> list[str]:
    singular = SHORT_NAMES.get(kind) or (
        kind[:-2] if kind.endswith("sses") else kind if kind.endswith("ss") else kind.removesuffix("s")
    )
    plural = singular + ("es" if singular.endswith("s") else "s")
    return [singular, plural, *(short for short, full in SHORT_NAMES.items() if full == singular)]
