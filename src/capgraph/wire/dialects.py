"""The module that speaks each format."""

from collections.abc import Mapping

from capgraph.core.settings import Format
from capgraph.wire import anthropic, chat, responses
from capgraph.wire.turns import Dialect

DIALECTS: Mapping[Format, Dialect] = {"anthropic": anthropic, "openai-responses": responses, "openai-chat": chat}
