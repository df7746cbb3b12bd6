"""Grep: search the content of files.

The files are chosen first and the engine is handed their names, so one that a rule denies is never opened, and
nothing in a result depends on its content.
"""

from collections.abc import Sequence

from capgraph.core.actions import Action, Reads
from capgraph.core.messages import ToolResult
from capgraph.core.ports import Context, InputContext, Tool
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.inputs import boolean, choice, fields, file_action, integer, string, with_folder


class Grep(Tool):
    info = ToolInfo(
        spec=ToolSpec(
            "Grep",
            "Search file contents with a regular expression. Gives the matching files, or with output_mode content "
            "the lines, or with count how many in each file. Skips binary files and what git ignores.",
            fields(
                "pattern",
                pattern=string("A regular expression, in ripgrep's syntax."),
                path=string("A file or folder. Default: the working directory.", empty=True),
                glob=string("Only files like this, such as *.{ts,tsx}. A leading ! excludes.", empty=True),
                type=string("Only files of this language, such as py, js or rust.", empty=True),
                output_mode=choice("files_with_matches", "content", "count"),
                **{
                    "-i": boolean("Ignore case."),
                    "-n": boolean("Number the lines. Default: true."),
                    "-o": boolean("Show only the matching part of a line."),
                    "-A": integer("Lines to show after a match."),
                    "-B": integer("Lines to show before."),
                    "-C": integer("Lines to show on both sides."),
                },
                context=integer("The same as -C."),
                head_limit=integer("How many entries to show. Default: 250. 0 is all."),
                offset=integer("How many to skip first."),
                multiline=boolean("Let a match span lines."),
            ),
        ),
        access="actions",
        main_field="pattern",
    )

    def normalise(self, arguments: Json, context: InputContext) -> Json:
        return with_folder(arguments, context)

    def actions(self, arguments: Json, context: InputContext) -> Sequence[Action]:
        return file_action(Reads, arguments["path"], context)

    def is_concurrent(self, arguments: Json, actions: Sequence[Action]) -> bool:
        return True

    async def run(self, arguments: Json, context: Context) -> ToolResult:
        from capgraph.tools.files.grep_search import files_to_search, search

        files, notes = await files_to_search(arguments, context)
        return ToolResult.of("\n".join(await search(arguments, files, context.cwd) + notes))
