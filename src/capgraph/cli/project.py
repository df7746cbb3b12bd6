"""The global options, which every command receives."""

import click
from msgspec import Struct


class Project(Struct, frozen=True):
    root: str
    trust: bool


pass_project = click.make_pass_decorator(Project)
