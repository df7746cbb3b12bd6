"""`${...}` in a server's entry, in the dialects of Claude Code, Cursor and VS Code."""

import os
import re
from collections.abc import Mapping

from capgraph.config.files import Place
from capgraph.config.syntax.nodes import Malformed
from capgraph.config.syntax.text import read_text

PROVIDER_KEYS = frozenset({"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY"})

_PLACES = {"HOME|userHome|USERPROFILE": "~", "PWD|CLAUDE_PROJECT_DIR|workspaceFolder": "."}
_REFERENCE = re.compile(r"\$\{(?:(env|input):(?!-))?([\w./-]+)(?::-([^{}]*))?\}")


def referenced(text: str) -> set[str]:
    """The environment variables that the text would read."""
    return {_variable(match[1], match[2]) for match in _REFERENCE.finditer(text)}


def spelt_as_place(path: str) -> str:
    """A path that starts at a variable for the home or the project, in the spelling that rules and settings take."""
    if path[:1] in ("$", "%"):
        for names, place in _PLACES.items():
            if start := re.match(rf"(?:\$(?:{names})|\$\{{(?:{names})\}}|%(?:{names})%)(?=[/\\]|$)", path):
                return place + path[start.end() :]
    return path


def _variable(kind: str | None, name: str) -> str:
    """VS Code would prompt for an input. We take it from the environment."""
    return "CAPGRAPH_INPUT_" + re.sub(r"\W", "_", name).upper() if kind == "input" else name


class Variables:
    """Fills in one server's variables, and keeps the names of those that it could not."""

    def __init__(self, environment: Mapping[str, str], place: Place, inputs: Mapping[str, str]) -> None:
        self._environment = environment
        self._inputs = inputs
        self._places = {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), place.root),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": os.path.basename(place.root),
            "userHome": place.home,
        }
        self.unset: dict[str, bool] = {}
        """By name, whether the server is of no use without it."""
        self.withheld: set[str] = set()

    def local(self, text: str) -> str:
        return _REFERENCE.sub(self._value, text)

    def remote(self, text: str) -> str:
        """For what is sent to another host, which is never given a model provider's key."""
        self.withheld |= referenced(text) & PROVIDER_KEYS
        return _REFERENCE.sub(lambda match: "" if match[2] in PROVIDER_KEYS else self._value(match), text)

    def url(self, text: str) -> str:
        url = self.remote(text)
        origin = "/".join(url.split("/")[: 3 if "://" in url else 1])
        self.unset |= dict.fromkeys(referenced(origin) & self.unset.keys(), True)
        return url

    def _value(self, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind is None and name in self._places:
            return self._places[name]
        variable = _variable(kind, name)
        value = self._environment.get(variable, self._inputs.get(name) if kind == "input" else None)
        if default is not None:
            return value or default
        if value is None:
            self.unset.setdefault(variable, kind == "input")
        return match[0] if value is None else value


def read_env_file(path: str, line: int | None) -> dict[str, str]:
    text = read_text(path)
    if text is None:
        raise Malformed(f"{path} does not exist", line, "create it, or remove `envFile`")
    rows = (re.fullmatch(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)", row.strip()) for row in text.split("\n"))
    return {row[1]: _env_value(row[2]) for row in rows if row}


def _env_value(text: str) -> str:
    quoted = re.match(r"""(["'])(.*?)\1\s*(?:#|$)""", text)
    return quoted[2] if quoted else text.partition(" #")[0].rstrip()
