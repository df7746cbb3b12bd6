"""The work of `hook`: a host's event from stdin, and the reply to stdout. It does without click."""

import json
import sys

import msgspec

from capgraph.cli.output import errors_reported, prepare_streams, print_json
from capgraph.core.diagnostics import CapgraphError
from capgraph.core.encoding import decode_document
from capgraph.core.tools import Json
from capgraph.hosts.hook import EXAMPLE, respond
from capgraph.hosts.host import HookOptions
from capgraph.hosts.registry import HOSTS

_LARGEST_EVENT = 64 * 1024 * 1024


def main(host: str) -> None:
    prepare_streams()
    with errors_reported():
        if host not in HOSTS:
            raise CapgraphError(f"--host is {host!r}. Choose from {', '.join(HOSTS)}.")
        answer_event(host, HookOptions())


def answer_event(host: str, options: HookOptions) -> None:
    print_json(respond(HOSTS[host], _read_event(), options), indent=False)


def _read_event() -> Json:
    if sys.stdin.isatty():
        raise CapgraphError(f"Give an event on stdin, such as {EXAMPLE}.")
    data = bytearray()
    while chunk := sys.stdin.buffer.read1(1 << 20):  # type: ignore[union-attr]  # a long read holds back signals
        data += chunk
        if len(data) > _LARGEST_EVENT:
            raise CapgraphError(f"the event is over the limit of {_LARGEST_EVENT >> 20} MB")
    try:
        # A host that cuts a long text can leave half a surrogate pair, which is U+FFFD when JavaScript writes it out.
        text = json.dumps(json.loads(decode_document(bytes(data))), ensure_ascii=False)
        return msgspec.json.decode(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"), type=Json)
    except (ValueError, RecursionError) as error:
        raise CapgraphError(f"stdin is not an event: {error}. One looks like {EXAMPLE}.") from None
