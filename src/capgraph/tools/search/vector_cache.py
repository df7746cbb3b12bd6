"""Embeddings on disk, by the content of the model and of the text."""

import base64
import hashlib
import os
import zlib
from contextlib import suppress

from capgraph.system.files import Journal
from capgraph.system.folders import user_folder

_VERSION = 1
"""Part of the cache's path, so that two versions of capgraph never read or spoil each other's files."""
_MAX_BYTES = 128 << 20
_KEY_BYTES = 16
_CHECK_BYTES = 4


class VectorCache:
    """An append-only file that processes share. Each line has a checksum, so damage costs only the lines that it hits.

    A cache that cannot be read or written is no error: its vectors are computed again.
    """

    def __init__(self, model_fingerprint: str) -> None:
        self._journal = Journal(user_folder("cache", "embeddings", f"v{_VERSION}", f"{model_fingerprint}.log"))
        self._vectors: dict[bytes, bytes] = {}
        with suppress(OSError):
            self._load(self._journal.path)

    def get(self, text: str) -> bytes | None:
        return self._vectors.get(_key(text))

    def put(self, text: str, vector: bytes) -> None:
        key = _key(text)
        self._vectors[key] = vector
        with suppress(OSError):
            self._journal.append(base64.b64encode(_checksum(key + vector) + key + vector))

    def close(self) -> None:
        self._journal.close()

    def _load(self, path: str) -> None:
        if os.path.getsize(path) > _MAX_BYTES:  # by now it is mostly tools that are long gone
            os.unlink(path)
            return
        with open(path, "rb") as file:
            for line in file:
                with suppress(ValueError):
                    self._take(base64.b64decode(line))

    def _take(self, record: bytes) -> None:
        checksum, entry = record[:_CHECK_BYTES], record[_CHECK_BYTES:]
        if checksum == _checksum(entry):
            self._vectors[entry[:_KEY_BYTES]] = entry[_KEY_BYTES:]


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_KEY_BYTES]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECK_BYTES)
