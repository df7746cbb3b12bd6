"""The `[gateway]` table."""

import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert, field, structs

from capgraph.config.load import Config
from capgraph.core.diagnostics import CapgraphError, ConfigError, Diagnostic, did_you_mean

Count = Annotated[int, Meta(ge=1)]
Seconds = Annotated[float, Meta(gt=0, le=365 * 24 * 3600)]

_SEE_DOCS = "docs/gateway.md lists the keys"


class Token(Struct, frozen=True, forbid_unknown_fields=True):
    """A bearer token. The file holds only where to find it, or its hash."""

    agent: str
    env: str | None = None
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")] | None = None


class Settings(Struct, frozen=True, kw_only=True):
    dispatch: bool = False
    max_name: Annotated[int, Meta(ge=32, le=64)] = 49
    """What is left of 64 characters once a host has put `mcp__capgraph__` in front."""
    unprefixed: str | None = None
    """A server whose tools keep their own names."""
    answer_seconds: Seconds = 600
    otel: bool = False

    tokens: Mapping[str, Token] = field(default_factory=dict)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_body: Count = 4 * 2**20
    max_requests: Count = 256
    max_sessions: Count = 1_000
    idle_seconds: Seconds = 8 * 3600
    drain_seconds: Seconds = 30

    redis: str | None = None
    redis_env: str | None = None
    redis_prefix: str = "capgraph"

    @property
    def redis_url(self) -> str | None:
        if self.redis_env and not os.environ.get(self.redis_env):
            raise CapgraphError(f"`gateway.redis_env` names {self.redis_env}, which is not set. Export the URL in it.")
        return os.environ[self.redis_env] if self.redis_env else self.redis


def read_settings(config: Config) -> Settings:
    """Any fault raises `ConfigError`, since a key that is passed over might be the one that keeps strangers out."""
    faults = [
        Diagnostic("error", message, config.gateway_sources.get(key), remedy)
        for key, value in config.gateway.items()
        for message, remedy in _faults(key, value)
    ]
    if faults:
        raise ConfigError(faults)
    return convert(config.gateway, Settings)


def _faults(key: str, value: Any) -> Iterator[tuple[str, str]]:
    kinds = {each.name: each.type for each in structs.fields(Settings)}
    if key not in kinds:
        near = did_you_mean(key, kinds)
        yield f"unknown key `gateway.{key}`", f"did you mean `{near}`?" if near else _SEE_DOCS
    elif key == "tokens" and isinstance(value, Mapping):
        for name, token in value.items():
            yield from _token_faults(f"`gateway.tokens.{name}`", token)
    elif misfit := _misfit(value, kinds[key]):
        yield f"`gateway.{key}`: {misfit}", _SEE_DOCS


def _token_faults(where: str, token: Any) -> Iterator[tuple[str, str]]:
    remedy = "give `agent`, and either `env`, a variable that holds the token, or `sha256`, its hash"
    if misfit := _misfit(token, Token):
        yield f"{where}: {misfit}", remedy
    elif (token.get("env") is None) == (token.get("sha256") is None):
        yield f"{where} needs exactly one of `env` and `sha256`", remedy


def _misfit(value: Any, kind: Any) -> str | None:
    try:
        convert(value, kind)
    except ValidationError as error:
        return str(error).replace("`$.", "`")
    return None
