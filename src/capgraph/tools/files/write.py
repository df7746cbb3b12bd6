"""Write: create a file, or replace all of one."""

from capgraph.core.text import counted
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.encodings import Encoding, detect, is_binary, line_end, with_line_end
from capgraph.tools.files.changes import Change, FileChanger
from capgraph.tools.inputs import fields, string


class Write(FileChanger):
    info = ToolInfo(
        spec=ToolSpec(
            "Write",
            "Create a file, with any missing folders, or replace the whole content of one. "
            "Read a file before you replace it. It keeps its encoding, line ends and permissions.",
            fields(
                "file_path",
                "content",
                file_path=string("Absolute, or relative to the working directory."),
                content=string("The complete new content.", empty=True),
            ),
        ),
        access="actions",
        main_field="file_path",
    )

    def change(self, arguments: Json, before: bytes | None) -> Change:
        content = arguments["content"]
        size = counted(len(content.splitlines()), "line")
        if before is None:
            return Change(Encoding().encode(content), f"created with {size}.")
        if is_binary(before):
            return Change(Encoding().encode(content), f"replaced binary data with {size}.")
        encoding = detect(before)
        old = before.decode(encoding.name, "replace")
        if encoding.mark:
            content = content.removeprefix("\ufeff")
        data = encoding.encode(with_line_end(content, line_end(old)))
        return Change(data, f"replaced {counted(len(old.splitlines()), 'line')} with {size}.")
