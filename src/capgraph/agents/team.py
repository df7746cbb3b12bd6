"""A team: who is in it, their mail, and the task list that they share.

All members run on one event loop and nothing here awaits, so two can never hold the same task.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from capgraph.core.ports import ToolError
from capgraph.tools.coordination.team import Status

Post = Callable[[str], None]
"""Puts a message in one member's inbox."""

LEAD = "lead"


class SharedTask(Struct):
    subject: str
    description: str
    status: Status = "pending"
    owner: str | None = None


class Team:
    def __init__(self) -> None:
        self.teammates: dict[str, tuple[str, Post]] = {}
        """The agent id and the inbox of each, by name."""
        self.tasks: dict[str, SharedTask] = {}

    @contextmanager
    def place(self, name: str, agent_id: str, post: Post) -> Iterator[None]:
        """Hold a name. The unfinished tasks of a teammate that leaves are free again."""
        if name == LEAD or name in self.teammates or not re.fullmatch(r"[\w-]{1,64}", name):
            raise ToolError(f"A teammate cannot be named {name!r}. Choose an unused name of letters, digits, - and _.")
        self.teammates[name] = agent_id, post
        try:
            yield
        finally:
            del self.teammates[name]
            for task in self.tasks.values():
                if task.owner == name and task.status == "in_progress":
                    task.status, task.owner = "pending", None


class Membership:
    """The team as one agent acts on it. A subagent acts under its own id."""

    def __init__(self, team: Team, lead: tuple[str, Post], agent_id: str) -> None:
        self._team = team
        self._members = {LEAD: lead, **team.teammates}
        self._name = next((name for name, (member, _) in self._members.items() if member == agent_id), agent_id)

    def send(self, to: str, message: str) -> str:
        others = [name for name in self._members if name != self._name]
        if to != "*" and to not in others:
            raise ToolError(f"There is no other member {to!r}. You can write to: {', '.join(others) or 'nobody'}.")
        recipients = others if to == "*" else [to]
        for name in recipients:
            self._members[name][1](f"Message from {self._name}:\n{message}")
        return f"Sent to {', '.join(recipients) or 'nobody'}."

    def create(self, subject: str, description: str) -> str:
        task_id = str(len(self._team.tasks) + 1)
        self._team.tasks[task_id] = SharedTask(subject, description)
        return f"Created task {task_id}."

    def listing(self) -> str:
        return (
            "\n".join(_describe(task_id, task) for task_id, task in self._team.tasks.items()) or "There are no tasks."
        )

    def update(self, task_id: str, status: Status) -> str:
        task = self._team.tasks.get(task_id)
        if task is None:
            raise ToolError(f"There is no task {task_id}. TaskList shows them.")
        taken_back = self._name == LEAD and status == "pending"
        if task.owner not in (None, self._name) and not taken_back:
            raise ToolError(f"Task {task_id} is held by {task.owner}. Choose another.")
        task.status, task.owner = status, None if status == "pending" else self._name
        return _describe(task_id, task)


def _describe(task_id: str, task: SharedTask) -> str:
    state = f"{task.status}, {task.owner}" if task.owner else task.status
    return f"{task_id} [{state}] {task.subject}" + (f": {task.description}" if task.description else "")
