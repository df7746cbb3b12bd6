"""Write: create a file, or replace all of one."""

from capgraph.core.encoding import Encoding, encoding_of
from capgraph.core.ports import Context, ToolError
from capgraph.core.text import counted
from capgraph.core.tools import Json, ToolInfo, ToolSpec
from capgraph.tools.files.changes import FileChanger, NewContent, encoded, saved_like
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

    def check_seen(self, arguments: Json, *, changed: bool, context: Context) -> None:
        super().check_seen(arguments, changed=changed, context=context)
        if not context.direct:
            raise ToolError(
                f"{arguments['file_path']} exists, and you have not read it all. Read the rest, or use Edit."
            )

    def change(self, arguments: Json, before: bytes | None) -> NewContent:
        content = arguments["content"]
        size = counted(len(content.splitlines()), "line")
        if before is None:
            return NewContent(encoded(content, Encoding()), f"created with {size}.", whole=True)
        if not (encoding := encoding_of(before)):
            return NewContent(encoded(content, Encoding()), f"replaced binary data with {size}.", whole=True)
        old_size = counted(len(encoding.decode(before).splitlines()), "line")
        return NewContent(saved_like(content, before, encoding), f"replaced {old_size} with {size}.", whole=True)
