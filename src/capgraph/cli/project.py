"""The global options, which every command receives."""

import os
from collections.abc import Callable
from typing import Any, Self

from msgspec import Struct

from capgraph.config.scopes import find_root


class Project(Struct, frozen=True):
    root: str
    trust: bool
    start: str | None = None
    """Where relative paths start: the root, or the folder below it that the command was typed in."""

    @classmethod
    def chosen(cls, folder: str | None, *, trust: bool = False) -> Self:
        """The one that `-C` names, or else the one around the current folder."""
        return cls(os.path.realpath(folder or find_root(".")), trust, os.path.realpath(folder or "."))


def pass_project(command: Callable[..., Any]) -> Callable[..., Any]:
    import click  # a plain `check` needs a project, and does without click

    return click.make_pass_decorator(Project)(command)
