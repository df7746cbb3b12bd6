"""The built-in tools that need nothing of the session."""

from collections.abc import Mapping
from typing import Any

from capgraph.core.ports import Tool
from capgraph.tools.coordination.planning import AskUserQuestion, EnterPlanMode, ExitPlanMode, TodoWrite
from capgraph.tools.files.edit import Edit
from capgraph.tools.files.glob import Glob
from capgraph.tools.files.grep import Grep
from capgraph.tools.files.notebooks import NotebookEdit
from capgraph.tools.files.read import Read
from capgraph.tools.files.write import Write
from capgraph.tools.shells.bash import Bash
from capgraph.tools.shells.powershell import PowerShell
from capgraph.tools.web.web_fetch import WebFetch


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
