"""A conversation in no provider's form. Transcripts store these, so fields are only ever added."""

from typing import Any, Literal

from msgspec import Struct, field

from capgraph.core.settings import Format, Prices
from capgraph.core.tools import Json


class Text(Struct, frozen=True, tag="text"):
    text: str


class Image(Struct, frozen=True, tag="image"):
    media_type: str
    data: str
    """Base64."""


class Opaque(Struct, frozen=True, tag="opaque"):
    """A block that only its provider understands, such as signed thinking. It goes back unchanged."""

    format: Format
    block: Json


class ToolCall(Struct, frozen=True, tag="tool_call", omit_defaults=True):
    id: str
    name: str
    arguments: Json = field(default_factory=dict)
    malformed: str | None = None
    """What the model sent, when that was not a JSON object. Such a call is never run."""


Content = Text | Image


class ToolResult(Struct, frozen=True, omit_defaults=True):
    content: tuple[Content, ...] = ()
    is_error: bool = False
    structured: Any = None
    found: tuple[str, ...] = ()
    """Tools that this result loads for its agent."""

    @classmethod
    def of(cls, text: str) -> "ToolResult":
        return cls((Text(text),))

    @classmethod
    def error(cls, text: str) -> "ToolResult":
        return cls((Text(text),), is_error=True)

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content if isinstance(part, Text))

    @property
    def has_images(self) -> bool:
        return any(isinstance(part, Image) for part in self.content)


class Usage(Struct, frozen=True):
    input: int = 0
    """Every prompt token, cached or not."""
    output: int = 0
    cached: int = 0
    cache_written: int = 0
    estimated_cost_usd: float | None = None
    """From list prices. None if any of these tokens are of a model whose price is not known."""

    def __add__(self, other: "Usage") -> "Usage":
        costs = [each.estimated_cost_usd for each in (self, other) if each.input or each.output]
        return Usage(
            self.input + other.input,
            self.output + other.output,
            self.cached + other.cached,
            self.cache_written + other.cache_written,
            round(sum(filter(None, costs)), 9) if costs and None not in costs else None,
        )

    def priced(self, prices: Prices) -> "Usage":
        """The usage of one request, with its cost."""
        rate = next((tier for start, tier in reversed(prices.tiers) if self.input > start), prices)
        cost = max(0, self.input - self.cached - self.cache_written) * rate.input + self.output * rate.output
        for tokens, price in ((self.cached, rate.cached), (self.cache_written, rate.cache_written)):
            cost += tokens * (rate.input if price is None else price)
        return Usage(self.input, self.output, self.cached, self.cache_written, round(cost / 1e6, 9))


class Prompt(Struct, frozen=True, tag="prompt"):
    """What the user, or the agent that delegated, said."""

    content: tuple[Content, ...]


class Notice(Struct, frozen=True, tag="notice"):
    """What capgraph tells the model between turns. It is sent with the user's role, never the operator's."""

    text: str


Stop = Literal["end", "calls", "length", "pause", "refusal", "context"]
"""Why a reply ended. `length` is the limit on output, and `context` that of the window. A `pause` is to be resumed."""


class Reply(Struct, frozen=True, tag="reply"):
    content: tuple[Text | ToolCall | Opaque, ...]
    stop: Stop = "end"
    usage: Usage = Usage()

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        return tuple(block for block in self.content if isinstance(block, ToolCall))

    @property
    def text(self) -> str:
        return "".join(block.text for block in self.content if isinstance(block, Text))


class Answer(Struct, frozen=True, tag="answer"):
    """The one result of one call. The answers to a reply follow it, in call order."""

    call_id: str
    result: ToolResult


Message = Prompt | Notice | Reply | Answer
