"""The built-in tools that need nothing of the session."""

from collections.abc import Mapping
from typing import Any

from capgraph.core.ports import Tool
from capgraph.tools.ask_user_question import AskUserQuestion
from capgraph.tools.bash import Bash
from capgraph.tools.edit import Edit
from capgraph.tools.enter_plan_mode import EnterPlanMode
from capgraph.tools.exit_plan_mode import ExitPlanMode
from capgraph.tools.glob import Glob
from capgraph.tools.grep import Grep
from capgraph.tools.notebook_edit import NotebookEdit
from capgraph.tools.powershell import PowerShell
from capgraph.tools.read import Read
from capgraph.tools.todo_write import TodoWrite
from capgraph.tools.web_fetch import WebFetch
from capgraph.tools.write import Write


def builtin_tools(programs: Mapping[str, Any] | None = None) -> list[Tool]:
    """The tools of every platform: assembly does the gating. `programs` is the user's `[programs.NAME]` tables."""
    return [
        AskUserQuestion(),
        Bash(programs),
        Edit(),
        EnterPlanMode(),
        ExitPlanMode(),
        Glob(),
        Grep(),
        NotebookEdit(),
        PowerShell(),
        Read(),
        TodoWrite(),
        WebFetch(),
        Write(),
    ]
