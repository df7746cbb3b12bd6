"""Where the user writes: an input of several lines, with history and completion, between live rows and a status."""

from collections.abc import Callable, Sequence
from typing import Protocol

from prompt_toolkit.buffer import Buffer
from prompt_toolkit.completion import Completer
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, CompletionsMenu, HSplit
from prompt_toolkit.widgets import SearchToolbar

from capgraph.cli.terminal.screen import entry, rows_of
from capgraph.core.text import encodable

Rows = Callable[[], Sequence[str]]


class Reader(Protocol):
    def submit(self, text: str) -> None: ...

    def interrupt(self) -> None: ...

    def leave(self) -> None: ...


class Composer:
    def __init__(self, reader: Reader, history: History, completer: Completer, above: Rows, status: Rows) -> None:
        self._reader = reader
        self._draft = Buffer(history=history, completer=completer, complete_while_typing=True)
        search = SearchToolbar(ignore_case=True)
        control = BufferControl(self._draft, search_buffer_control=search.control, preview_search=True)
        menu = CompletionsMenu(max_height=8)
        self.rows = HSplit([rows_of(above), entry(control, "›", "mark"), search, menu, rows_of(status)])

    @property
    def draft(self) -> str:
        return self._draft.text

    def put_back(self, text: str) -> None:
        self._draft.document = Document("\n".join(filter(None, (text, self._draft.text))))

    def discard(self) -> None:
        self._draft.reset()

    def keys(self) -> KeyBindings:
        keys, draft = KeyBindings(), self._draft
        writing = has_focus(draft)

        @keys.add("enter", filter=writing)
        def _send(event: KeyPressEvent) -> None:
            if draft.document.char_before_cursor == "\\":
                draft.delete_before_cursor()
                draft.insert_text("\n")
            elif text := encodable(draft.text).strip():
                draft.reset(append_to_history=True)
                self._reader.submit(text)

        keys.add("c-j", filter=writing)(lambda _: draft.insert_text("\n"))
        keys.add("escape", "enter", filter=writing)(lambda _: draft.insert_text("\n"))
        keys.add("c-c", filter=writing)(lambda _: self._reader.interrupt())
        keys.add("c-d", filter=writing & Condition(lambda: not draft.text))(lambda _: self._reader.leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        return keys
