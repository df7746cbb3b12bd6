"""What to change in a request that the provider refused, so that no conversation is stuck on its own history.

Providers word refusals freely, so the text only selects and orders the repairs. The caller tries each in turn, and
keeps a repair only if the provider then answers.
"""

import re
from collections.abc import Container, Iterator

from msgspec import Struct, structs

from capgraph.core.messages import Answer, Opaque, Prompt, Reply
from capgraph.core.text import counted
from capgraph.wire.encoded_history import Part, content_of
from capgraph.wire.message_thread import Baseline, Thread

_THINKING = r"(?i)thinking|reasoning|thought|signature|encrypted"
_SCHEMA = (
    r"(?i)schema|function_?declarations|\bparameters?\b|pattern|regex|grammar|keyword"
    r"|\btools\W\d|tool definition|function '"
)
_FILTERED = (
    r"(?i)content.?(filter|policy|management|exists risk)|moderation|flagged|inspection|inappropriate|invalid_prompt"
    r"|sensitive|high risk|guardrail"
)
_TOO_MANY_IMAGES = r"(?i)(too many|number of|at most|up to|more than|maximum of) (\d+ )?image"
_HISTORY = r"(?i)\b(messages|input|contents)[.\[]\d|tool_use|tool.call|function.call|\broles?\b"


class Repair(Struct, frozen=True):
    action: str
    """Completes "The request was sent again ..."."""
    baseline: Baseline


def next_repair(thread: Thread, refusal: str, tried: Container[str], *, every: bool) -> Repair | None:
    """The likeliest repair that is not yet `tried`. With `every`, even one that the refusal gives no hint of.

    Images are always suspect: some text-only models refuse them with no more than "invalid parameter".
    """
    kinds = [(_THINKING, _without_thinking), (_SCHEMA, _with_basic_schemas), (_FILTERED, _without_content)]
    hinted = [repair for hint, kind in kinds if re.search(hint, refusal) for repair in kind(thread)]
    others = [repair for hint, kind in kinds if every and not re.search(hint, refusal) for repair in kind(thread)]
    images = list(_without_images(thread, too_many=bool(re.search(_TOO_MANY_IMAGES, refusal))))
    ordered = [*images, *hinted, *others] if "image" in refusal.lower() else [*hinted, *images, *others]
    return next((each for each in ordered if each.action not in tried), None)


def is_same(refusal: str, other: str) -> bool:
    """Whether two refusals differ only in words with digits, such as a request's id or a position."""
    words = ([word for word in re.findall(r"[\w-]+", each) if not re.search(r"\d", word)] for each in (refusal, other))
    return next(words) == next(words)


def needs_summary(thread: Thread, refusal: str, *, every: bool) -> bool:
    """Whether to try the last resort, a summary in place of the history. It cannot help if the tools are refused."""
    blames_tools = re.search(r"\btools\b|tool_(reference|search)|defer_loading", refusal)
    return bool(thread.tail and not blames_tools and (every or re.search(_HISTORY, refusal)))


def _without_images(thread: Thread, *, too_many: bool) -> Iterator[Repair]:
    images = thread.images
    some, which = (images[:-1], "older") if too_many else ([part for part in images if part[0] >= thread.tail], "new")
    if 0 < len(some) < len(images):
        yield Repair(f"without {counted(len(some), f'{which} image')}", thread.omitting(some))
    if images:
        yield Repair(f"without {counted(len(images), 'image')}", thread.omitting(images))


def _without_thinking(thread: Thread) -> Iterator[Repair]:
    replies = (message for message in thread.messages[thread.baseline.floor :] if isinstance(message, Reply))
    if any(isinstance(block, Opaque) for reply in replies for block in reply.content):
        yield Repair(
            "without the model's earlier thinking", structs.replace(thread.baseline, floor=len(thread.messages))
        )


def _with_basic_schemas(thread: Thread) -> Iterator[Repair]:
    baseline, abilities = thread.baseline, thread.model.abilities
    if not baseline.basic_schemas and not abilities.basic_schemas:
        floor = len(thread.messages) if abilities.binds_thinking else baseline.floor
        yield Repair("with simpler tool schemas", structs.replace(baseline, floor=floor, basic_schemas=True))


def _without_content(thread: Thread) -> Iterator[Repair]:
    """Repairs that omit more and more content. The newest prompt always stays, since it is the user's request."""
    messages, omitted = thread.messages, set(thread.baseline.omitted)
    prompts = [at for at in range(thread.tail, len(messages)) if isinstance(messages[at], Prompt)]
    answers = [at for at, message in enumerate(messages) if isinstance(message, Answer)]
    steps = {
        "without an earlier prompt that it refused": prompts[:-1],
        "without the latest tool results": [at for at in answers if at >= thread.tail],
        "without any tool results": [at for at in answers if at < thread.tail],
    }
    parts: list[Part] = []
    for action, places in steps.items():
        if more := [(at, n) for at in places for n in range(len(content_of(messages[at]))) if (at, n) not in omitted]:
            parts += more
            yield Repair(action, thread.omitting(parts))
