"""What a main thread shares with all its descendants."""

from __future__ import annotations

import os
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from capgraph.agents.budget import Budget
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import Format, Model, ModelSettings
from capgraph.wire.abilities import resolve_model

if TYPE_CHECKING:
    from capgraph.agents.runtime import Runtime
    from capgraph.agents.team import Team
    from capgraph.providers.client import Provider

NO_MODEL = """\
No model is set. Name one with --model, or with `id` under [model] in capgraph.toml:
  Anthropic   export ANTHROPIC_API_KEY=...; capgraph run --provider anthropic --model MODEL
  OpenAI      export OPENAI_API_KEY=...;    capgraph run --provider openai --model MODEL
  local       capgraph run --provider openai-chat --base-url http://127.0.0.1:8080/v1 --model MODEL
              (llama.cpp, Ollama, vLLM or any server of that API; no key is needed)"""

_FAMILY_VARIABLES = {
    family: f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL" for family in ("sonnet", "opus", "haiku", "fable")
}
"""What agent files say in place of a model id, each with the variable that Anthropic's users set it by."""


class Tree:
    def __init__(self, runtime: Runtime, conversation_id: str | None = None) -> None:
        self.id = conversation_id or os.urandom(6).hex()
        self.budget = Budget(runtime.config.limits)
        self.settings: ModelSettings = runtime.config.model
        self.api_key: str | None = None
        self.last_run = ModelSettings()
        """Where a resumed conversation was held. It fills in what nothing else says."""
        self._runtime = runtime
        self._stood_in: set[str] = set()

    def model(self, name: str | None, *, parent: Model | None = None, format: Format | None = None) -> Model:
        """The model that a definition or a call names, behind this tree's provider.

        With no name, or with a family that no alias explains, it is the parent's, or else the configured one.
        """
        format = format or (parent.format if parent and parent.id else None)
        usual = parent or self._resolved(self.settings.id or self.last_run.id, format)
        if name in (None, "inherit"):
            return usual
        named = self._resolved(name, format or (usual.format if name in _FAMILY_VARIABLES else None))
        return usual if named.id in _FAMILY_VARIABLES else named

    def _resolved(self, name: str | None, format: Format | None) -> Model:
        settings, search = self.settings, self._runtime.environment.search
        if name and name == self.last_run.id:
            settings = replace(settings, provider=settings.provider or self.last_run.provider)
        model = resolve_model(settings, search, format=format, id=name)
        variable = _FAMILY_VARIABLES.get(model.id) if model.format == "anthropic" else None
        aliased = variable and os.environ.get(variable)
        return resolve_model(settings, search, format=model.format, id=aliased) if aliased else model

    def stand_in_note(self, name: str | None, model: Model) -> str | None:
        """What to tell the user, once, when an agent that names a family runs on some other model."""
        if name not in _FAMILY_VARIABLES or name in model.id or name in self._stood_in:
            return None
        if self._resolved(name, model.format).id != name:
            return None
        self._stood_in.add(name)
        return f"agents that ask for {name} run on {model.id} (give {name} a model id under [model.aliases])"

    def model_to_run(self, name: str | None) -> Model:
        """Only now do the providers' keys and addresses count, so that what `show` prints does not depend on them."""
        from capgraph.providers.settings import with_environment

        named = self.model(name).id or None
        last = self.last_run if named == self.last_run.id else ModelSettings()
        settings = with_environment(replace(self.settings, id=named, provider=self.settings.provider or last.provider))
        if settings.provider == last.provider:  # or a local model's conversation would go to the provider's own host
            settings = replace(settings, base_url=settings.base_url or last.base_url)
        self.settings = settings
        model = self.model(None)
        self.provider(model)
        return model

    def provider(self, model: Model) -> Provider:
        if not model.id:
            raise CapgraphError(NO_MODEL)
        return self._runtime.services.provider(model.format, self.settings, self.api_key)

    @cached_property
    def team(self) -> Team:
        from capgraph.agents.team import Team

        return Team()
