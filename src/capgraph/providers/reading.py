"""From the bytes of a successful response to a reply."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from msgspec import DecodeError, json

from capgraph.core.messages import Reply
from capgraph.core.settings import Format
from capgraph.providers.errors import ProviderError, refusal
from capgraph.providers.streams import STREAMS, ServerSentEvents, error_in
from capgraph.wire.dialects import DIALECTS
from capgraph.wire.projection import encode


class _Garbled(ProviderError):
    """An answer that is not of the format."""


class Reading:
    """One response: either `feed` its stream and then `finish`, or give its `whole` body."""

    def __init__(self, format: Format, address: str, key_variable: str, on_text: Callable[[str], None] | None) -> None:
        self._format = format
        self._address = address
        self._key_variable = key_variable
        self._on_text = on_text
        self._events = ServerSentEvents()
        self._stream = STREAMS[format]()
        self._unframed: bytearray | None = bytearray()
        """All that has come, until the first event shows that it is a stream."""
        self._has_shown = False

    @property
    def done(self) -> bool:
        return self._stream.done

    def feed(self, chunk: bytes) -> None:
        if self._unframed is not None:
            self._unframed += chunk
        for data in self._events.feed(chunk):
            self._unframed = None
            if data == b"[DONE]":
                self._stream.done = True
            elif data:
                with self._understanding(data):
                    text = self._stream.feed(self._payload(data))
                self._show(text)

    def finish(self) -> Reply:
        with suppress(_Garbled):
            self.feed(b"\n\n")  # a last event that lacks its blank line, or half of one
        if self._unframed and self._unframed.lstrip().startswith(b"{"):  # one JSON answer, labelled as a stream
            return self.whole(bytes(self._unframed))
        if not self.done:
            raise ProviderError("the provider's stream ended before the reply did", retry=True)
        with self._understanding(b"a stream with parts missing"):
            reply = DIALECTS[self._format].read_reply(self._stream.payload())
        if not self._has_shown:  # the text came only in the closing events
            self._show(reply.text)
        return reply

    def whole(self, body: bytes) -> Reply:
        if body.lstrip().startswith((b"data:", b"event:", b"id:", b":")):  # a stream under another content type
            self.feed(body)
            return self.finish()
        with self._understanding(body):
            reply = DIALECTS[self._format].read_reply(self._payload(body))
        self._show(reply.text)
        return reply

    def _show(self, text: str) -> None:
        if text and self._on_text:
            self._has_shown = True
            self._on_text(text)

    def _payload(self, data: bytes) -> Any:
        payload = decoded(data)
        if error := error_in(payload):
            raise refusal(None, error, {}, self._address, self._key_variable)
        return payload

    @contextmanager
    def _understanding(self, data: bytes) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            problem = f"{self._address} did not answer in the {self._format} format"
            raise _Garbled(
                f"{problem}: {data[:120].decode(errors='replace')!r} (check --provider and --base-url)"
            ) from None


def decoded(data: bytes) -> Any:
    """Raises `ValueError` for what is not JSON. Half a character is no reason to lose a reply."""
    try:
        return json.decode(data)
    except (DecodeError, UnicodeError):
        from json import loads

        return json.decode(encode(loads(data.decode(errors="replace"))))
