"""One remote server's OAuth state, in a file that only the user can read and that processes may share."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256

import msgspec

from capgraph.mcp.errors import ServerError
from capgraph.system.files import locked, write_atomic
from capgraph.system.folders import user_folder
from capgraph.system.reading import NewerFormat, read_versioned

VERSION = 1


class _Contents(msgspec.Struct):
    version: int = VERSION
    values: dict[str, tuple[str, float | None]] = {}
    """What the SDK stores, each with the time at which it expires."""
    wanted_scopes: list[str] = []
    """Scopes that the server has asked for since the last login, to request at the next."""

    def get(self, key: str) -> str | None:
        value, expiry = self.values.get(key, (None, None))
        return value if expiry is None or expiry > time.time() else None


class TokenFile:
    """An `OAuthStore` of the SDK. It is keyed by URL, so a server that takes another's name gets none of its tokens."""

    def __init__(self, url: str) -> None:
        self.path = user_folder("state", "oauth", f"{sha256(url.encode()).hexdigest()[:32]}.json")

    def want(self, scopes: Sequence[str]) -> None:
        with self._changing() as contents:
            contents.wanted_scopes = list(dict.fromkeys([*contents.wanted_scopes, *scopes]))

    async def get(self, key: object, /) -> str | None:
        return self.read().get(str(key))

    async def compare_and_set(self, key: object, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        with self._changing() as contents:
            if contents.get(str(key)) != expected:
                return False
            contents.values.pop(str(key), None)
            if value is not None:
                contents.values[str(key)] = value, None if ttl is None else time.time() + ttl
            return True

    def read(self) -> _Contents:
        """A damaged file reads as empty, so that a new login replaces it. A newer format raises `ServerError`."""
        try:
            return read_versioned(self.path, _Contents, VERSION) or _Contents()
        except NewerFormat:
            remedy = "upgrade capgraph, or delete that file"
            raise ServerError(f"has tokens from a newer capgraph in {self.path}", remedy) from None
        except (UnicodeError, msgspec.DecodeError):
            return _Contents()

    @contextmanager
    def _changing(self) -> Iterator[_Contents]:
        with locked(f"{self.path}.lock"):
            contents = self.read()
            yield contents
            contents.values = {key: entry for key, entry in contents.values.items() if contents.get(key) is not None}
            write_atomic(self.path, msgspec.json.encode(contents), mode=0o600)
