"""The providers' environment variables: which provider and model to use, where it is, and with which key."""

import os
from urllib.parse import urlsplit

from msgspec import Struct, structs

from capgraph.core.settings import Format, ModelSettings
from capgraph.providers.errors import ProviderError
from capgraph.wire.formats.codec import Api
from capgraph.wire.formats.registry import CODECS
from capgraph.wire.models import FORMATS, provider_of

LOOPBACK = ("localhost", "127.0.0.1", "::1")

_TOOLS_NEED_RESPONSES = ("gpt-5.6", "gpt-6")
"""OpenAI refuses tools for these on Chat Completions, unless reasoning is off."""


class Endpoint(Struct, frozen=True):
    url: str
    headers: dict[str, str]
    key: str
    """Describes the key, for a message that says to check it."""


def with_environment(settings: ModelSettings) -> ModelSettings:
    """The settings with a provider, and with whatever else they leave open taken from that provider's variables."""
    named = settings.aliases.get(settings.id or "", settings.id or "")
    apis = {name: CODECS[format].API for name, format in FORMATS.items()}
    configured = (name for name, api in apis.items() if _usual_key(api) or _variable(api, "BASE_URL"))
    is_test_model = named == "test" and not settings.base_url  # it must reach no provider, whatever keys are set
    provider = provider_of(named, settings) or ("pydantic-ai" if is_test_model else next(configured, "anthropic"))
    api = apis[provider]
    id, url = settings.id or _variable(api, "MODEL"), settings.base_url or _variable(api, "BASE_URL")
    is_refused = provider == "openai-chat" and (named or id).startswith(_TOOLS_NEED_RESPONSES)
    if is_refused and url.rstrip("/") in ("", api.base_url) and "reasoning_effort" not in settings.extra_body:
        provider = "openai"
    return structs.replace(settings, provider=provider, id=id or None, base_url=url or None)


def key_variable(format: Format, settings: ModelSettings) -> str | None:
    """None when it is Pydantic AI that finds the key."""
    prefix = CODECS[format].API.variables
    return settings.api_key_env or (f"{prefix}_API_KEY" if prefix else None)


def given_key(settings: ModelSettings, api_key: str | None) -> str:
    """The key that the user chose for this address, in code or with `api_key_env`."""
    return (api_key or os.environ.get(settings.api_key_env or "", "")).strip()


def endpoint(format: Format, settings: ModelSettings, api_key: str | None) -> Endpoint:
    """As the provider's own SDK has it, but a key that the provider issued needs `api_key_env` to go elsewhere."""
    api, variable = CODECS[format].API, key_variable(format, settings)
    base = settings.base_url or _variable(api, "BASE_URL") or api.base_url
    path, mark, query = base.partition("?")
    key = given_key(settings, api_key)
    is_token, about = False, f"the key in {variable}"
    if not key and not settings.api_key_env:
        key, is_token = _usual_key(api), not _variable(api, "API_KEY")
        usual_hosts = (*LOOPBACK, _host(api.base_url), _host(_variable(api, "BASE_URL")))
        if key.startswith(api.key_prefixes) and _host(base) not in usual_hosts:
            key, about = "", f'that this host should get {about}, then set api_key_env = "{variable}" under [model]'
    if not key and path.rstrip("/") == api.base_url:
        raise ProviderError(f"no API key: set {variable}, or give --base-url for a server that needs none")
    if not (key.isascii() and key.isprintable()):
        raise ProviderError(f"{about} has characters that no key has (copy it again)")

    headers = {"content-type": "application/json", "user-agent": "capgraph", **api.headers}
    if key and api.key_header and not is_token:
        headers[api.key_header] = key
    elif key:
        headers["authorization"] = f"Bearer {key}"
    return Endpoint(f"{path.rstrip('/')}{api.path}{mark}{query}", headers | _further_headers(api), about)


def _further_headers(api: Api) -> dict[str, str]:
    headers = {name: os.environ[each].strip() for name, each in api.header_variables.items() if os.getenv(each)}
    for line in _variable(api, "CUSTOM_HEADERS").split("\n"):
        name, colon, value = line.partition(":")
        headers |= {name.strip().lower(): value.strip()} if colon else {}
    for name, value in headers.items():
        if not (name.replace("-", "_").isidentifier() and f"{name}{value}".isascii() and value.isprintable()):
            raise ProviderError(f"a header from the {api.variables}_* variables is not valid HTTP: {name[:40]!r}")
    return headers


def _host(url: str) -> str | None:
    try:
        return urlsplit(url).hostname
    except ValueError:
        return None


def _usual_key(api: Api) -> str:
    return _variable(api, "API_KEY") or (_variable(api, "AUTH_TOKEN") if api.key_header else "")


def _variable(api: Api, name: str) -> str:
    return os.environ.get(f"{api.variables}_{name}", "").strip() if api.variables else ""
