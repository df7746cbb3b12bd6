"""Which model each agent of a tree runs on, and through which provider."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import Abilities, Format, Model, ModelSettings
from capgraph.wire.models import FORMATS, api_id, is_pydantic_name, provider_of, resolve_model, served_by

if TYPE_CHECKING:
    from capgraph.agents.runtime import Runtime
    from capgraph.providers.client import ModelClient

FAMILIES = {
    "haiku": "claude-haiku-5-5",
    "sonnet": "claude-sonnet-5-6",
    "opus": "claude-opus-5-6",
    "fable": "claude-fable-5-2",
}
"""What agent files say in place of a model id, each with its newest member."""

_NO_MODEL = """\
No model is set. Name one with --model, or with `id` under [model] in capgraph.toml:
  Anthropic   export ANTHROPIC_API_KEY=...; capgraph run --provider anthropic --model MODEL
  OpenAI      export OPENAI_API_KEY=...;    capgraph run --provider openai --model MODEL
  local       capgraph run --provider openai-chat --base-url http://127.0.0.1:8080/v1 --model MODEL
              (llama.cpp, Ollama, vLLM or any server of that API; no key is needed)
  any other   capgraph run --model google:MODEL    (by Pydantic AI's name for it; needs the pydantic-ai extra)
In Python, `agent.run` takes the same as model=, provider= and base_url=."""

_OBJECT = "[object]"
"""Ends the id of a model that was given as an object. Its name alone could lead to another address on a resume."""
_SMALL_CONTEXT = 32_000


class Models:
    def __init__(self, runtime: Runtime) -> None:
        self.settings: ModelSettings = runtime.config.model
        self.last_run = ModelSettings()
        """Where a resumed conversation was held. It fills in what nothing else says."""
        self._runtime = runtime
        self._api_key: str | None = None
        self._stood_in: set[str] = set()
        self._objects: dict[str, ModelClient] = {}
        self._learned: dict[str, Abilities] = {}
        self._checked: set[str] = set()

    def use(self, model: object, provider: str | None, base_url: str | None, api_key: str | None) -> str | None:
        """What is given takes the place of what is configured. Returns the model's name."""
        if provider and provider not in FORMATS:
            raise CapgraphError(f"There is no provider {provider!r}. Choose from {', '.join(FORMATS)}.")
        name = model if model is None or isinstance(model, str) else self._adopt(model)
        before = self.settings
        if name and name != before.id and (is_pydantic_name(name) or before.provider == "pydantic-ai"):
            before, self._api_key = self._runtime.config.model, None  # an earlier run's key and address are another's
        if name in self._objects:
            provider, before = "pydantic-ai", replace(before, base_url=None)
        self.settings = replace(before, provider=provider or before.provider, base_url=base_url or before.base_url)
        self._api_key = api_key or self._api_key
        return name

    def resolved(self, name: str | None, format: Format | None) -> Model:
        """The model that a user names, with its abilities."""
        settings, search = self.settings, self._runtime.environment.search
        if name and name == self.last_run.id:
            settings = replace(settings, provider=settings.provider or self.last_run.provider)
        model = resolve_model(settings, search, format=format, id=name)
        if model.format == "anthropic" and (family := _family(model.id)):  # as in `--model sonnet`
            id = _from_environment(family) or FAMILIES[family]
            model = resolve_model(settings, search, format="anthropic", id=id)
        if model.id and search.mode == "auto":  # which defers by the context window, so that is needed at once
            from capgraph.providers.catalog import look_up

            return self._with(model, look_up(model.id, settings.base_url))
        return model

    def named(self, name: str | None, *, parent: Model | None = None, format: Format | None = None) -> Model:
        """The model that a definition or a call names, behind this tree's provider.

        With no name, or with a family that has no member here, it is the parent's, or else the configured one.
        """
        if format is None and parent and parent.id:
            format = parent.format
        usual = parent or self.resolved(self.settings.id or self.last_run.id, format)
        if not name or name == "inherit":
            return usual
        if family := _family(name):
            member = self._member(family, usual)
            return self.resolved(member, usual.format) if member else usual
        if parent and parent.format == "pydantic-ai" and name not in self.settings.aliases:
            if parent.id in self._objects or ":" not in parent.id:
                return parent
            host, _ = served_by(parent)  # only an alias may send a child's work to another company
            name = name if name.startswith(f"{host}:") else f"{host}:{name}"
        return self.resolved(name, format)

    def stand_in_note(self, name: str | None, model: Model) -> str | None:
        """What to tell the user, once, when an agent that names a family runs on some other model."""
        family = _family(name or "")
        if not family or family in model.id or family in self._stood_in or self._member(family, model):
            return None
        self._stood_in.add(family)
        return f"agents that ask for {family} run on {model.id} (give {family} a model id under [model.aliases])"

    def to_run(self, name: str | None, asked_for: str | None) -> Model:
        """The main thread's model: `name`, or else the one that its definition has `asked_for`.

        Only now do the providers' variables count, so that what `show` prints does not depend on them.
        """
        from capgraph.providers.environment import with_environment

        id = self.resolved(name or self.settings.id or self.last_run.id, None).id or None
        last = self.last_run if id == self.last_run.id else ModelSettings()
        settings = with_environment(replace(self.settings, id=id, provider=self.settings.provider or last.provider))
        if settings.provider == last.provider:  # or a local model's conversation would go to the provider's own host
            settings = replace(settings, base_url=settings.base_url or last.base_url)
        configured = self._runtime.config.model
        keyed_for = provider_of(configured.id or "", configured)
        if settings.provider == "pydantic-ai" and keyed_for not in (None, "pydantic-ai"):
            settings = replace(settings, api_key_env=None)
        self.settings = settings
        model = self.named(None if name else asked_for)
        if not model.id and model.format == "anthropic" and _family(asked_for or ""):
            model = self.resolved(asked_for, model.format)
        if not model.id:
            raise CapgraphError(_NO_MODEL)
        if model.format == "pydantic-ai":
            self.provider(model)  # fails now for a missing extra or key, before any server starts
        return model

    def provider(self, model: Model) -> ModelClient:
        if not model.id:
            raise CapgraphError(_NO_MODEL)
        services, settings = self._runtime.services, self.settings
        if model.format != "pydantic-ai":
            return services.provider(model.format, settings, self._api_key)
        if model.id in self._objects:
            return self._objects[model.id]
        if model.id.endswith(_OBJECT):
            raise CapgraphError(f"This conversation ran on an object for {api_id(model.id)}. Give the model again.")
        if settings.provider == "pydantic-ai" and (settings.id or "").partition(":")[0] == served_by(model)[0]:
            return services.provider(model.format, settings, self._api_key, api_id(model.id))
        return services.provider(model.format, ModelSettings(), None, api_id(model.id))

    async def learn(self, model: Model) -> Abilities:
        """The model's abilities with its context window and prices, which are slow to look up the first time."""
        if model.id not in self._learned:
            import asyncio

            from capgraph.providers.catalog import look_up

            known = await asyncio.to_thread(look_up, model.id, self.settings.base_url)
            self._learned.setdefault(model.id, self._with(model, known).abilities)
        return self._learned[model.id]

    def abilities(self, model: Model) -> Abilities:
        """What has been learned so far."""
        return self._learned.get(model.id, model.abilities)

    async def check_server(self, model: Model) -> str | None:
        """After a model's first reply, take up the context that Ollama gives it. Returns a warning if that is small."""
        if model.id in self._checked:
            return None
        self._checked.add(model.id)
        window = await self.provider(model).served_context(served_by(model)[1])
        if window is None:
            return None
        self._learned[model.id] = self._with(model, {"context_window": window} if window else {}).abilities
        if not window and self._learned[model.id].context_window != Abilities().context_window:  # config tells it
            return None
        size = f"{window:,} tokens" if window else "a size that it did not tell, perhaps only 4,096 tokens"
        warning = f"Ollama gives {model.id} a context of {size}, and silently cuts any longer prompt."
        return f"{warning} Start it with OLLAMA_CONTEXT_LENGTH=64000." if window < _SMALL_CONTEXT else None

    def _with(self, model: Model, known: dict[str, Any]) -> Model:
        search = self._runtime.environment.search
        return resolve_model(self.settings, search, format=model.format, id=model.id, known=known)

    def _adopt(self, model: Any) -> str:
        from capgraph.providers.pydantic_ai import PydanticClient, name_of

        name = name_of(model) + _OBJECT
        self._objects[name] = PydanticClient(model, ModelSettings())
        return name

    def _member(self, family: str, usual: Model) -> str | None:
        """The id that a family stands for beside the `usual` model. None when that one is to do the job."""
        if family in self.settings.aliases:
            return self.settings.aliases[family]
        if usual.format != "anthropic":
            return None
        other_claude = usual.id.startswith("claude-") and family not in usual.id
        return _from_environment(family) or (FAMILIES[family] if other_claude else None)


def _family(name: str) -> str | None:
    """Other products' agent files also write `sonnet[1m]` and `Claude Sonnet 4.5`, which no API knows."""
    words = name.lower().removesuffix("[1m]").split()
    return next((word for word in words if word in FAMILIES), None)


def _from_environment(family: str) -> str | None:
    return os.environ.get(f"ANTHROPIC_DEFAULT_{family.upper()}_MODEL")
