"""The providers' environment variables: which provider and model to use, where it is, and with which key."""

import os

from msgspec import structs

from capgraph.core.settings import Format, ModelSettings
from capgraph.providers.errors import ProviderError
from capgraph.wire.abilities import provider_of
from capgraph.wire.registry import FORMATS, PROVIDERS, Provider


def with_environment(settings: ModelSettings) -> ModelSettings:
    """The settings with a provider, and with whatever else they leave open taken from that provider's variables."""
    named = settings.aliases.get(settings.id or "", settings.id or "")
    configured = (each.name for each in PROVIDERS.values() if _key(each) or _variable(each, "BASE_URL"))
    provider = PROVIDERS[FORMATS[settings.provider or provider_of(named) or next(configured, "anthropic")]]
    return structs.replace(
        settings,
        provider=provider.name,
        id=settings.id or _variable(provider, "MODEL") or None,
        base_url=settings.base_url or _variable(provider, "BASE_URL") or None,
    )


def key_variable(format: Format, settings: ModelSettings) -> str:
    return settings.api_key_env or f"{PROVIDERS[format].variables}_API_KEY"


def base_url(format: Format, settings: ModelSettings) -> str:
    provider = PROVIDERS[format]
    return (settings.base_url or _variable(provider, "BASE_URL") or provider.base_url).rstrip("/")


def headers(format: Format, settings: ModelSettings, api_key: str | None) -> dict[str, str]:
    """The key is `api_key`, else the variable that `api_key_env` names, else the provider's usual variable."""
    provider, variable = PROVIDERS[format], key_variable(format, settings)
    key = (api_key or os.environ.get(variable, "")).strip()
    token = key or ("" if settings.api_key_env else _key(provider))
    if not token and base_url(format, settings) == provider.base_url:
        raise ProviderError(f"no API key: set {variable}, or give --base-url for a server that needs none")
    if not (token.isascii() and token.isprintable()):
        raise ProviderError(f"the key in {variable} has characters that no key has (copy it again)")
    found = {"content-type": "application/json", "user-agent": "capgraph", **provider.headers}
    if key and provider.key_header:
        return found | {provider.key_header: key}
    return found | {"authorization": f"Bearer {token}"} if token else found


def _key(provider: Provider) -> str:
    return _variable(provider, "API_KEY") or (_variable(provider, "AUTH_TOKEN") if provider.key_header else "")


def _variable(provider: Provider, name: str) -> str:
    return os.environ.get(f"{provider.variables}_{name}", "").strip()
