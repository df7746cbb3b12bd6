"""`${...}` in a server's entry, as Claude Code, Cursor and VS Code write it. `$${` is a plain `${`."""

import os
import re
from collections.abc import Collection, Mapping

from capgraph.config.files import ConfigFile, read_text
from capgraph.config.syntax.nodes import Malformed
from capgraph.core.settings import PROVIDER_KEYS

_PLACES = {"HOME|userHome|USERPROFILE": "~", "PWD|CLAUDE_PROJECT_DIR|workspaceFolder": "."}
_PLACE_NAMES = (
    *("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR", "workspaceFolderBasename", "userHome"),
    *("pathSeparator", "/"),
)
REFERENCE = re.compile(r"(?<!\$)\$\{(?:(env|input):(?!-))?([\w./-]+)(?::-([^{}]*))?\}")
_FILE_OR_ESCAPE = r"\$(\$\{)|\$\{file:([^{}]+)\}"


def referenced(text: str) -> set[str]:
    """The environment variables that the text would read."""
    return {_variable(match[1], match[2]) for match in REFERENCE.finditer(text) if match[2] not in _PLACE_NAMES}


def spelt_as_place(path: str) -> str:
    """Replace a leading variable for the home or the project with `~` or `.`, as rules and settings spell those."""
    if path[:1] in ("$", "%"):
        for names, place in _PLACES.items():
            if start := re.match(rf"(?:\$(?:{names})|\$\{{(?:{names})\}}|%(?:{names})%)(?=[/\\]|$)", path):
                return place + path[start.end() :]
    return path


def _variable(kind: str | None, name: str) -> str:
    """The environment variable behind a reference. VS Code would prompt for an `input`, which we cannot do."""
    return "CAPGRAPH_INPUT_" + re.sub(r"\W", "_", name).upper() if kind == "input" else name


class Variables:
    """Expands one server's variables, and records those that are unset or withheld."""

    def __init__(self, environment: Mapping[str, str], file: ConfigFile, inputs: Mapping[str, str]) -> None:
        place, self._file = file.place, file
        self._environment = environment
        self._inputs = inputs
        self._places = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), place.root),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": os.path.basename(place.root),
            "userHome": place.home,
        }
        self.unset: dict[str, bool] = {}
        """Each unset variable, and whether the server cannot start without it."""
        self.withheld: set[str] = set()

    def local(self, text: str) -> str:
        return self._expand(text, ())

    def remote(self, text: str) -> str:
        """Expand text that is sent to another host. A model provider's key expands to nothing."""
        self.withheld |= referenced(text) & PROVIDER_KEYS
        return self._expand(text, PROVIDER_KEYS)

    def url(self, text: str) -> str:
        url = self.remote(text)
        origin = "/".join(url.split("/")[: 3 if "://" in url else 1])
        self.unset |= dict.fromkeys(referenced(origin) & self.unset.keys(), True)
        return url

    def _expand(self, text: str, withheld: Collection[str]) -> str:
        def expanded(match: re.Match[str]) -> str:
            escaped, path, kind, name, default = match.groups()
            if escaped or path:
                return escaped or self._content(path)
            return "" if name in withheld else self._value(match[0], kind, name, default)

        return re.sub(f"{_FILE_OR_ESCAPE}|{REFERENCE.pattern}", expanded, text) if "${" in text else text

    def _content(self, name: str) -> str:
        """Expand `${file:NAME}`. A project may not use it, or `diff` would print any file that a pull request named."""
        if self._file.needs_trust:
            raise Malformed("a project's entry cannot take a value from a file", remedy="use a variable, or `env_file`")
        path = self._file.place.absolute(name, os.path.dirname(self._file.path))
        if (content := read_text(path)) is None:
            raise Malformed(f"{path} does not exist", remedy="create it, or correct its name")
        return content.strip()

    def _value(self, written: str, kind: str | None, name: str, default: str | None) -> str:
        if kind is None and name in self._places:
            return self._places[name]
        variable = _variable(kind, name)
        value = self._environment.get(variable, self._inputs.get(name) if kind == "input" else None)
        if default is not None:
            return value or default
        if value is None:
            self.unset.setdefault(variable, kind == "input")
        return written if value is None else value


def read_env_file(path: str, line: int | None) -> dict[str, str]:
    text = read_text(path)
    if text is None:
        raise Malformed(f"{path} does not exist", line, "create it, or remove `envFile`")
    rows = (re.fullmatch(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)", row.strip()) for row in text.split("\n"))
    return {row[1]: _env_value(row[2]) for row in rows if row}


def _env_value(text: str) -> str:
    quoted = re.match(r"""(["'])(.*?)\1\s*(?:#|$)""", text)
    return quoted[2] if quoted else text.partition(" #")[0].rstrip()
