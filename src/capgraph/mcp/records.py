"""A tool's definition as the snapshot holds it: what sways a model or a decision, less the server's secrets.

A live definition takes the same form before it is compared, so a masked secret is no drift.
"""

import os

from capgraph.core.redaction import Redactor, entry_text
from capgraph.core.settings import ServerConfig
from capgraph.core.tools import Json, ServerItem
from capgraph.mcp.definitions import ITEM_FIELDS, META_FLAGS, PINNED_FIELDS
from capgraph.mcp.vocabulary import ITEM_LISTS, mapping


class Recorder:
    def __init__(self, server: ServerConfig) -> None:
        # Only the variables in the server's entry count, so that a record is the same on every machine.
        entry = entry_text(server)
        self.redactor = Redactor({name: value for name, value in os.environ.items() if value in entry}, [server])

    def record(self, definition: Json) -> Json:
        kept = {key: definition[key] for key in ("name", *PINNED_FIELDS) if definition.get(key) is not None}
        if flags := {flag: True for flag in META_FLAGS if mapping(definition.get("_meta")).get(flag) is True}:
            kept["_meta"] = flags
        return {key: self.redactor.definition(value, key) for key, value in kept.items()}

    def record_item(self, item: ServerItem) -> ServerItem:
        keys = ITEM_LISTS[item.kind].identity, *ITEM_FIELDS
        given = {key: item.definition[key] for key in keys if item.definition.get(key) is not None}
        kept = self.redactor.definition(given)
        return ServerItem(item.kind, kept[keys[0]], kept)
