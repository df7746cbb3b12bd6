"""The codec of each format. A new provider is a module beside this one, a row here, and names in `core.settings`."""

from collections.abc import Mapping

from capgraph.core.settings import Format
from capgraph.wire.formats import anthropic, openai_chat, openai_responses, pydantic_ai
from capgraph.wire.formats.codec import Codec

CODECS: Mapping[Format, Codec] = {
    "anthropic": anthropic,
    "openai-responses": openai_responses,
    "openai-chat": openai_chat,
    "pydantic-ai": pydantic_ai,
}
