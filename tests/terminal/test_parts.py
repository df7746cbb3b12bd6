import os
import random
import re

import pytest
from rich.cells import cell_len

from capgraph.agents.actor import Actor
from capgraph.agents.conversation import Conversation
from capgraph.agents.runtime import Runtime
from capgraph.agents.setup import Setup
from capgraph.cli.terminal import markdown
from capgraph.cli.terminal.activity import Activity
from capgraph.cli.terminal.composer import StoredHistory
from capgraph.cli.terminal.dialogs import parsed
from capgraph.cli.terminal.paint import Painter, Verbatim, spelt_out
from capgraph.config.load import Config
from capgraph.core.events import AgentStarted, CallProgress, CallStarted
from capgraph.core.messages import ToolCall

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "60"))
MARKUP = [
    *("\n", "\n", "\n\n", " ", "```", "```py\n", "~~~\n", "- ", "1. ", "> ", "# ", "**", "`", "| a | b |\n", "|-|-|\n"),
    *("    ", "<b>", "<kbd>", "</kbd>", "[x](y)", "![x](y)", "[x]: y\n", "---\n", "word", "汉字", "\t", "\r", "\\"),
    *("\x1b[2J", "\x9b", "\x07", "&#27;", "&#13;", "&#x202e;", "\u202e", "\u200b", "\u3164", "\x08"),
]


def paint(*parts, width=79):
    return Painter(stderr=False).lines(width, *parts)


def streamed(text, sizes):
    blocks, pieces, at = markdown.Blocks(), [], 0
    while at < len(text):
        size = sizes()
        pieces += blocks.feed(text[at : at + size])
        at += size
        assert len(blocks.unfinished) < 4 * markdown.LONGEST_BLOCK
    return [*pieces, blocks.unfinished]


def test_any_reply_is_drawn_the_same_however_it_arrives_and_stays_text():
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        text = "".join(chance.choices(MARKUP, k=40))
        assert streamed(text, lambda: chance.randint(1, 9)) == streamed(text, lambda: len(text))  # noqa: B023
        assert not re.search("[\x00-\x08\x0a-\x1f\x7f-\x9f\u202e]", "".join(paint(*markdown.whole(text)))), seed


@pytest.mark.parametrize(
    ("head", "each"),
    [("", "w{} "), ("", "w{}\n"), ("", "- w{}\n"), ("```\n", "w{}\n\n"), ("| a |\n|---|\n", "| w{} |\n")],
    ids=["line", "paragraph", "list", "code", "table"],
)
def test_a_long_block_is_cut_so_that_a_frame_has_bounded_work_and_no_word_is_lost(head, each):
    words = [f"{number:028}" for number in range(700)]
    pieces = streamed(head + "".join(map(each.format, words)), lambda: 50)
    shown = "\n".join(paint(*(part for piece in pieces for part in markdown.drawn(piece))))
    assert re.findall(r"w(\d+)", shown) == words
    assert "|" not in shown and "`" not in shown


def test_markdown_keeps_what_a_renderer_would_drop():
    text = "Use Vec<T> and [this](http://a.example), or [that][1].\n\n<div>raw</div>\n\n[1]: http://b.example\n"
    shown = "\n".join(paint(*markdown.whole(text)))
    assert all(kept in shown for kept in ("Vec<T>", "http://a.example", "<div>raw</div>", "[1]: http://b.example"))


def test_every_character_of_a_command_is_shown_inside_the_margin():
    for seed in range(ROUNDS):
        chance = random.Random(seed)
        command, width = "".join(chance.choices(MARKUP, k=80)), chance.randint(12, 80)
        lines = paint(Verbatim(command), width=width)
        assert all(line.startswith(("  │", "  ↪")) and line.isprintable() and cell_len(line) <= width for line in lines)
        assert sum(line.startswith("  │") for line in lines) == command.count("\n") + 1
        expected = "".join(map(spelt_out, command.split("\n")))
        assert "".join(line[4:] for line in lines).replace(" ", "") == expected.replace(" ", "")
    assert spelt_out("a\u200b\u3164\xa0\U000e0041汉") == r"a\u200b\u3164\xa0\U000e0041汉"


@pytest.mark.parametrize(
    ("field", "good", "value", "bad"),
    [
        ({"type": "string", "minLength": 2, "minimum": 5}, "ab", "ab", "a"),
        ({"type": "integer", "maximum": 9}, "7", 7, "10"),
        ({"type": "integer"}, "-1", -1, "1.5"),
        ({"type": "number"}, "1.5", 1.5, "nan"),
        ({"type": "boolean"}, "No", False, "maybe"),
        ({"type": "string", "enum": ["r", "g"], "enumNames": ["Red", "Green"]}, "green", "g", "1 2"),
        ({"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}, "1", "r", "2"),
        ({"type": "array", "maxItems": 2, "items": {"enum": ["a", "b", "c"]}}, "3,1", ["c", "a"], "1 2 3"),
    ],
)
def test_a_form_field_takes_only_what_its_schema_allows(field, good, value, bad):
    assert parsed(good, field) == value
    with pytest.raises(ValueError):
        parsed(bad, field)


def test_history_survives_a_torn_line_and_leaves_a_newer_file_alone(tmp_path):
    path, warnings = tmp_path / "history.jsonl", []
    path.write_text('{"version":1,"text":"old"}\n{"version":1,"te')
    history = StoredHistory(str(path), warnings.append)
    history.store_string("two\nlines")
    history.store_string(" secret")
    assert list(history.load_history_strings()) == ["two\nlines", "old"] and not warnings

    path.write_text(newer := '{"version":2,"text":{"parts":[]}}\n')
    assert not list(history.load_history_strings())
    history.store_string("more")
    assert path.read_text() == newer and "newer capgraph" in warnings[0]


class Sheet:
    """Stands in for the screen."""

    width = 79

    def __init__(self):
        self.printed = []

    def paint(self, *parts):
        return paint(*parts)

    def print(self, *parts):
        self.printed += paint(*parts)

    def refresh(self):
        pass


def test_live_rows_show_progress_and_give_way_to_many_agents(project):
    main = Actor.named(Conversation(Runtime(Setup.of(Config.empty(os.fspath(project))), None)), None, None, None)
    activity = Activity(Sheet(), main)
    activity.on_event(AgentStarted(main.id, "main", "main"))
    activity.on_event(CallStarted(main.id, ToolCall("1", "mcp__ci__build", {"target": "\x1b[2J"})))
    activity.on_event(CallProgress(main.id, "1", "linking", 3, 10))
    _, running, progress = activity.lines(20)
    assert r"mcp__ci__build target=\x1b[2J" in running and progress == "  ███░░░░░░░ 30% linking"

    for number in range(30):
        activity.on_event(AgentStarted(f"child-{number}", "Explore", "subagent", main.id, f"job {number}"))
        activity.on_event(CallStarted(f"child-{number}", ToolCall("1", "Grep", {"pattern": "x"})))
    rows = activity.lines(8)
    assert len(rows) == 8 and "Explore job 4 · 1 call" in rows[-2] and rows[-1] == "  … and 25 more"
