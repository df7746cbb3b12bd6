"""What the terminal shows for awkward replies, commands, forms and history. A start is slow, so cases share one."""

import json
import os
import random
import re
import shlex
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from rich.cells import cell_len

from capgraph.system.folders import project_folder
from tests.support.models import MockModel, Raw, call
from tests.support.runs import delegate
from tests.support.servers import entry
from tests.support.terminal import Terminal, hasty

IDLE = "mode · /help"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
MARKUP = [
    *("\n", "\n", "\n\n", " ", "```", "```py\n", "~~~\n", "- ", "1. ", "> ", "# ", "**", "`", "| a | b |\n", "|-|-|\n"),
    *("    ", "<b>", "<kbd>", "</kbd>", "[x](y)", "![x](y)", "[x]: y\n", "---\n", "word", "汉字", "\t", "\r", "\\"),
    *("\x1b[2J", "\x9b", "\x07", "&#27;", "&#13;", "&#x202e;", "\u202e", "\u200b", "\u3164", "\x08"),
]
FIELDS = [
    ({"type": "string", "minLength": 2, "minimum": 5}, "ab", "ab", "a"),
    ({"type": "integer", "maximum": 9}, "7", 7, "10"),
    ({"type": "integer"}, "-1", -1, "1.5"),
    ({"type": "number"}, "1.5", 1.5, "nan"),
    ({"type": "boolean"}, "No", False, "maybe"),
    ({"type": "string", "enum": ["r", "g"], "enumNames": ["Red", "Green"]}, "green", "g", "1 2"),
    ({"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}, "1", "r", "2"),
    ({"type": "array", "maxItems": 2, "items": {"enum": ["a", "b", "c"]}}, "3,1", ["c", "a"], "1 2 3"),
]
"""A field's schema, an answer that it takes, the value of that answer, and an answer that it refuses."""


class Printed:
    """The lines that were printed, as the very bytes that the terminal got. Its screen would have obeyed any escape."""

    BATCH = re.compile(r"(?s)\x1b\[\?2004h(.*?)(?=\x1b\[\?)")
    """Lines are printed after bracketed paste is turned back on, and before the live rows are drawn."""

    def __init__(self, terminal, path):
        self._path, self._seen = path, 0
        path.write_bytes(b"")
        terminal.tmux("pipe-pane", f"cat >> {shlex.quote(str(path))}")

    def until(self, wanted):
        """The new lines before the one that holds this text."""
        deadline = time.monotonic() + 40
        while True:
            batches = self.BATCH.findall(self._path.read_bytes().decode(errors="replace"))
            lines = "".join(batches).split("\r\r\n")[self._seen : -1]
            if (end := next((at for at, line in enumerate(lines) if wanted in line), None)) is not None:
                self._seen += end + 1
                return lines[:end]
            assert time.monotonic() < deadline, lines[-20:]
            time.sleep(0.03)


@contextmanager
def sitting(project, script, *options, rows=24):
    with MockModel(script) as model:
        command = hasty(project.command("run", *model.options("openai-chat"), *options))
        with Terminal(command, cwd=project, rows=rows, NO_COLOR="1") as terminal:
            terminal.wait(IDLE)
            yield terminal, Printed(terminal, project.root.parent / "typescript"), model


def streamed(text, sizes, *, ends=True):
    chunks, at = [], 0
    while at < len(text):
        chunks.append({"delta": {"content": text[at : (at := at + sizes())]}})
    chunks += [{"delta": {}, "finish_reason": "stop"}] * ends
    events = [json.dumps({"choices": [{"index": 0, **chunk}]}) for chunk in chunks] + ["[DONE]"] * ends
    return Raw("".join(f"data: {event}\n\n" for event in events).encode())


def test_any_reply_is_drawn_the_same_however_it_arrives_and_stays_text(project):
    script = []
    for chance in map(random.Random, range(ROUNDS)):
        text = "".join(chance.choices(MARKUP, k=40))
        script += [streamed(text, lambda: chance.randint(1, 9)), streamed(text, lambda: len(text))]  # noqa: B023
    kept = "Use Vec<T> and [this](http://a.example), or [that][1].\n\n<div>raw</div>\n\n[1]: http://b.example\n"
    with sitting(project, [*script, kept, "The end."]) as (terminal, printed, _):
        terminal.type("next\r" * (len(script) + 2))
        *drawn, last, _ = "\n".join(printed.until("The end.")).split("› next")[1:]
    assert len(drawn) == 2 * ROUNDS and drawn[::2] == drawn[1::2]
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", "".join(drawn))
    assert all(part in last for part in ("Vec<T>", "http://a.example", "<div>raw</div>", "[1]: http://b.example"))


def test_a_long_block_is_cut_so_that_a_frame_has_bounded_work_and_no_word_is_lost(project):
    """Each text is streamed again and breaks off. The retry drops what was unfinished, which shows how much it was."""
    words = [f"{number:028}" for number in range(700)]
    kinds = [("", "w{} "), ("", "w{}\n"), ("", "- w{}\n"), ("```\n", "w{}\n\n"), ("| a |\n|---|\n", "| w{} |\n")]
    script = []
    for text in (head + "".join(map(each.format, words)) for head, each in kinds):
        script += [streamed(text, lambda: 50), streamed(text, lambda: 50, ends=False), "Retried."]
    with sitting(project, script) as (terminal, printed, _):
        terminal.type("whole\rbroken\r" * len(kinds))
        for _ in kinds:
            whole, broken = "\n".join(printed.until("› broken")), "\n".join(printed.until("Retried."))
            assert re.findall(r"w(\d+)", whole) == words and "|" not in whole and "`" not in whole
            assert 0 < 29 * (len(words) - len(re.findall(r"w\d+", broken))) < 12_000


def test_every_character_of_a_command_is_shown_inside_the_margin(project):
    def spelt_out(text):
        return "".join(char if char.isprintable() and char != "\u3164" else ascii(char)[1:-1] for char in text)

    chance, widths = random.Random(1), (13, 14, 21, 40, 57, 81)
    commands = ["".join(chance.choices(MARKUP, k=ROUNDS * 14)) + "a\u200b\u3164\xa0\U000e0041汉" for _ in widths]
    project.permissions(ask=["Bash"])
    script = [reply for command in commands for reply in (call("Bash", command=command), "Refused.")]
    with sitting(project, script) as (terminal, printed, _):
        for width, command in zip(widths, commands, strict=True):
            terminal.resize(width, 24)
            terminal.enter("go")
            shown = printed.until("why:")
            lines = shown[next(at for at, line in enumerate(shown) if line.startswith("  │")) :]
            assert all(line[:3] in ("  │", "  ↪") and line.isprintable() and cell_len(line) < width for line in lines)
            assert sum(line.startswith("  │") for line in lines) == command.count("\n") + 1
            text = "".join(line[4:] for line in lines).replace(" ", "")
            assert text == "".join(map(spelt_out, command.split("\n"))).replace(" ", "")
            assert text.endswith(r"a\u200b\u3164\xa0\U000e0041汉")
            terminal.enter("n")
            printed.until("Refused.")


def test_a_form_field_takes_only_what_its_schema_allows(project):
    project.write(".mcp.json", {"mcpServers": {"form": entry(["elicit"]) | {"alwaysLoad": True, "required": True}}})
    schema = {"type": "object", "properties": {f"field{at}": row[0] for at, row in enumerate(FIELDS)}}
    script = [call("mcp__form__elicit", requestedSchema=schema), "Filled."]
    with sitting(project, script, "--allow", "mcp__form") as (terminal, printed, model):
        terminal.enter("go")
        printed.until("A server asks")
        terminal.enter("y")
        for at, (_, good, _, bad) in enumerate(FIELDS):
            printed.until(f"field{at}")
            terminal.enter(bad)
            printed.until("It must be")
            terminal.enter(good)
        printed.until("Filled.")
    assert list(json.loads(model.requests[-1].result.text)["content"].values()) == [row[2] for row in FIELDS]


def test_history_survives_a_torn_line_and_leaves_a_newer_file_alone(project):
    path = Path(project_folder(os.fspath(project), "history.jsonl"))
    path.parent.mkdir(parents=True)
    path.write_text('{"version":1,"text":"old"}\n{"version":1,"te')
    with sitting(project, ["Second.", "Third."]) as (terminal, _, _):
        terminal.press("Up")
        terminal.wait("› old")
        terminal.press("C-c")
        terminal.type("two\\\rlines\r secret\r")
        assert "No history" not in terminal.wait("Third.")
    assert json.loads(path.read_text().splitlines()[-1])["text"] == "two\nlines"

    path.write_text(newer := '{"version":2,"text":{"parts":[]}}\n')
    with sitting(project, ["Fourth."]) as (terminal, _, model):
        assert "newer capgraph" in " ".join(terminal.wait("No history is kept").split())
        terminal.press("Up")
        terminal.enter("more")
        terminal.wait("Fourth.")
    assert path.read_text() == newer and model.requests[0].prompt == "more"


def test_live_rows_show_progress_and_give_way_to_many_agents(project):
    project.write(".mcp.json", {"mcpServers": {"ci": entry(["progress"]) | {"alwaysLoad": True, "required": True}}})
    never = threading.Event()

    def child(request):
        return never.wait(60) and "Late." if request.all_results else call("Read", file_path=".mcp.json")

    scripts = {
        "build": [call("mcp__ci__progress", steps=10, stall_at=3, target="\x1b[2J")],
        "explore": [[delegate("Look.", "Explore")] * 30],
        "Look.": child,
    }
    with sitting(project, scripts, "--allow", "mcp__ci", rows=14) as (terminal, _, _):
        terminal.enter("build")
        terminal.wait(r"target=\x1b[2J", "\n  ███░░░░░░░ 30% step 3\n")
        terminal.press("C-c")
        terminal.wait("Cancelled", IDLE)
        terminal.enter("explore")
        assert terminal.wait("\n  … and 24 more\n", "1 call", gone="0 calls").count("Explore a job · 1 call") == 6
        terminal.press("C-c")
        terminal.wait("Cancelled", IDLE)
        never.set()
