"""Where the user writes: an input of several lines, with completion, and a history that is kept for each project."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

from msgspec import Struct, json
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
from capgraph.system.files import Journal
from capgraph.system.reading import NewerFormat, versioned_lines

VERSION = 1
_RECALLED = 2000

Rows = Callable[[], Sequence[str]]


class Composer:
    def __init__(self, history: History, completer: Completer, above: Rows, status: Rows) -> None:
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

    def keys(
        self, submit: Callable[[str], None], interrupt: Callable[[], None], leave: Callable[[], None]
    ) -> KeyBindings:
        keys, draft = KeyBindings(), self._draft
        writing = has_focus(draft)

        @keys.add("enter", filter=writing)
        def _send(event: KeyPressEvent) -> None:
            if draft.document.char_before_cursor == "\\":
                draft.delete_before_cursor()
                draft.insert_text("\n")
            elif text := encodable(draft.text).strip():
                draft.reset(append_to_history=True)
                submit(text)

        keys.add("c-j", filter=writing)(lambda _: draft.insert_text("\n"))
        keys.add("escape", "enter", filter=writing)(lambda _: draft.insert_text("\n"))
        keys.add("c-c", filter=writing)(lambda _: interrupt())
        keys.add("c-d", filter=writing & Condition(lambda: not draft.text))(lambda _: leave())
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        return keys


class _HistoryLine(Struct, frozen=True):
    version: int
    text: str


class StoredHistory(History):
    """If the file cannot be used, the user is warned and the conversation goes on without a history."""

    def __init__(self, path: str, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._path = path
        self._warn = warn
        self._usable = True

    def load_history_strings(self) -> Iterable[str]:
        try:
            lines = deque(versioned_lines(self._path, _HistoryLine, VERSION), _RECALLED)
            return [line.text for line in reversed(lines)]
        except OSError as error:
            self._give_up(f"cannot be read ({error.strerror})")
        except NewerFormat:
            self._give_up("is from a newer capgraph. Upgrade, or delete it")
        return []

    def store_string(self, string: str) -> None:
        if not self._usable or string.startswith(" "):
            return
        try:
            with closing(Journal(self._path)) as journal:
                journal.append(json.encode(_HistoryLine(VERSION, encodable(string))))
        except OSError as error:
            self._give_up(f"cannot be written ({error.strerror})")

    def _give_up(self, why: str) -> None:
        self._usable = False
        self._warn(f"No history is kept, because {self._path} {why}.")
