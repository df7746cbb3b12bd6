"""Which model a name stands for: an id, an alias, or a family such as `sonnet`. No provider is contacted."""

import os
from typing import Any

from msgspec.structs import replace

from capgraph.core.settings import Format, Model, ModelSettings, SearchSettings
from capgraph.providers.catalog import look_up
from capgraph.wire.models import resolve_model, served_by

FAMILIES = {
    "haiku": "claude-haiku-5-5",
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-6",
    "fable": "claude-fable-5-2",
}
"""The family names that agent files use in place of a model id, each with the family's newest model."""

OBJECT_MARK = "[object]"
"""The suffix for a model given as a Python object, so that a resume does not look it up by name, at another URL."""


class ModelNames:
    def __init__(self, settings: ModelSettings, search: SearchSettings) -> None:
        self.settings = settings
        self.last_run = ModelSettings()
        """The provider, model and URL of a resumed conversation's last run, used where nothing else sets them."""
        self._search = search

    def resolved(self, name: str | None, format: Format | None) -> Model:
        """The model that a user names, with its abilities."""
        settings, search = self.settings, self._search
        if name and name == self.last_run.id:
            settings = replace(settings, provider=settings.provider or self.last_run.provider)
        model = resolve_model(settings, search, format=format, id=name)
        if model.format == "anthropic" and (family := family_of(model.id)):  # as in `--model sonnet`
            id = _from_environment(family) or FAMILIES[family]
            model = resolve_model(settings, search, format="anthropic", id=id)
        if model.id and search.mode == "auto":  # this mode defers by the context window, so look that up now
            return self.with_abilities(model, look_up(model.id, settings.base_url))
        return model

    def named(self, name: str | None, *, parent: Model | None = None, format: Format | None = None) -> Model:
        """The model that a definition or an Agent call names, behind the conversation's provider.

        With no name, or a family that this provider lacks, fall back to the parent's model or the configured model.
        """
        if format is None and parent and parent.id:
            format = parent.format
        usual = parent or self.resolved(self.settings.id or self.last_run.id, format)
        if not name or name == "inherit":
            return usual
        if family := family_of(name):
            member = self.member(family, usual)
            return self.resolved(member, usual.format) if member else usual
        if parent and parent.format == "pydantic-ai" and name not in self.settings.aliases:
            if parent.id.endswith(OBJECT_MARK) or ":" not in parent.id:
                return parent
            host, _ = served_by(parent)  # only an alias may send a child's work to another company
            name = name if name.startswith(f"{host}:") else f"{host}:{name}"
        return self.resolved(name, format)

    def member(self, family: str, usual: Model) -> str | None:
        """The id of the family's model at the provider of `usual`. None means: use `usual` itself."""
        if family in self.settings.aliases:
            return self.settings.aliases[family]
        if usual.format != "anthropic":
            return None
        other_claude = usual.id.startswith("claude-") and family not in usual.id
        return _from_environment(family) or (FAMILIES[family] if other_claude else None)

    def with_abilities(self, model: Model, known: dict[str, Any]) -> Model:
        """The model with abilities that were looked up. The settings still override them."""
        return resolve_model(self.settings, self._search, format=model.format, id=model.id, known=known)


def family_of(name: str) -> str | None:
    """Other products' agent files also write `sonnet[1m]` and `Claude Sonnet 4.5`, which no API knows."""
    words = name.lower().removesuffix("[1m]").split()
    return next((word for word in words if word in FAMILIES), None)


def _from_environment(family: str) -> str | None:
    return os.environ.get(f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL")
