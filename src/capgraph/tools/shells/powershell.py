"""PowerShell: run a command line on Windows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from capgraph.core.actions import Action
from capgraph.core.ports import InputContext, ToolError
from capgraph.core.tools import ToolInfo, ToolSpec
from capgraph.system.programs import find_program
from capgraph.tools.shells.commands import SCHEMA, CommandTool, ShellCommand

# The command comes in a variable, since no quoting survives every Windows command line.
_SCRIPT = (
    "$ProgressPreference = 'SilentlyContinue'; "
    "$OutputEncoding = [Console]::OutputEncoding = [Text.UTF8Encoding]::new($false); "
    "$__ok = $true; "
    "try { . ([scriptblock]::Create($env:CAPGRAPH_COMMAND + [char]10 + '$__ok = $?')) | Out-Default } "
    "catch { [Console]::Error.WriteLine($_); $__ok = $false } "
    "finally { try { [IO.File]::WriteAllText($env:CAPGRAPH_REPORT, $PWD.ProviderPath) } catch {} }; "
    "if ($__ok) { exit 0 } elseif ($LASTEXITCODE) { exit $LASTEXITCODE } else { exit 1 }"
)


class PowerShell(CommandTool):
    info = ToolInfo(
        spec=ToolSpec(
            "PowerShell",
            "Run a PowerShell command and get its output. The working directory carries over to the next call; "
            "variables do not. There is no input, and whatever it leaves running is killed when it ends.",
            SCHEMA,
        ),
        platforms=frozenset({"windows"}),
        simple=True,
        access="actions",
        main_field="command",
    )

    def analyse(self, command: str, context: InputContext) -> Sequence[Action]:
        from capgraph.shell.powershell import analyse_powershell

        return analyse_powershell(command, cwd=context.cwd, workspace=context.workspace)

    @contextmanager
    def invoke(self, command: str) -> Iterator[ShellCommand]:
        from pathlib import Path
        from tempfile import TemporaryDirectory

        program = find_program("pwsh", "powershell")
        if program is None:
            raise ToolError("Neither pwsh nor powershell is on PATH.")
        with TemporaryDirectory(prefix="capgraph-", ignore_cleanup_errors=True) as folder:
            report = Path(folder, "cwd")
            report.touch()
            yield ShellCommand(
                [program, "-NoLogo", "-NoProfile", "-NonInteractive", "-Command", _SCRIPT],
                {**os.environ, "CAPGRAPH_COMMAND": command, "CAPGRAPH_REPORT": str(report), "NO_COLOR": "1"},
                lambda: report.read_text("utf-8", "replace") if report.is_file() else "",
            )
