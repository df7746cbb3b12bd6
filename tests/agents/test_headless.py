"""`capgraph run PROMPT`: what it prints, and how it ends."""

import json
import signal
import subprocess

import pytest

from tests.support.models import Fault, MockModel, call
from tests.support.runs import delegate, then_idle
from tests.support.servers import is_alive, until


@pytest.mark.parametrize(("reply", "status", "outcome"), [("Fine.", 0, "done"), (Fault(401), 1, "error")])
def test_json_is_one_result(project, reply, status, outcome):
    with MockModel([call("Write", file_path="out.txt", content=""), reply]) as model:
        done = project.cli("run", "Start.", "--output-format", "json", *model.options())
    result = json.loads(done.stdout)
    assert (done.returncode, result["outcome"], len(result["refused"])) == (status, outcome, 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_ends_the_children_and_the_stream_still_has_its_result(project, number):
    pid = project.write("pid")
    script = {
        "": then_idle(delegate("Wait.", run_in_background=True)),
        "Wait.": [call("Bash", command="echo $$ > pid; exec sleep 600")],
    }
    with MockModel(script) as model:
        options = ["--mode", "bypassPermissions", "--output-format", "stream-json", *model.options()]
        with subprocess.Popen(project.command("run", "Start.", *options), stdout=subprocess.PIPE) as process:
            await until(pid.read_text)
            process.send_signal(number)
            lines = [json.loads(line) for line in process.stdout]
    ends = [(line["type"], line["outcome"]) for line in lines if "outcome" in line]
    assert ends == [("agent_finished", "cancelled")] * 2 + [("result", "cancelled")]
    assert (process.returncode, is_alive(int(pid.read_text()))) == (128 + number, False)


def test_text_goes_to_stdout_and_a_background_failure_to_stderr(project):
    script = {"": then_idle(delegate("Try.", run_in_background=True)), "Try.": [Fault(401)]}
    with MockModel(script) as model:
        done = project.cli("run", "Start.", *model.options())
    assert (done.returncode, done.stdout) == (0, "Nothing more.\n")
    assert "✗ the provider answered 401" in done.stderr
