"""Which model each agent of a conversation runs on, and through which provider's client."""

import asyncio
from typing import Any

from msgspec.structs import replace

from capgraph.agents.model_names import OBJECT_MARK, ModelNames, family_of
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.settings import Abilities, Model, ModelSettings, SearchSettings
from capgraph.providers.catalog import look_up
from capgraph.providers.client import ModelClient
from capgraph.providers.clients import ModelClients, pydantic_client
from capgraph.providers.environment import with_environment
from capgraph.wire.models import FORMATS, api_id, is_pydantic_name, provider_of, served_by

_NO_MODEL = """\
No model is set. Name one with --model, or with `id` under [model] in capgraph.toml:
  Anthropic   export ANTHROPIC_API_KEY=...; capgraph run --provider anthropic --model MODEL
  OpenAI      export OPENAI_API_KEY=...;    capgraph run --provider openai --model MODEL
  local       capgraph run --provider openai-chat --base-url http://127.0.0.1:8080/v1 --model MODEL
              (llama.cpp, Ollama, vLLM or any server of that API; no key is needed)
  any other   capgraph run --model google:MODEL    (by Pydantic AI's name for it; needs the pydantic-ai extra)
In Python, `agent.run` takes the same as model=, provider= and base_url=."""

_SMALL_CONTEXT = 32_000


class Models(ModelNames):
    """One conversation's provider settings, which a run may override, and what it has learned of its models."""

    def __init__(self, configured: ModelSettings, search: SearchSettings, clients: ModelClients) -> None:
        super().__init__(configured, search)
        self._configured = configured
        self._clients = clients
        self._api_key: str | None = None
        self._objects: dict[str, ModelClient] = {}
        """The clients of models that were given as objects of Pydantic AI."""
        self._learned: dict[str, Abilities] = {}
        self._checked: set[str] = set()
        self._stood_in: set[str] = set()

    def use(self, model: object, provider: str | None, base_url: str | None, api_key: str | None) -> str | None:
        """Override the configured provider settings with a run's arguments. Returns the model's name."""
        if provider and provider not in FORMATS:
            raise CapgraphError(f"There is no provider {provider!r}. Choose from {', '.join(FORMATS)}.")
        name = model if model is None or isinstance(model, str) else self._adopt(model)
        before = self.settings
        if name and name != before.id and (is_pydantic_name(name) or before.provider == "pydantic-ai"):
            before, self._api_key = self._configured, None  # the earlier key and address are another provider's
        if name in self._objects:
            provider, before = "pydantic-ai", replace(before, base_url=None)
        self.settings = replace(before, provider=provider or before.provider, base_url=base_url or before.base_url)
        self._api_key = api_key or self._api_key
        return name

    def stand_in_note(self, name: str | None, model: Model) -> str | None:
        """What to tell the user, once, when an agent that names a family runs on some other model."""
        family = family_of(name or "")
        if not family or family in model.id or family in self._stood_in or self.member(family, model):
            return None
        self._stood_in.add(family)
        return f"agents that ask for {family} run on {model.id} (give {family} a model id under [model.aliases])"

    def to_run(self, name: str | None, asked_for: str | None) -> Model:
        """The model to run the main thread on: the user's `name`, or else the model that its definition `asked_for`.

        The providers' environment variables are read only here, so that they cannot change what `show` prints.
        """
        id = self.resolved(name or self.settings.id or self.last_run.id, None).id or None
        last = self.last_run if id == self.last_run.id else ModelSettings()
        settings = with_environment(replace(self.settings, id=id, provider=self.settings.provider or last.provider))
        if settings.provider == last.provider:  # or a local model's conversation would go to the provider's own host
            settings = replace(settings, base_url=settings.base_url or last.base_url)
        keyed_for = provider_of(self._configured.id or "", self._configured)
        if settings.provider == "pydantic-ai" and keyed_for not in (None, "pydantic-ai"):
            settings = replace(settings, api_key_env=None)
        self.settings = settings
        model = self.named(None if name else asked_for)
        if not model.id and model.format == "anthropic" and family_of(asked_for or ""):
            model = self.resolved(asked_for, model.format)
        if not model.id:
            raise CapgraphError(_NO_MODEL)
        if model.format == "pydantic-ai":
            self.client(model)  # fails now for a missing extra or key, before any server starts
        return model

    def client(self, model: Model) -> ModelClient:
        if not model.id:
            raise CapgraphError(_NO_MODEL)
        clients, settings = self._clients, self.settings
        if model.format != "pydantic-ai":
            return clients.get(model.format, settings, self._api_key)
        if model.id in self._objects:
            return self._objects[model.id]
        if model.id.endswith(OBJECT_MARK):
            raise CapgraphError(f"This conversation ran on an object for {api_id(model.id)}. Give the model again.")
        if settings.provider == "pydantic-ai" and (settings.id or "").partition(":")[0] == served_by(model)[0]:
            return clients.get(model.format, settings, self._api_key, api_id(model.id))
        return clients.get(model.format, ModelSettings(), None, api_id(model.id))

    async def learn(self, model: Model) -> Abilities:
        """The model's abilities with its context window and prices, which are slow to look up the first time."""
        if model.id not in self._learned:
            known = await asyncio.to_thread(look_up, model.id, self.settings.base_url)
            self._learned.setdefault(model.id, self.with_abilities(model, known).abilities)
        return self._learned[model.id]

    def abilities(self, model: Model) -> Abilities:
        """The result of `learn` if it has run, or else the abilities known without a look-up."""
        return self._learned.get(model.id, model.abilities)

    async def check_server(self, model: Model) -> str | None:
        """After a model's first reply, learn the context window that Ollama gives it. Returns a warning if small."""
        if model.id in self._checked:
            return None
        self._checked.add(model.id)
        window = await self.client(model).served_context(served_by(model)[1])
        if window is None:
            return None
        self._learned[model.id] = self.with_abilities(model, {"context_window": window} if window else {}).abilities
        if not window and self._learned[model.id].context_window != Abilities().context_window:  # the settings give it
            return None
        size = f"{window:,} tokens" if window else "a size that it did not tell, perhaps only 4,096 tokens"
        warning = f"Ollama gives {model.id} a context of {size}, and silently cuts any longer prompt."
        return f"{warning} Start it with OLLAMA_CONTEXT_LENGTH=64000." if window < _SMALL_CONTEXT else None

    def _adopt(self, model: Any) -> str:
        name, client = pydantic_client(model, ModelSettings())
        self._objects[name + OBJECT_MARK] = client
        return name + OBJECT_MARK
