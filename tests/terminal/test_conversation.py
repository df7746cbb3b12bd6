"""`capgraph run` and `capgraph call` in a real terminal. A start is slow, so each test is a whole sitting."""

import json
import re
import shlex
import stat
import threading
from contextlib import contextmanager

import psutil
import pytest

from tests.support.models import Cut, Fault, MockModel, call
from tests.support.runs import delegate
from tests.support.servers import ServerLog, entry
from tests.support.terminal import ENDED, Terminal, hasty

IDLE = "mode · /help"
CHOICES = "y  yes"
CLEAN_EXIT = f"{ENDED} 0, restored]"


@contextmanager
def sitting(project, script, *options, trust=True, pauses=False, **variables):
    with MockModel(script) as model:
        command = project.command("run", *model.options(), *options, trust=trust)
        with Terminal(command if pauses else hasty(command), cwd=project, **variables) as terminal:
            terminal.wait(IDLE)
            yield terminal, model


def held(reply):
    """A reply that the model gives once the event is set."""
    release = threading.Event()
    return release, lambda request: release.wait(60) and reply


def test_a_conversation_is_drawn_left_and_resumed(project, home):
    chinese = "这是一个很长的中文句子，它没有任何空格，所以需要按照字符的宽度来折行显示。" * 2
    reply = f"# Findings\n\nIt is **bold** in `List<T>`.\n\n{chinese}\n\n\x1b]0;owned\x07\x1b[2JThe end."
    script = [Cut("Void " * 20), reply, Fault(401, "bad key"), "Got the paste.", "Welcome back."]
    with sitting(project, script) as (terminal, model):
        terminal.enter("你好\\")
        terminal.enter("second line")
        shown = terminal.wait("The end.", IDLE)
        assert model.requests[0].prompt == "你好\nsecond line"
        assert "It is bold in List<T>." in shown and "retrying" in shown and "Void" not in shown
        assert chinese in shown.replace("\n", "")
        assert r"\x1b]0;owned\x07\x1b[2J" in shown and terminal.ask("pane_title") != "owned"
        assert "\x1b[1mbold" in terminal.text(styled=True)

        terminal.enter("again")
        terminal.wait("bad key", IDLE)
        terminal.resize(50, 20)
        terminal.paste("one\n/exit\nthree")
        terminal.wait("three")
        terminal.press("Enter")
        terminal.wait("Got the paste.", IDLE)
        assert model.requests[-1].prompt == "one\n/exit\nthree"
        terminal.resize(250, 24)
        terminal.press("C-d")
        again = shlex.split(
            re.search(r"To go on: (.*)", terminal.wait(CLEAN_EXIT).replace("\n", ""))[1].split(ENDED)[0]
        )

        [history] = home.rglob("history.jsonl")
        assert stat.S_IMODE(history.stat().st_mode) == 0o600
        with Terminal(again, cwd=project) as terminal:
            terminal.wait("Resumed", "Got the paste.", IDLE)
            terminal.press("C-r")
            terminal.enter("aga")
            terminal.wait("› again", gone="search")
            terminal.press("Enter")
            terminal.wait("Welcome back.")
        assert model.requests[-1].prompts[0] == "你好\nsecond line"


def test_always_covers_a_folder_and_a_turn_is_undone_and_compacted(project):
    writes = [call("Write", file_path=f"src/{name}.py", content="x\n") for name in "ab"]
    with sitting(project, [*writes, "Wrote both.", "Noted.", "The summary.", "Still here."]) as (terminal, model):
        terminal.enter("/compact")
        terminal.wait("nothing to compact")
        terminal.enter("write two files")
        terminal.wait("a  always, by saving Edit(./src/**)", "f  always, by saving Edit(./src/a.py)")
        terminal.enter("a")
        terminal.wait("Wrote both.", IDLE)
        project.write("src/b.py", "mine\n")
        terminal.enter("/undo")
        terminal.wait('Undo the turn "write two files"', "remove  src/a.py", "src/b.py  (edited since)", "k  keep")
        terminal.enter("k")
        terminal.wait("Done.", IDLE)
        assert [path.name for path in (project.root / "src").iterdir()] == ["b.py"]
        terminal.enter("and now?")
        terminal.wait("Noted.", IDLE)
        assert "The user has changed the project" in json.dumps(model.requests[-1].body)
        terminal.enter("/compact")
        terminal.enter("go on")
        terminal.wait("Still here.", IDLE)
        sent = json.dumps(model.requests[-1].body)
        assert "The summary." in sent and "Wrote both." not in sent


def test_approvals_show_everything_and_take_once_always_or_a_message(project):
    project.write("a.py", "x = 1\n")
    project.permissions(ask=["Bash(touch *)"])
    hidden = "touch made #\r\x1b[2Kls\u202e\n" + "\n" * 40 + "echo last"
    script = [
        [call("Read", file_path="a.py"), call("Edit", file_path="a.py", old_string="1", new_string="2")],
        call("Edit", file_path="a.py", old_string="2", new_string="3"),
        call("Bash", command=hidden),
        delegate("Make it."),
        "Over.",
    ]
    scripts = {"": script, "Make it.": [call("Bash", command="touch child"), "Made."]}
    with sitting(project, scripts, NO_COLOR="1") as (terminal, model):
        terminal.enter("go")
        terminal.wait("main asks to use Edit", "│ -x = 1", "│ +x = 2", "always, by saving Edit(./a.py)")
        terminal.press("Enter", "Down", "Down", "Enter")

        shown = terminal.wait("│ echo last", "Bash(touch *) asks first (.claude/settings.json:", "Scroll up")
        assert "always" not in shown
        assert r"│ touch made #\r\x1b[2Kls\u202e" in terminal.text(history=True)
        assert (project.root / "a.py").read_text() == "x = 3\n"
        terminal.enter("yes, but later")

        terminal.wait("general-purpose asks to use Bash  a job", "│ touch child", CHOICES)
        terminal.enter("y")
        terminal.wait("Over.", "general-purpose a job  finished")
        assert not re.search(r"\x1b\[[\d;]*(3[0-8]|9\d)[;m]", terminal.text(history=True, styled=True))
    assert "yes, but later" in model.requests[3].result.text
    assert not (project.root / "made").exists() and (project.root / "child").exists()
    assert project.cli("check", "Edit", json.dumps({"file_path": "a.py"})).returncode == 0


def test_early_keys_answer_nothing_and_ctrl_c_keeps_the_conversation(project):
    release, asking = held(call("Bash", command="touch made"))
    script = [asking, call("Bash", command="echo begun; sleep 600"), "Still here."]
    with sitting(project, script, "--allow", "Bash(sleep *)", pauses=True) as (terminal, model):
        terminal.enter("first")
        terminal.wait("Working")
        terminal.type("y\ry\ra draft")
        terminal.wait("› a draft")
        release.set()
        terminal.wait("│ touch made", CHOICES)
        terminal.press("C-c")
        terminal.wait("Cancelled", "› y\n  y\n  a draft", IDLE)
        assert not (project.root / "made").exists()

        terminal.press("C-c")
        terminal.enter("second")
        terminal.wait("Bash echo begun; sleep 600", "\n  begun")
        family = psutil.Process(int(terminal.ask("pane_pid")))
        terminal.press("C-c")
        terminal.wait("cancelled while it ran", IDLE)
        assert not [child for child in family.children(recursive=True) if child.name() == "sleep"]

        terminal.enter("third")
        terminal.wait("Still here.")
        assert model.requests[-1].prompts == ["first", "second", "third"]
        family.children()[0].terminate()
        terminal.wait(f"{ENDED} 143, restored]", "To go on")
        assert terminal.ask("cursor_flag") == terminal.ask("wrap_flag") == "1"


def test_questions_plans_todos_and_commands(project):
    project.permissions(deny=["WebFetch"])
    options = [{"label": "Postgres", "description": "a server"}, {"label": "SQLite"}, {"label": "Files"}]
    todos = [{"content": "Write it", "status": "completed"}, {"content": "Test it", "status": "in_progress"}]
    script = [
        call("AskUserQuestion", questions=[{"question": "Which?", "options": options, "multiSelect": True}]),
        call("ExitPlanMode", plan="## Steps\n\n- first draft"),
        call("ExitPlanMode", plan="- second draft"),
        call("TodoWrite", todos=todos),
        "Planned.",
    ]
    with sitting(project, script) as (terminal, model):
        terminal.type("/mo")
        terminal.wait("permission mode")
        terminal.type("\t pl")
        terminal.wait(" plan")
        terminal.press("Tab")
        terminal.wait("› /mode plan")
        terminal.press("Enter")
        terminal.wait("plan mode · /help")
        terminal.enter("/etc/hosts is no command")
        terminal.wait("Which?", "Postgres: a server", "3  Files")
        terminal.enter("1, 3")
        terminal.wait("• first draft", CHOICES)
        terminal.enter("add tests")
        terminal.wait("• second draft", CHOICES)
        terminal.enter("y")
        terminal.wait("Planned.", "☑ Write it", "▸ Test it", f"default {IDLE}")
        answers = [result.text for result in model.requests[-1].all_results]
        assert "A: Postgres, Files" in answers[0] and "add tests" in answers[1] and "approved" in answers[2]

        for command, expected in {
            "/why WebFetch": ".claude/settings.json:4",
            "/tools": "○ removed",
            "/agents": "None is running",
            "/cost": "output            50 tokens",
            "/cost ": "(estimated)",
            "/mode fast": "There is no mode fast",
            "/tols": "Did you mean /tools?",
            "/help": "Ctrl-D",
            "/exit": CLEAN_EXIT,
        }.items():
            terminal.enter(command)
            terminal.wait(expected)
    assert len(model.requests) == 5


def test_required_servers_are_awaited_and_others_join_later_and_may_ask(project, tmp_path):
    log, gates = ServerLog(tmp_path / "log"), {name: tmp_path / name for name in ("core", "slow")}
    servers = {
        "core": entry(["echo"], wait_for=gates["core"], log=log) | {"required": True},
        "slow": entry(["elicit"], wait_for=gates["slow"], log=log) | {"alwaysLoad": True},
    }
    project.write(".mcp.json", {"mcpServers": servers})
    script = ["Begun.", call("ToolSearch", query="select:mcp__slow__elicit"), call("mcp__slow__elicit"), "Asked."]
    with sitting(project, script, "--allow", "mcp__slow") as (terminal, model):
        terminal.enter("go")
        terminal.wait("Waiting for core", "pending: core, slow")
        assert not model.requests
        gates["core"].touch()
        terminal.wait("Begun.", "pending: slow")
        assert "mcp__core__echo" in model.requests[0].text and "mcp__slow__elicit" not in model.requests[0].text

        gates["slow"].touch()
        terminal.wait("server slow: connected, with 1 tool", gone="pending")
        terminal.enter("ask me")
        terminal.wait("A server asks  in mcp__slow__elicit", "│ What is your name?", CHOICES)
        terminal.enter("y")
        terminal.wait("• name", "skip it")
        terminal.enter("Ada")
        terminal.wait("Asked.")
        assert json.loads(model.requests[-1].result.text) == {"action": "accept", "content": {"name": "Ada"}}
        terminal.press("C-d")
        terminal.wait(CLEAN_EXIT)
    assert log.starts == 2 and not log.alive


@pytest.mark.spec("R24")
def test_a_background_report_wakes_the_agent_and_spares_the_draft(project):
    project.write(".mcp.json", {"mcpServers": {"wiki": entry()}})
    release, work = held(call("Bash", command="touch made"))
    never, endless = held("Too late.")
    main = [delegate("Dig.", run_in_background=True), "Started.", "It has reported."]
    more = [delegate("Dig on.", run_in_background=True), "Started again."]
    scripts = {"": main, "Dig.": [work, "Gold."], "half a thought": more, "Dig on.": [endless]}
    with sitting(project, scripts, trust=False) as (terminal, model):
        assert "capgraph trust" in " ".join(terminal.wait("waiting for trust").split())
        terminal.enter("go")
        terminal.wait("Started.", "1 in the background", IDLE)
        terminal.type("half a")
        terminal.wait("› half a")
        release.set()
        terminal.wait(
            "general-purpose: Bash touch made", "Background work has reported", "It has reported.", "› half a"
        )
        assert "Gold." in model.requests[-1].text and not (project.root / "made").exists()

        terminal.enter(" thought")
        terminal.wait("Started again.", IDLE)
        terminal.press("C-c")
        terminal.wait("was cancelled", gone="1 in the background")
        terminal.press("C-d")
        terminal.wait(CLEAN_EXIT)
        never.set()


def test_without_a_model_it_says_how_to_set_one(project):
    with Terminal(project.command("run"), cwd=project, columns=120) as terminal:
        terminal.wait("No model is set", "--base-url http://127.0.0.1", f"{ENDED} 2, restored]")


@pytest.mark.parametrize(("keys", "status"), [(("y", "Enter"), 0), (("C-c",), 1)])
def test_call_asks_with_the_same_prompt(project, keys, status):
    with Terminal(project.command("call", "Bash", "touch made"), cwd=project) as terminal:
        terminal.enter("y")
        terminal.wait("main asks to use Bash", "│ touch made", CHOICES)
        assert not (project.root / "made").exists()
        terminal.press(*keys)
        terminal.wait(f"{ENDED} {status}, restored]")
    assert (project.root / "made").exists() == (status == 0)


def test_an_undo_that_fails_in_part_is_not_called_done(project):
    project.write("src/a.py", "x = 1\n")
    project.permissions(allow=["Edit"])
    edit = call("Edit", file_path="src/a.py", old_string="1", new_string="2")
    with sitting(project, [edit, "Changed."]) as (terminal, _):
        terminal.enter("change it")
        terminal.wait("Changed.", IDLE)
        (project.root / "src").rename(project.root / "lib")
        (project.root / "src").symlink_to("lib")
        terminal.enter("/undo")
        terminal.wait("restore src/a.py", "y  yes")
        terminal.enter("y")
        assert "Done." not in terminal.wait("src/a.py could not be put back", IDLE)
