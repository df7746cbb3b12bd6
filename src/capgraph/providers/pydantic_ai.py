"""The client for every model that Pydantic AI knows: Gemini, Bedrock, Vertex, Azure, Mistral and its test models."""

from contextlib import AsyncExitStack
from typing import Any, cast

from msgspec import json

from capgraph.core.diagnostics import CapgraphError, MissingExtra, cause_of
from capgraph.core.messages import Reply
from capgraph.core.settings import ModelSettings
from capgraph.core.text import flattened
from capgraph.core.tools import Json
from capgraph.providers.client import ModelClient, OnText, partial_usage
from capgraph.providers.environment import given_key
from capgraph.providers.errors import ContextFull, ProviderError, RequestRejected, Unreachable, error_for
from capgraph.wire.formats.pydantic_ai import read_reply

try:
    from pydantic_ai import direct, exceptions, messages, models, providers, settings
    from pydantic_ai.tools import ToolDefinition
except ImportError:
    raise MissingExtra("pydantic-ai", "A model of Pydantic AI") from None


class PydanticClient(ModelClient):
    """Sends a request in the `pydantic-ai` format to one of Pydantic AI's models."""

    def __init__(self, model: str | models.Model, given: ModelSettings, api_key: str | None = None) -> None:
        self._is_ours = isinstance(model, str)
        self._model = _named(model, given, api_key) if isinstance(model, str) else model
        self._defaults = {"cache": True} if _can_cache(self._model) else {}
        self._streams = True
        self._opened: AsyncExitStack | None = None

    async def send(self, body: bytes, on_text: OnText) -> Reply:
        try:
            if self._is_ours and self._opened is None:  # the caller closes a model that the caller made
                self._opened = AsyncExitStack()
                await self._opened.enter_async_context(self._model)
            response = await self._request(json.decode(body), on_text)
        except (AssertionError, ProviderError):  # a user's test must see the assertions of their FunctionModel
            raise
        except Exception as error:  # the SDKs under Pydantic AI raise types of their own, as for missing credentials
            raise _translated(error, self._model) from error
        return read_reply(_as_json(response))

    async def aclose(self) -> None:
        opened, self._opened = self._opened, None
        if opened:
            await opened.aclose()

    async def served_context(self, model: str) -> int | None:
        return 0 if self._model.system == "ollama" and not model.endswith("cloud") else None

    async def _request(self, fields: Json, on_text: OnText) -> messages.ModelResponse:
        """`fields` is the request's body. Its extra fields, such as those of `extra_body`, become model settings."""
        history = messages.ModelMessagesTypeAdapter.validate_json(json.encode(fields.pop("messages")))
        if isinstance(history[-1], messages.ModelRequest):
            history[-1].instructions = fields.get("instructions")
        tools = [ToolDefinition(**tool, strict=False) for tool in fields.pop("tools", ())]
        parameters = models.ModelRequestParameters(function_tools=tools)
        chosen = {key: value for key, value in fields.items() if key not in ("model", "stream", "instructions")}
        options: Json = {
            "model_settings": cast("settings.ModelSettings", self._defaults | chosen),
            "model_request_parameters": parameters,
        }
        if self._streams and fields.get("stream"):
            try:
                return await self._stream(history, options, on_text)
            except (NotImplementedError, AssertionError) as error:
                if "streamed requests" not in str(error).lower():
                    raise
                self._streams = False
        response = await direct.model_request(self._model, history, **options)
        if response.text:
            on_text(response.text)
        return response

    async def _stream(
        self, history: list[messages.ModelMessage], options: Json, on_text: OnText
    ) -> messages.ModelResponse:
        async with direct.model_request_stream(self._model, history, **options) as stream:
            try:
                async for event in stream:
                    match event:
                        case messages.PartStartEvent(part=messages.TextPart(content=text)) if text:
                            on_text(text)
                        case messages.PartDeltaEvent(delta=messages.TextPartDelta(content_delta=text)) if text:
                            on_text(text)
            except (AssertionError, NotImplementedError):
                raise
            except Exception as error:
                failure = _translated(error, self._model)
                failure.usage = partial_usage(read_reply, _as_json(stream.get()) | {"state": "complete"})
                raise failure from error
            return stream.get()


def name_of(model: object) -> str:
    if not isinstance(model, models.Model):
        raise CapgraphError(f"model= takes a model id or a model of Pydantic AI, not a {type(model).__name__}.")
    return model.model_id


def _as_json(response: messages.ModelResponse) -> Json:
    return dict(json.decode(messages.ModelMessagesTypeAdapter.dump_json([response]))[0])


def _can_cache(model: models.Model) -> bool:
    """Whether to turn prompt caching on, which Pydantic AI leaves off. The model's own setting stands."""
    try:
        return bool(model.profile.get("supports_cache")) and "cache" not in (model.settings or {})
    except NotImplementedError:  # a FallbackModel has no one profile
        return False


def _named(name: str, given: ModelSettings, api_key: str | None) -> models.Model:
    address = "azure_endpoint" if name.startswith("azure") else "base_url"
    options = {key: each for key, each in ((address, given.base_url), ("api_key", given_key(given, api_key))) if each}

    def provider(kind: str) -> "providers.Provider[Any]":
        return providers.infer_provider_class(kind)(**options)

    try:
        model = models.infer_model(name, provider if options else providers.infer_provider)
    except Exception as error:  # an unknown name, or a missing package, key or region: each says which
        cause = flattened(cause_of(error))
        hint = " (for another server's id, give --provider and --base-url)" if "Unknown model" in cause else ""
        raise ProviderError(f"Pydantic AI cannot use {name}: {cause}{hint}") from None
    if hasattr(sdk := getattr(model, "client", None), "max_retries"):  # its retries would multiply ours, unseen
        cast("Any", sdk).max_retries = 0
    return model


def _translated(error: Exception, model: models.Model) -> ProviderError:
    """Pydantic AI's own category decides where it has one, since it knows each provider's codes."""
    if isinstance(error, ExceptionGroup):  # every model of a FallbackModel failed
        return _translated(error.exceptions[-1], model)
    text = f"{model.model_id} failed: {flattened(cause_of(error))[:600]}"
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return ContextFull(text)
    if isinstance(error, exceptions.ModelQuotaExceededError):
        return ProviderError(f"{text} (check the account's credit)")
    if isinstance(error, exceptions.ModelHTTPError):
        body = error.body or cause_of(error)
        found = error_for(error.status_code, body, error.headers or {}, model.base_url or model.model_id, "the key")
        found.retry_after = error.retry_after
        return found
    if isinstance(error, exceptions.ModelRequestRejectedError | exceptions.UserError | NotImplementedError):
        return RequestRejected(text, text)
    if isinstance(error, exceptions.ModelConnectionError) and not error.in_stream:
        return Unreachable(text, retry=True)
    return ProviderError(text, retry=isinstance(error, exceptions.ModelAPIError))
