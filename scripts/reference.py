"""Write docs/reference.md from the declarations of the settings and the commands: `make reference`."""

import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from msgspec import NODEFAULT, Struct, structs

from capgraph.cli.main import COMMANDS, capgraph
from capgraph.cli.parameters import with_agent_options
from capgraph.config.agents import AGENT
from capgraph.config.hooks import HOOK
from capgraph.config.mcp_files import ENTRY
from capgraph.config.schema import Field, Schema
from capgraph.config.settings_file import CAPGRAPH
from capgraph.config.spelling import fold
from capgraph.core.keys import Key
from capgraph.core.settings import Abilities, Settings

PAGE = Path(__file__).parents[1] / "docs/reference.md"

INTRODUCTION = """\
# Reference

Every [key](#keys) and [command](#commands). `make reference` writes this page from their declarations, so edit those.

## Keys

[Configuration](configuration.md) says which files hold these, and how they add up. Case, `_` and `-` do not matter in
a key. ● marks one that waits for [trust](configuration.md#trust) when a project uses it to allow more, and † one that
a running gateway does not reload.
"""

BUILT = {
    "mcp": ("[mcp.NAME]", "An [MCP server](servers.md). A project's needs trust as a whole.", ENTRY),
    "agents": (
        "[agents.NAME]",
        "An [agent](agents.md#define-an-agent). Its file's frontmatter has the same keys.",
        AGENT,
    ),
    "hooks": ("[[hooks.EVENT]]", "A [hook](permissions.md#hooks). A project's needs trust.", HOOK),
}
"""The tables that the loader reads with a schema of their own."""


def page() -> str:
    return "\n".join([INTRODUCTION, *keys(), *commands()])


def keys() -> Iterator[str]:
    about = {
        key.name or member.name: key.help
        for member in structs.fields(Settings)
        for key in get_args(member.type)[1:]
        if isinstance(key, Key)
    }
    tables: dict[str, list[Field]] = {}
    for field in (field for field in CAPGRAPH.fields if field.attributes and field.key not in BUILT):
        table = field.key.partition(".")[0] if "." in field.key else "Top level"
        is_own_table = is_record(field.type) and "." not in field.key
        tables.setdefault(
            "Managed only" if field.declared.managed_only else field.key if is_own_table else table, []
        ).append(field)
    last = [(name, tables.pop(name)) for name in ("Top level", "Managed only")]
    for name, fields in tables.items():
        if "." in fields[0].key:
            yield from section(f"`[{name}]`", about.get(name, ""), fields, f"{name}.")
        yield from (line for field in fields for line in record_section(field))
    for title, text, schema in BUILT.values():
        yield from section(f"`{title}`", text, [field for field in schema.fields if field.attributes], marks=False)
    for title, fields in last:
        yield from section(title, "", fields)


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct) and bool(Schema(kind).fields)


def record_section(field: Field) -> Iterator[str]:
    is_named = field.each == "entry" or get_origin(field.type) is Mapping
    kind = field.type if is_record(field.type) else next(filter(is_record, get_args(field.type)), None)
    if kind:
        title = (
            f"[{field.key}.NAME]"
            if is_named
            else f"[[{field.key}]]"
            if field.each or get_origin(field.type) is tuple
            else f"[{field.key}]"
        )
        yield from section(f"`{title}`{marks_of(field)}", field.declared.help, Schema(kind).fields, marks=False)


def section(title: str, text: str, fields: Iterable[Field], prefix: str = "", *, marks: bool = True) -> Iterator[str]:
    yield f"### {title}\n" + (f"\n{text}\n" if text else "")
    yield "|Key|Default|Meaning|\n|-|-|-|"
    for field in fields:
        name = field.key.removeprefix(prefix) + (".NAME" if field.each == "entry" else "")
        others = [path for path in field.spellings if fold(path) != fold(field.key)]
        sentences = (
            field.declared.help,
            f"Its keys are {quoted(Abilities.__struct_fields__)}." if field.declared.read == "abilities" else "",
            f"One of {quoted(get_args(field.type))}." if get_origin(field.type) is Literal else "",
            "No file can turn it off again." if field.declared.sticky and not field.declared.managed_only else "",
            f"Also {quoted(others)}." if others else "",
        )
        yield row(f"`{name}`{marks_of(field) if marks else ''}", default_of(field), " ".join(filter(None, sentences)))
    yield ""


def marks_of(field: Field) -> str:
    key = field.declared
    only_adds_limits = key.looser == "fewer" and field.each
    needs_trust = key.looser != "never" and not (only_adds_limits or key.sticky or key.managed_only)
    return " ●" * needs_trust + " †" * key.restart


def default_of(field: Field) -> str:
    default = field.default
    if default is NODEFAULT:
        return "required"
    if isinstance(default, frozenset | tuple):
        return ", ".join(sorted(map(str, default))) or "`[]`"
    return "" if default in (None, "", {}) else f"`{json.dumps(default)}`"


def commands() -> Iterator[str]:
    root = click.Context(capgraph, info_name="capgraph")
    shared = click.command()(with_agent_options(lambda options: None)).params
    yield "## Commands\n"
    yield "[Another page](cli.md) has the exit statuses and the JSON. These options go before the command:\n"
    yield from options(capgraph.params, root)
    for name in (name for group in COMMANDS.values() for name in group):
        yield from command(capgraph.get_command(root, name), root, {each.name for each in shared})
    yield "### Agent options\n"
    yield from options(shared, root)


def command(found: Any, parent: click.Context, shared: set[str | None]) -> Iterator[str]:
    context = click.Context(found, parent, info_name=found.name)
    takes_shared = shared <= {each.name for each in found.params}
    usage = " ".join(piece for piece in found.collect_usage_pieces(context) if piece != "[OPTIONS]")
    yield f"### {context.command_path.removeprefix('capgraph ')}\n\n`{f'{context.command_path} {usage}'.strip()}`\n"
    yield (
        inspect.cleandoc(found.help or "").replace("\b\n", "")
        + (" Takes the [agent options](#agent-options)." * takes_shared)
        + "\n"
    )
    yield from options([each for each in found.params if not (takes_shared and each.name in shared)], context)
    for subcommand in getattr(found, "commands", {}).values():
        yield from command(subcommand, context, shared)


def options(parameters: Iterable[click.Parameter], context: click.Context) -> Iterator[str]:
    records = [
        record for each in parameters if isinstance(each, click.Option) and (record := each.get_help_record(context))
    ]
    if records:
        yield "|Option|Meaning|\n|-|-|"
        yield from (row(f"`{option}`", " ".join(meaning.split())) for option, meaning in records)
        yield ""


def quoted(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def row(*cells: str) -> str:
    return "|" + "|".join(cell.replace("|", "\\|") for cell in cells) + "|"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
