"""Transcripts, and going on after the process was killed."""

import json
import signal
import subprocess

import pytest

from capgraph import CapgraphError, Session
from tests.support.models import FORMATS, MockModel, call
from tests.support.runs import Run, delegate, running, then_idle
from tests.support.servers import until

spec = pytest.mark.spec


def transcripts(home):
    return {path.name: path for path in home.glob(".local/state/capgraph/projects/*/conversations/*/*.jsonl")}


async def resumed(project, conversation, script, format="anthropic", prompt="Go on."):
    with MockModel(script) as model:
        async with Session.from_project(project, trust=True) as session:
            run = Run(session, await session.resume(conversation), model, format)
            assert (await run(prompt)).outcome == "done"
    return run


@spec("R42")
@pytest.mark.parametrize("format", FORMATS)
async def test_a_resumed_agent_keeps_its_definition_its_tools_and_its_bytes(project, home, format):
    project.agent("lead", disallowedTools="Write")
    script = {"": [call("ToolSearch", query="select:WebFetch"), delegate("Look."), "Over."], "Look.": ["Seen."]}
    async with running(project, script, format=format, agent="lead") as first:
        await first()
    again = await resumed(project, first.agent.conversation_id, ["Again."], format)
    before, after = first.model.requests[-1], again.model.requests[0]
    assert after.body["tools"] == before.body["tools"]
    assert [key for key, *_ in after.prefixes[: len(before.prefixes)]] == [key for key, *_ in before.prefixes]
    assert again.agent.graph.state("WebFetch") == "loaded"
    headers = [json.loads(path.read_text().splitlines()[0]) for path in transcripts(home).values()]
    assert {(header["version"], header["parent"]) for header in headers} == {(2, None), (2, first.agent.id)}


@pytest.mark.parametrize("format", FORMATS)
async def test_a_transcript_cut_anywhere_gives_a_valid_request_and_repeats_no_call(project, home, format):
    project.permissions(allow=["Bash", "Edit"])
    script = [[call("Bash", command="echo x >> count"), call("ToolSearch", query="select:WebFetch")], "Over."]
    async with running(project, script, format=format) as first:
        await first()
    path = transcripts(home)["main.jsonl"]
    whole = path.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == ord("\n")]
    for cut in [*ends, *(end - 7 for end in ends[1::2])]:
        path.write_bytes(whole[:cut])
        await resumed(project, "last", ["Back."], format)
        assert path.read_bytes().startswith(whole[:cut])
    await resumed(project, "last", ["Once more."], format)
    assert (project.root / "count").read_text() == "x\n"


async def test_kill_9_keeps_finished_calls_and_reports_the_rest(project):
    calls = [
        delegate("Wait.", run_in_background=True),
        call("Bash", command="echo once >> count; echo counted"),
        call("Bash", command="touch begun; sleep 600"),
    ]
    script = {"": [calls], "Wait.": [call("Bash", command="sleep 600")]}
    with MockModel(script) as model:
        process = subprocess.Popen(project.command("run", "Start.", "--mode", "bypassPermissions", *model.options()))
        await until((project.root / "begun").exists)
        with pytest.raises(CapgraphError, match="Another capgraph process"):
            await resumed(project, "last", [])
        process.send_signal(signal.SIGKILL)
        process.wait()
    with MockModel(then_idle("Back.")) as model:
        done = project.cli("run", "Go on.", "--resume", "last", *model.options())
    request = model.requests[0]
    assert (done.returncode, done.stdout, (project.root / "count").read_text()) == (0, "Back.\n", "once\n")
    assert "counted" in request.results[1].text
    assert "not run again" in request.results[2].text
    assert "was lost" in "".join(request.notices)


async def test_plan_mode_survives_a_resume(project):
    project.permissions(allow=["Edit"])
    async with running(project, ["Thinking."], mode="plan") as first:
        await first()
    await resumed(project, "last", [call("Write", file_path="out.txt", content=""), "Refused."])
    assert not (project.root / "out.txt").exists()


async def test_a_newer_format_and_an_unknown_id_are_refused_by_name(project, home):
    async with running(project, ["Hello."]) as first:
        await first()
    with pytest.raises(CapgraphError, match=first.agent.conversation_id):
        await resumed(project, "../elsewhere", [])
    path = transcripts(home)["main.jsonl"]
    path.write_text(path.read_text().replace('"version":2', '"version":3'))
    with pytest.raises(CapgraphError, match=r"main\.jsonl:1: format version 3"):
        await resumed(project, "last", [])


async def test_a_resumed_agent_is_told_only_what_changed(project):
    definition = project.agent("passing")
    async with running(project, ["Thinking."], mode="plan") as first:
        await first()
    definition.unlink()
    with MockModel(["Back."]) as model:
        project.cli("run", "Go on.", "--resume", "last", "--mode", "default", *model.options())
    text = model.requests[0].text
    assert [text.count(part) for part in ("- Explore", "Plan mode is off", "no longer available: passing")] == [1, 1, 1]


async def test_plan_mode_is_on_record_before_the_next_request(project):
    project.permissions(allow=["Edit"])
    async with running(project, [call("EnterPlanMode")], user=object()) as first:
        await first(max_turns=1)
    await resumed(project, "last", [call("Write", file_path="out.txt", content=""), "Refused."])
    assert not (project.root / "out.txt").exists()


async def test_a_conversation_goes_on_where_it_was_held_unless_told_otherwise(project, monkeypatch):
    async def go_on():
        async with Session(project) as session:
            return [event async for event in (await session.resume("last")).run("Go on.")][-1].text

    async with running(project, ["One.", "Here."], format="openai-chat") as first:
        await first(model="local")
        await first.agent.aclose()
        assert await go_on() == "Here."
    with MockModel(["There."]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url("openai-chat"))
        assert await go_on() == "There."
    assert (other.requests[0].format, other.requests[0].model) == ("openai-chat", "local")


async def test_a_resume_keeps_the_folder_and_what_was_read(project):
    project.permissions(allow=["Bash", "Edit"])
    kept, removed, edited = (project.write(name, "old") for name in ("notes.txt", "build/notes.txt", "a.txt"))
    async with running(project, [call("Read", file_path="a.txt"), call("Bash", command="cd build"), "Over."]) as first:
        await first()
    edited.write_text("the user's")
    script = [call("Bash", command="rm notes.txt"), call("Write", file_path=str(edited), content="new"), "Over."]
    again = await resumed(project, "last", script)
    assert (kept.exists(), removed.exists(), edited.read_text()) == (True, False, "the user's")
    assert again.model.requests[0].system == first.model.requests[0].system


async def test_a_password_in_the_base_url_is_not_stored_and_must_be_given_again(project, home):
    with MockModel(["Hello.", "Back."]) as model:
        url = model.url().replace("//", "//me:hunter2@")
        async with running(project, []) as first:
            await first(base_url=url)
        assert "hunter2" not in transcripts(home)["main.jsonl"].read_text()
        async with Session(project) as session:
            run = Run(session, await session.resume("last"), model, "anthropic")
            with pytest.raises(CapgraphError, match="Give the base URL again"):
                await run(base_url=None)
            assert (await run(base_url=url)).text == "Back."


async def test_a_deny_from_the_command_line_still_holds_after_each_resume(project):
    project.permissions(allow=["Bash"])
    with MockModel(["Hello."]) as model:
        project.cli("run", "Start.", "--deny", "Bash(touch *)", *model.options())
    for _ in range(2):
        again = await resumed(project, "last", [call("Bash", command="touch made"), "Over."])
        assert "denied by Bash(touch *)" in again.model.requests[-1].result.text
