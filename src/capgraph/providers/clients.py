"""The clients of one session, made on first use, so that its conversations share connections.

Each kind of client is built on a library that is slow to import: httpx2, or the optional Pydantic AI. A program that
runs its own loop needs neither, so their modules are imported here, when the first client is made.
"""

import asyncio
from typing import Any

from capgraph.core.settings import Format, ModelSettings
from capgraph.providers.client import ModelClient


class ModelClients:
    def __init__(self) -> None:
        self._clients: dict[tuple[str | None, ...], ModelClient] = {}

    def get(self, format: Format, settings: ModelSettings, api_key: str | None, name: str = "") -> ModelClient:
        """`name` is for Pydantic AI, whose clients serve one model each."""
        key = format, settings.base_url, api_key, settings.api_key_env, name
        if key not in self._clients and format == "pydantic-ai":
            _, self._clients[key] = pydantic_client(name, settings, api_key)
        elif key not in self._clients:
            from capgraph.providers.http import HttpClient

            self._clients[key] = HttpClient(format, settings, api_key)
        return self._clients[key]

    async def aclose(self) -> None:
        await asyncio.gather(*(client.aclose() for client in self._clients.values()))


def pydantic_client(model: Any, settings: ModelSettings, api_key: str | None = None) -> tuple[str, ModelClient]:
    """The name of a model of Pydantic AI, which is given by name or as an object, and a client for it."""
    from capgraph.providers.pydantic_ai import PydanticClient, name_of

    return model if isinstance(model, str) else name_of(model), PydanticClient(model, settings, api_key)
