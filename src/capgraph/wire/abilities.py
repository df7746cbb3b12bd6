"""What each model can do behind each provider. The format and the model id decide; a base URL never does."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from msgspec import ValidationError, convert, structs

from capgraph.core.diagnostics import CapgraphError, did_you_mean
from capgraph.core.settings import Abilities, Format, Model, ModelSettings, SearchSettings
from capgraph.wire.registry import FORMATS, deferral_in

_ANTHROPIC: tuple[Format, ...] = ("anthropic",)
_OPENAI: tuple[Format, ...] = ("openai-responses", "openai-chat")
_OPENAI_IDS = "gpt-* chatgpt-* codex-* o[1-9] o[1-9]-*"

_TABLE: tuple[tuple[tuple[Format, ...], str, Mapping[str, Any]], ...] = (
    # Leaving thinking out is safe on any Claude model, and keeping it is not. So it binds unless known not to.
    (_ANTHROPIC, "*claude*", {"binds_thinking": True}),
    (_ANTHROPIC, "*claude-[23]* *claude-*-4 *claude-*-4[-@]* claude-*[a-z]-5", {"binds_thinking": False}),
    (_ANTHROPIC, "claude-*-4-[5-9]* claude-*[a-z]-5 claude-*[a-z]-5-*", {"deferral": "reference", "max_output": 32000}),
    (("openai-responses",), "gpt-5.[4-9]* gpt-6*", {"deferral": "client-search"}),
    (("openai-responses",), "gpt-5.4-nano* *-chat-latest", {"deferral": "append"}),
    (("openai-chat",), _OPENAI_IDS, {"max_tools": 128}),
    (_OPENAI, "gpt-4o* gpt-4-turbo* *-chat-latest", {"context_window": 128_000}),
)
"""Formats, globs of model ids, and what they set. Every row that matches applies, in order."""

_UNNAMED_CLAUDE = Abilities(deferral="reference", binds_thinking=True)
"""With no id at all. Every model that Anthropic serves takes references; many of OpenAI's lack tool search."""


def resolve_model(
    settings: ModelSettings, search: SearchSettings, *, format: Format | None = None, id: str | None = None
) -> Model:
    """The model with its abilities. `format` and `id` take the place of those in the settings."""
    id = id or settings.id or ""
    id = settings.aliases.get(id, id)
    format = format or FORMATS[settings.provider or provider_of(id) or "anthropic"]
    abilities = _UNNAMED_CLAUDE if format == "anthropic" and not id else Abilities()
    for formats, globs, fields in _TABLE:
        if format in formats and _matches(id, globs):
            abilities = structs.replace(abilities, **fields)
    for glob, fields in settings.abilities.items():
        if fnmatchcase(id, glob):
            abilities = _overridden(abilities, glob, fields)
    if search.dispatch and abilities.deferral != "none":
        abilities = structs.replace(abilities, deferral="dispatch")
    return Model(format, id, structs.replace(abilities, deferral=deferral_in(format, abilities.deferral)))


def provider_of(id: str) -> str | None:
    """The provider that makes the model of this id, where the id tells."""
    return "anthropic" if id.startswith("claude-") else "openai" if _matches(id, _OPENAI_IDS) else None


def _matches(id: str, globs: str) -> bool:
    return bool(id) and any(fnmatchcase(id, glob) for glob in globs.split())


def _overridden(abilities: Abilities, glob: str, fields: Mapping[str, Any]) -> Abilities:
    where, known = f'[model.abilities."{glob}"]', Abilities.__struct_fields__
    for name in fields:
        if name not in known:
            near = did_you_mean(name, known)
            remedy = f"did you mean {near}?" if near else f"the abilities are {', '.join(known)}"
            raise CapgraphError(f"{where} has an unknown key {name} ({remedy})")
    try:
        return convert({**structs.asdict(abilities), **fields}, Abilities)
    except ValidationError as error:
        raise CapgraphError(f"{where}: {error}") from None
