"""One record for each provider. A new provider is a record here, a codec module, and its name in `core.settings`."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, cast

from msgspec import Struct, field, structs

from capgraph.core.settings import Deferral, Format, ProviderName

if TYPE_CHECKING:
    from capgraph.wire.codec import Codec


class Provider(Struct, frozen=True, kw_only=True):
    name: ProviderName
    format: Format
    module: str
    """Its codec in this package. It is imported on first use, so that `check` and `hook` load none."""
    native_deferral: Deferral | None = None
    base_url: str = ""
    path: str = ""
    """What the provider's own SDK adds to a base URL."""
    variables: str = ""
    """The prefix of its environment variables, such as `OPENAI` for `OPENAI_API_KEY`."""
    key_header: str | None = None
    """None sends the key as a bearer token."""
    own_keys: tuple[str, ...] = ()
    """How the keys that this provider issues begin."""
    headers: Mapping[str, str] = field(default_factory=dict)
    header_variables: Mapping[str, str] = field(default_factory=dict)
    """Further headers, each with the variable from which the provider's own SDK takes it."""


_ANTHROPIC = Provider(
    name="anthropic",
    format="anthropic",
    module="anthropic",
    native_deferral="reference",
    base_url="https://api.anthropic.com",
    path="/v1/messages",
    variables="ANTHROPIC",
    key_header="x-api-key",
    own_keys=("sk-ant-",),
    headers={"anthropic-version": "2023-06-01"},
)
_OPENAI = Provider(
    name="openai",
    format="openai-responses",
    module="responses",
    native_deferral="client-search",
    base_url="https://api.openai.com/v1",
    path="/responses",
    variables="OPENAI",
    own_keys=("sk-proj-", "sk-svcacct-", "sk-admin-"),
    header_variables={"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
)
_OPENAI_CHAT = structs.replace(
    _OPENAI, name="openai-chat", format="openai-chat", module="chat", native_deferral=None, path="/chat/completions"
)

_PYDANTIC_AI = Provider(name="pydantic-ai", format="pydantic-ai", module="pydantic_ai")
"""Every other model. Pydantic AI finds the address and the key itself."""

PROVIDERS: Mapping[Format, Provider] = {each.format: each for each in (_ANTHROPIC, _OPENAI, _OPENAI_CHAT, _PYDANTIC_AI)}
FORMATS: Mapping[str, Format] = {each.name: each.format for each in PROVIDERS.values()}
"""By the provider's name."""
HTTP_FORMATS = tuple(each.format for each in PROVIDERS.values() if each.path)
"""The formats that capgraph speaks itself, and that a caller's own loop can use."""


@cache
def codec_of(format: Format) -> "Codec":
    return cast("Codec", import_module(f"capgraph.wire.{PROVIDERS[format].module}"))


def deferral_in(format: Format, deferral: Deferral) -> Deferral:
    """The nearest kind of deferral that the format can express."""
    return deferral if deferral in ("dispatch", "none", PROVIDERS[format].native_deferral) else "append"
