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

_FAMILIES = frozenset({"inherit", "sonnet", "opus", "haiku", "fable"})
"""What agent files say in place of a model id. Without an alias for it, each inherits."""


class Tree:
    def __init__(self, runtime: Runtime, conversation_id: str | None = None) -> None:
        self.id = conversation_id or os.urandom(6).hex()
        self.budget = Budget(runtime.config.limits)
        self.settings: ModelSettings = runtime.config.model
        self.api_key: str | None = None
        self._runtime = runtime

    def model(self, name: str | None, *, parent: Model | None = None, format: Format | None = None) -> Model:
        """The model that a definition or a call names, behind this tree's provider."""
        name = self.settings.aliases.get(name, name) if name else None
        if name is None or name in _FAMILIES:
            if parent:
                return parent
            name = self.settings.id
        format = format or (parent.format if parent and parent.id else None)
        return resolve_model(self.settings, self._runtime.environment.search, format=format, id=name or "")

    def model_to_run(self, name: str | None) -> Model:
        """Only now do the providers' variables count, so that what `show` prints does not depend on a key."""
        from capgraph.providers.settings import with_environment

        named = self.model(name).id or None
        self.settings = with_environment(replace(self.settings, id=named))
        model = self.model(named)
        self.provider(model)
        return model

    def provider(self, model: Model) -> Provider:
        if not model.id:
            raise CapgraphError(NO_MODEL)
        return self._runtime.provider(model.format, self.settings.base_url, self.api_key)

    @cached_property
    def team(self) -> Team:
        from capgraph.agents.team import Team

        return Team()
