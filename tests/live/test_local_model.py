"""A real model on a real server. Run with: scripts/local-model/serve.py pytest -m live

The model is tiny, so these prove the plumbing and say nothing about how well a model chooses tools.
"""

import json
import os
import subprocess

import pytest

from tests.support.components import missing

pytestmark = [pytest.mark.live, pytest.mark.timeout(900)]

PATHS = {"anthropic": "", "openai": "/v1", "openai-chat": "/v1"}


@pytest.fixture
def run(project):
    url = os.environ.get("LOCAL_MODEL_URL") or missing("no model is served (scripts/local-model/serve.py does it)")
    project.write("capgraph.toml", "[model.extra_body]\ntemperature = 0\n")
    project.agent("reader", "You answer questions about files.", tools=["Read"])
    project.write("note.txt", "The password is tangerine.\n")

    def run(provider):
        options = ["--provider", provider, "--base-url", url + PATHS[provider], "--model", "smollm2"]
        options += ["--agent", "reader", "--max-turns", 4, "--output-format", "stream-json"]
        command = project.command("run", "What does note.txt say?", *options)
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert "Traceback" not in done.stderr, done.stderr
        events = [json.loads(line) for line in done.stdout.splitlines()]
        return lambda kind: [event for event in events if event["type"] == kind]

    return run


@pytest.mark.parametrize("provider", PATHS)
def test_the_model_reads_a_file_and_answers_from_it(run, provider):
    events = run(provider)

    read, finished = events("call_finished")[0], events("agent_finished")[-1]
    assert read["call"]["name"] == "Read"
    assert "tangerine" in json.dumps(read["result"])
    assert finished["outcome"] == "done"
    assert "tangerine" in finished["text"]
    first, second = (event["reply"]["usage"] for event in events("replied")[:2])
    assert second["cached"] >= first["input"] - 1, "the second request did not begin with the first"


def test_a_denied_file_never_reaches_the_model(run, project):
    project.permissions(deny=["Read(./note.txt)"])

    events = run("openai-chat")

    assert events("call_finished")[0]["decision"]["verdict"] == "deny"
    assert "tangerine" not in json.dumps(events("call_finished") + events("replied"))
