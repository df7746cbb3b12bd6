"""The terminal: a transcript that scrolls as any output does, and below it a few rows that are redrawn.

One prompt_toolkit application owns the keyboard from start to end. So a draft survives whatever is printed or asked
meanwhile, and it is always known whether a key came before a question or after it.
"""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from msgspec import Struct
from prompt_toolkit import ANSI, Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent, merge_key_bindings
from prompt_toolkit.layout import (
    AnyContainer,
    BufferControl,
    ConditionalContainer,
    FormattedTextControl,
    HSplit,
    Layout,
    VerticalAlign,
    Window,
)
from prompt_toolkit.output import create_output
from prompt_toolkit.styles import Style
from rich.console import RenderableType
from rich.text import Text

from capgraph.cli.terminal.paint import Painter, clipped
from capgraph.core.text import encodable

QUIET = 0.6
"""Seconds without a key before a question appears."""
_DRAINING = 0.05
"""Seconds for reading the keys that the terminal already holds."""
_FRAME = 0.05
_HOLD_FRAME, _SHOW_FRAME = "\x1b[?2026h", "\x1b[?2026l"
"""The escapes for synchronised output, which prevents flicker. A terminal without that feature ignores them."""
_STYLE = {
    "mark": "bold ansicyan",
    "asking": "bold ansiyellow",
    "completion-menu": "bg:default fg:default",
    "completion-menu.meta.completion": "bg:default fg:ansibrightblack",
    "completion-menu.meta.completion.current": "bg:default fg:default",
    "completion-menu.completion.current": "bg:default fg:default reverse",
    "scrollbar.background": "bg:default",
}


class Dialog(Struct, frozen=True):
    """A question that is answered with a line of text."""

    body: Sequence[RenderableType]
    choices: Sequence[tuple[str, str]] = ()
    """For each choice, what to type and what that means."""
    hint: str = ""
    required: bool = True
    """Do not accept an empty answer."""
    expected: bool = False
    """The question follows from the last answer, so it is shown without waiting for the typing to stop."""


class Dismissed(Exception):
    """The user pressed Ctrl-C or Ctrl-D at a question."""


def rows_of(lines: Callable[[], Sequence[str]]) -> Window:
    """A window on lines that are painted for each frame."""
    return Window(FormattedTextControl(lambda: ANSI("\n".join(lines()))), dont_extend_height=True)


def entry(control: BufferControl, mark: str, style: str) -> Window:
    def margin(line: int, fold: int) -> list[tuple[str, str]]:
        return [(f"class:{style}", "  " if line or fold else f"{mark} ")]

    return Window(control, get_line_prefix=margin, wrap_lines=True, dont_extend_height=True)  # type: ignore[arg-type]


class Screen:
    def __init__(self, *, stderr: bool = False) -> None:
        self.on_interrupt: Callable[[], bool] = lambda: False
        """Called on Ctrl-C at a question. Returns whether it cancelled the turn that asked."""
        self._painter = Painter(stderr=stderr)
        self._output = create_output(sys.stderr if stderr else sys.stdout)
        self._output.enable_cpr = False  # type: ignore[attr-defined]  # a late report would land in the user's shell
        self._unprinted: list[str] = []
        self._held: list[str] | None = None
        """Lines held back while a question is open, so that they cannot push the question off the screen."""
        self._next_dialog: tuple[Dialog, list[str]] | None = None
        self._dialog: Dialog | None = None
        self._body_height = 0
        self._answer = Buffer(multiline=False)
        self._answered: asyncio.Future[str] | None = None
        self._one_question = asyncio.Lock()
        self._last_key = 0.0
        self._app: Application[None] | None = None

    @property
    def width(self) -> int:
        return self._output.get_size().columns - 1  # terminals differ on what follows a full row

    @property
    def height(self) -> int:
        return self._output.get_size().rows

    @property
    def is_asking(self) -> bool:
        return self._dialog is not None

    @property
    def wants_to_ask(self) -> bool:
        return self._one_question.locked()

    def paint(self, *parts: RenderableType) -> list[str]:
        return self._painter.lines(self.width, *parts)

    def print(self, *parts: RenderableType) -> None:
        (self._unprinted if self._held is None else self._held).extend(self.paint(*parts))
        self.refresh()

    def refresh(self) -> None:
        if self._app:
            self._app.invalidate()

    @asynccontextmanager
    async def opened(self, below: AnyContainer | None = None, keys: KeyBindings | None = None) -> AsyncIterator[None]:
        """Take the terminal. `below` stands under the transcript, except in a question. A hang-up cancels the block."""
        asking = Condition(lambda: self.is_asking)
        below = below or Window(FormattedTextControl(focusable=True), height=1)
        question = HSplit([rows_of(self._choices), entry(BufferControl(self._answer), "?", "asking")])
        rows = [ConditionalContainer(below, ~asking), ConditionalContainer(question, asking)]
        app = self._app = Application(
            Layout(HSplit(rows, align=VerticalAlign.TOP)),
            style=Style.from_dict(_STYLE),
            key_bindings=merge_key_bindings([keys or KeyBindings(), self._question_keys(asking)]),
            erase_when_done=True,
            min_redraw_interval=_FRAME,
            before_render=lambda _: self._begin_frame(),
            after_render=lambda _: self._send(_SHOW_FRAME),
            output=self._output,
        )
        app.key_processor.before_key_press += self._note_key
        started, block = asyncio.Event(), asyncio.current_task()
        assert block

        def lost(_: object) -> None:
            block.cancel()

        running = asyncio.ensure_future(app.run_async(started.set, set_exception_handler=False, handle_sigint=False))
        running.add_done_callback(lost)
        try:
            await started.wait()
            yield
        finally:
            running.remove_done_callback(lost)
            running.cancel()
            with suppress(asyncio.CancelledError, EOFError, OSError):
                await running

            self._app = None
            with suppress(OSError):
                self._send(self._take_unprinted())

    def _begin_frame(self) -> None:
        assert self._app
        self._output.write_raw(_HOLD_FRAME)
        if self._next_dialog:
            self._open(*self._next_dialog)
        if self._unprinted:
            self._app.renderer.erase()
            self._output.enable_bracketed_paste()  # erasing turned it off
            self._send(self._take_unprinted())

    def _take_unprinted(self) -> str:
        lines, self._unprinted = self._unprinted, []
        return "".join(f"{line}\r\n" for line in lines)

    def _send(self, text: str) -> None:
        self._output.write_raw(text)
        self._output.flush()

    def _note_key(self, _: object) -> None:
        self._last_key = time.monotonic()

    # Questions

    async def ask(self, dialog: Dialog) -> str:
        """Raises `Dismissed`. A key that is pressed before the question is on the screen never answers it."""
        async with self._one_question:
            body = self.paint(*dialog.body)
            await self._await_quiet(0 if dialog.expected else QUIET)
            assert self._app
            focused = self._app.layout.current_window
            self._answered = asyncio.get_running_loop().create_future()
            self._next_dialog = dialog, body
            self.refresh()
            try:
                return await self._answered
            finally:
                self._unprinted += self._held or ()
                self._next_dialog = self._dialog = self._held = None
                if self._app:
                    self._app.layout.focus(focused)
                self.refresh()

    async def _await_quiet(self, seconds: float) -> None:
        await asyncio.sleep(_DRAINING)
        while (left := self._last_key + seconds - time.monotonic()) > 0:
            await asyncio.sleep(left)

    def _open(self, dialog: Dialog, body: list[str]) -> None:
        """Start taking keys as the answer. Call this only in the frame that draws the question."""
        assert self._app
        self._unprinted += body
        self._next_dialog, self._dialog, self._body_height, self._held = None, dialog, len(body), []
        self._answer.reset()
        self._app.layout.focus(self._answer)

    def _choices(self) -> list[str]:
        if (dialog := self._dialog) is None:
            return []
        rows: list[RenderableType] = [""]
        for key, meaning in dialog.choices:
            chosen = key == self._answer.text.strip().lower()
            mark, style = ("› ", "bold") if chosen else ("  ", "")
            rows.append(clipped(mark, (key, "bold yellow"), "  ", (meaning, style)))
        if dialog.hint:
            rows.append(Text(f"  {dialog.hint}", "dim"))
        lines = self.paint(*rows)
        if self._body_height + len(lines) >= self.height:
            lines += self.paint(
                Text(f"  This is {self._body_height:,} rows long. Scroll up to read all of it.", "bold red")
            )
        return lines[-(self.height - 2) :]

    def _question_keys(self, asking: Condition) -> KeyBindings:
        keys = KeyBindings()

        @keys.add("enter", filter=asking)
        def _submit(event: KeyPressEvent) -> None:
            assert self._dialog and self._answered
            text = encodable(self._answer.text).strip()
            if (text or not self._dialog.required) and not self._answered.done():
                self._answered.set_result(text)

        @keys.add("c-c", filter=asking)
        @keys.add("c-d", filter=asking & Condition(lambda: not self._answer.text))
        def _dismiss(event: KeyPressEvent) -> None:
            assert self._answered
            if not (event.data == "\x03" and self.on_interrupt()) and not self._answered.done():
                self._answered.set_exception(Dismissed())

        @keys.add("up", filter=asking)
        @keys.add("down", filter=asking)
        def _step(event: KeyPressEvent) -> None:
            assert self._dialog
            ring = ["", *(key for key, _ in self._dialog.choices)]
            if self._answer.text in ring:
                step = 1 if event.key_sequence[0].key == "down" else -1
                self._answer.text = ring[(ring.index(self._answer.text) + step) % len(ring)]
                self._answer.cursor_position = len(self._answer.text)

        return keys
