"""The global options, which every command receives."""

import click
from msgspec import Struct


class Project(Struct, frozen=True):
    root: str
    trust: bool
    start: str | None = None
    """Where relative paths start: the root, or the folder below it that the command was typed in."""


pass_project = click.make_pass_decorator(Project)
