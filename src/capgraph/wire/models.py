"""What each model can do behind each provider. The format and the model id decide; a base URL never does.

Context windows and prices come from `providers.catalog`. The table here holds the facts that it lacks.
"""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from types import MappingProxyType
from typing import Any, get_args

from msgspec import ValidationError, convert, structs, to_builtins

from capgraph.core.diagnostics import CapgraphError, suggestion
from capgraph.core.settings import Abilities, Deferral, Format, Model, ModelSettings, ProviderName, SearchSettings

FORMATS: dict[ProviderName, Format] = {name: name for name in get_args(ProviderName)} | {"openai": "openai-responses"}
"""The format of each provider."""
HTTP_FORMATS = tuple(format for format in FORMATS.values() if format != "pydantic-ai")
"""The formats that capgraph speaks itself, and that a caller's own loop can use."""
_NATIVE_DEFERRAL: Mapping[Format, Deferral] = {"anthropic": "reference", "openai-responses": "client-search"}

_ALL = tuple(FORMATS.values())
_ANTHROPIC: tuple[Format, ...] = ("anthropic",)
_CHAT: tuple[Format, ...] = ("openai-chat",)
_RESPONSES: tuple[Format, ...] = ("openai-responses",)
_OPENAI_IDS = "gpt-* chatgpt-* codex-* o[1-9] o[1-9]-*"
_CLAUDE_5 = "claude-*[a-z]-5 claude-*[a-z]-5-* claude-mythos-*"

_TABLE: tuple[tuple[tuple[Format, ...], str, Mapping[str, Any]], ...] = (
    # Leaving thinking out is safe on any Claude model, and keeping it is not. So assume that it binds.
    (_ALL, "claude*", {"binds_thinking": True, "max_output": 32_000}),
    (_ALL, "claude-[23]* claude-*-4 claude-*-4-* claude-*[a-z]-5", {"binds_thinking": False}),
    (_ALL, "claude-3-5-*", {"max_output": 8_192}),
    (_ALL, "claude-2* claude-3-[a-z]*", {"max_output": 4_096}),
    (_ALL, "claude-*-4-5*", {"max_output": 64_000}),
    (_ALL, f"claude-*-4-[6-9]* {_CLAUDE_5}", {"max_output": 128_000}),
    (_ANTHROPIC, f"claude-*-4-[5-9]* {_CLAUDE_5}", {"deferral": "reference"}),
    # Thinking counts as output, so these would use up a smaller limit before they said anything.
    (_ALL, "*thinking* *reasoner* deepseek-[rv][14]* kimi-* glm-* minimax-* gpt-oss* qwq*", {"max_output": 32_000}),
    (_RESPONSES, "gpt-5.[4-9]* gpt-6*", {"deferral": "client-search"}),
    (_RESPONSES, "gpt-5.4-nano* *-chat-latest", {"deferral": "append"}),
    (_CHAT, _OPENAI_IDS, {"max_tools": 128}),
    (_CHAT, "deepseek-* kimi-*", {"needs_reasoning": True}),
    (_CHAT + _RESPONSES, "gemini-* grok-* kimi-* moonshot-*", {"basic_schemas": True}),
    (_ALL, "gemini-*", {"max_tools": 512}),
    (_ALL, "*mistral* pixtral* magistral*", {"max_images": 8}),
    (_ALL, "*-chat-latest", {"context_window": 128_000}),
)
"""Formats, globs of `base_id`s, and what they set. Every row that matches applies, in order."""

_BEDROCK_IMAGES = 20
_UNNAMED_CLAUDE = Abilities(deferral="reference", binds_thinking=True)
"""The abilities when no model is named. All of Anthropic's models take references; many of OpenAI's lack search."""


def resolve_model(
    settings: ModelSettings,
    search: SearchSettings,
    *,
    format: Format | None = None,
    id: str | None = None,
    known: Mapping[str, Any] = MappingProxyType({}),
) -> Model:
    """The model with its abilities: the defaults, then those `known` from elsewhere, then the table, then config.

    `format` and `id` take the place of those in the settings.
    """
    id = id or settings.id or ""
    id = settings.aliases.get(id, id)
    format = format or FORMATS[provider_of(id, settings) or "anthropic"]
    abilities = structs.replace(_UNNAMED_CLAUDE if format == "anthropic" and not id else Abilities(), **known)
    for formats, globs, fields in _TABLE if id else ():
        if format in formats and _matches(base_id(id), globs):
            abilities = structs.replace(abilities, **fields)
    if format == "anthropic" and id and not id.startswith("claude-"):  # clouds and routers may refuse references
        abilities = structs.replace(abilities, deferral="append")
    if id.startswith("bedrock:") or "anthropic.claude" in id:
        abilities = structs.replace(abilities, max_images=min(abilities.max_images, _BEDROCK_IMAGES))
    if id.lower().endswith("[1m]"):
        abilities = structs.replace(abilities, context_window=1_000_000)
    for glob, fields in settings.abilities.items():
        if glob == id or fnmatchcase(api_id(id), glob):
            abilities = _overridden(abilities, glob, fields)
    if search.dispatch and abilities.deferral != "none":
        abilities = structs.replace(abilities, deferral="dispatch")
    return Model(format, id, structs.replace(abilities, deferral=deferral_in(format, abilities.deferral)))


def deferral_in(format: Format, deferral: Deferral) -> Deferral:
    """The nearest kind of deferral that the format can express."""
    return deferral if deferral in ("dispatch", "none", _NATIVE_DEFERRAL.get(format)) else "append"


def provider_of(id: str, settings: ModelSettings) -> ProviderName | None:
    """The configured provider, else the one that the id implies.

    A Pydantic AI name overrides the configured provider, unless the settings also give that provider's address.
    """
    if is_pydantic_name(id) and not (settings.provider and settings.base_url):
        return "pydantic-ai"
    if settings.provider:
        return settings.provider
    return "anthropic" if id.startswith("claude-") else "openai" if _matches(id, _OPENAI_IDS) else None


def is_pydantic_name(id: str) -> bool:
    """True of `google:gemini-3-pro`, but not of Ollama's `mistral:7b`, OpenAI's `ft:gpt-4o:acme` or an ARN."""
    return ":" in id and bool(re.match(r"(?!ft:|arn:)(gateway/)?[a-z][a-z-]*:(?!latest$|cloud$|\d)\S", id))


def served_by(model: Model) -> tuple[str, str]:
    """Whose API serves the model, and its id there."""
    if model.format == "pydantic-ai":
        host, _, name = api_id(model.id).partition(":")
        return host, name or host
    return model.format.partition("-")[0], api_id(model.id)


def api_id(id: str) -> str:
    """The id without a suffix that no API knows, such as the `[1m]` that asks Claude Code for a long context."""
    return id.rpartition("[")[0] if id.endswith("]") and "[" in id else id


def base_id(id: str) -> str:
    """The maker's own id, from a cloud's or a router's, such as `us.anthropic.claude-opus-4-5-v1:0`."""
    id = api_id(id).lower()
    id = (id.partition(":")[2] if is_pydantic_name(id) else id).rpartition("/")[2].replace(":", "-")
    if "claude" in id:
        return id[id.index("claude") :].replace(".", "-").replace("@", "-").partition("-v1")[0]
    return id.removeprefix("openai.")


def _matches(id: str, globs: str) -> bool:
    return bool(id) and any(fnmatchcase(id, glob) for glob in globs.split())


def _overridden(abilities: Abilities, glob: str, fields: Mapping[str, Any]) -> Abilities:
    where, known = f'[model.abilities."{glob}"]', Abilities.__struct_fields__
    for name in fields:
        if name not in known:
            raise CapgraphError(f"{where} has an unknown key {name} ({suggestion(name, known, 'the abilities')})")
    try:
        return convert({**to_builtins(abilities), **fields}, Abilities)
    except ValidationError as error:
        raise CapgraphError(f"{where}: {error}") from None
