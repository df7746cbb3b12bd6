"""Where each provider is, and how the environment completes the model settings."""

import os
from collections.abc import Mapping

from msgspec import Struct, structs

from capgraph.core.settings import Format, ModelSettings
from capgraph.wire.abilities import FORMATS, provider_of


class Endpoint(Struct, frozen=True):
    base_url: str
    path: str
    """What the provider's own SDK adds to a base URL."""
    key_variable: str
    url_variable: str
    model_variable: str


_OPENAI_VARIABLES = ("OPENAI_API_KEY", "OPENAI_BASE_URL", "OPENAI_MODEL")

ENDPOINTS: Mapping[Format, Endpoint] = {
    "anthropic": Endpoint(
        "https://api.anthropic.com", "/v1/messages", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL"
    ),
    "openai-responses": Endpoint("https://api.openai.com/v1", "/responses", *_OPENAI_VARIABLES),
    "openai-chat": Endpoint("https://api.openai.com/v1", "/chat/completions", *_OPENAI_VARIABLES),
}
TOKEN_VARIABLE = "ANTHROPIC_AUTH_TOKEN"


def with_environment(settings: ModelSettings) -> ModelSettings:
    """The settings with a provider, and with whatever else they leave open taken from that provider's variables."""
    named = settings.aliases.get(settings.id or "", settings.id or "")
    provider = settings.provider or provider_of(named) or _provider_in_environment()
    endpoint = ENDPOINTS[FORMATS[provider]]
    return structs.replace(
        settings,
        provider=provider,
        id=settings.id or os.environ.get(endpoint.model_variable) or None,
        base_url=settings.base_url or os.environ.get(endpoint.url_variable) or None,
    )


def _provider_in_environment() -> str:
    def is_set(endpoint: Endpoint) -> bool:
        return bool(os.environ.get(endpoint.key_variable) or os.environ.get(endpoint.url_variable))

    anthropic = is_set(ENDPOINTS["anthropic"]) or os.environ.get(TOKEN_VARIABLE)
    return "openai" if not anthropic and is_set(ENDPOINTS["openai-responses"]) else "anthropic"
