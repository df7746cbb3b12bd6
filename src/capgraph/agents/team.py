"""A team: who is in it, their mail, and the task list that they share.

All members run on one event loop and nothing here awaits, so two can never hold the same task.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from msgspec.structs import replace

from capgraph.agents.transcript import SharedTask, Transcript
from capgraph.core.ports import TaskStatus, ToolError

Post = Callable[[str], None]
"""Puts a message in one member's inbox."""

LEAD = "lead"


class Team:
    def __init__(self) -> None:
        self.teammates: dict[str, tuple[str, Post]] = {}
        """Each teammate's agent id and inbox, by name."""
        self.tasks: dict[str, SharedTask] = {}

    @contextmanager
    def joined(self, name: str, agent_id: str, post: Post) -> Iterator[None]:
        """Keep a teammate in the team under this name. When it leaves, its unfinished tasks are free again."""
        if name == LEAD or name in self.teammates or not re.fullmatch(r"[\w-]{1,64}", name):
            raise ToolError(f"A teammate cannot be named {name!r}. Choose an unused name of letters, digits, - and _.")
        self.teammates[name] = agent_id, post
        try:
            yield
        finally:
            del self.teammates[name]
            self._free(name)

    def restore(self, tasks: Mapping[str, SharedTask]) -> None:
        """Only the lead is resumed, so what the others had not finished is free again."""
        self.tasks = dict(tasks)
        for owner in {task.owner for task in tasks.values()} - {LEAD}:
            self._free(owner)

    def _free(self, owner: str | None) -> None:
        for task in self.tasks.values():
            if task.owner == owner and task.status == "in_progress":
                self.tasks[task.id] = replace(task, status="pending", owner=None)


class Membership:
    """The team as one agent acts on it. A subagent acts under its own id."""

    def __init__(self, team: Team, lead: tuple[str, Post], agent_id: str, transcript: Transcript) -> None:
        """`transcript` is the lead's, where the task list is kept."""
        self._team, self._transcript = team, transcript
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
        self._put(SharedTask(task_id, subject, description))
        return f"Created task {task_id}."

    def listing(self) -> str:
        return "\n".join(map(_describe, self._team.tasks.values())) or "There are no tasks."

    def update(self, task_id: str, status: TaskStatus) -> str:
        task = self._team.tasks.get(task_id)
        if task is None:
            raise ToolError(f"There is no task {task_id}. TaskList shows them.")
        taken_back = self._name == LEAD and status == "pending"
        if task.owner not in (None, self._name) and not taken_back:
            raise ToolError(f"Task {task_id} is held by {task.owner}. Choose another.")
        self._put(task := replace(task, status=status, owner=None if status == "pending" else self._name))
        return _describe(task)

    def _put(self, task: SharedTask) -> None:
        self._team.tasks[task.id] = task
        self._transcript.write(task)


def _describe(task: SharedTask) -> str:
    state = f"{task.status}, {task.owner}" if task.owner else task.status
    return f"{task.id} [{state}] {task.subject}" + (f": {task.description}" if task.description else "")
