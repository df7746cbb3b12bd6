"""Glob: find files by the pattern of their paths."""

import os
import re
from collections.abc import Sequence

from capgraph.core.actions import Action, Reads
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.disk import in_thread
from capgraph.tools.inputs import absolute, expand_home, fields, file_action, shown, string, with_folder

_MOST = 500


class Glob(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "Glob",
            "List the files whose paths match a pattern, newest first. Skips what git ignores.",
            fields(
                "pattern",
                pattern=string("Such as src/**/*.{ts,tsx}. Only ** crosses folders."),
                path=string("The folder to start from. Default: the working directory.", empty=True),
            ),
        ),
        access="actions",
        main_field="pattern",
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        if isinstance(pattern := arguments.get("pattern"), str):
            arguments = arguments | {"pattern": expand_home(pattern, context)}
        return with_folder(arguments, context)

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return file_action(Reads, _scope(arguments)[0], context)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        from capgraph.tools.files.walk import Walk

        root, pattern = _scope(arguments)
        if root != arguments["path"] and not os.path.isdir(root):
            return ToolResult.of(f"No files match: {root} is not a folder.")
        walk = Walk(root, [f"./{pattern}"], context)
        files = await in_thread(sorted, await walk.files(), key=_age)
        lines = [shown(path, context.cwd) for path in files[:_MOST]] or ["No files match."]
        if len(files) > _MOST:
            lines.append(f"[These are the newest {_MOST} of {len(files):,}. Narrow the pattern for the rest.]")
        return ToolResult.of("\n".join(lines + walk.notes))


def _scope(arguments: Json) -> tuple[str, str]:
    """The folder that is really searched, and the rest of the pattern: its fixed start may lead anywhere."""
    pattern = arguments["pattern"].replace(os.sep, "/")
    if pattern.endswith("/"):
        pattern += "**"
    cut = re.split(r"[*?\[{\\]", pattern, maxsplit=1)[0].rfind("/") + 1
    return absolute(pattern[:cut], arguments["path"]), pattern[cut:]


def _age(path: str) -> int:
    try:
        return -os.stat(path).st_mtime_ns
    except OSError:
        return 0
