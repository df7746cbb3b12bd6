"""Other ways to write a call, so that a deny or ask rule catches it whichever way the rule is written."""

from collections.abc import Iterator

from capgraph.shell.invocation import Invocation
from capgraph.shell.options import Arguments
from capgraph.shell.programs import Program


def attached(arguments: Arguments) -> list[str]:
    """The options in a form whose values nobody can take for operands."""
    return [f"{option.name}={option.value or ''}" for option in arguments.options if option.name.startswith("-")]


def add_synonyms(call: Invocation, program: Program, arguments: Arguments) -> None:
    if not program.synonyms or program.commands:  # those are for `rename_global_options`
        return
    given = {option.name for option in arguments.options}
    groups = [[set(member.split("+")) for member in group.split("=")] for group in program.synonyms.split()]
    meant = set(given)
    for group in groups * 2:  # `-D` means `--delete`, which means `-d`
        if any(member <= meant for member in group):
            meant.update(*group)
    if meant != given:
        call.spellings.append((call.name, *(f"{name}=" for name in sorted(meant - given)), *call.plain))


def rename_global_options(call: Invocation) -> None:
    """`--namespace prod` is `-n prod`, ahead of the subcommand or after it."""
    parts = [word.partition("=") for word in call.words[1:]] if call.program.synonyms else []
    for group in (group.split("=") for group in call.program.synonyms.split()):
        for other in group if any(name in group for name, _, _ in parts) else ():
            renamed = ((other if name in group else name) + equals + value for name, equals, value in parts)
            call.spellings.append((call.name, *_joined_to_value(call, other, renamed)))


def _joined_to_value(call: Invocation, option: str, words: Iterator[str]) -> Iterator[str]:
    """So that the value is not taken for a subcommand."""
    takes_value = call.program.takes_value(option)
    return (f"{word}={next(words, '')}" if word == option and takes_value else word for word in words)


def add_twins(call: Invocation) -> None:
    """`docker image push` is `docker push`, and the reverse."""
    for words in [call.plain, *(spelling[1:] for spelling in call.spellings)] if call.program.aliases else ():
        for given, other in call.program.twins.get(words[0], ()) if words else ():
            if list(words[: len(given)]) == given:
                call.spellings.append((call.name, *other, *words[len(given) :]))
