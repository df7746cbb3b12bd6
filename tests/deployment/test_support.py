"""examples/support as it is deployed: uvicorn, Celery workers and Redis, each a real process on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx2
import pytest

from tests.support.components import need
from tests.support.models import MODELS, MockModel, call

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(240)]

HERE = Path(__file__).parent
USERS = {"a": ["ann", "customers"], "b": ["bob", "customers"], "m": ["max", "managers"]}


def wait_for(condition):
    while not condition():
        time.sleep(0.05)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill(process):
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Deployment:
    def __init__(self, stack, folder, model):
        self._stack, self.folder = stack, folder
        redis, self._port = free_port(), free_port()
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parents[1] / "examples/support"))),
            "REDIS_URL": f"redis://127.0.0.1:{redis}",
            "SUPPORT_TOKENS": json.dumps(USERS),
            "SUPPORT_MODEL": MODELS["anthropic"],
            "SUPPORT_REDELIVERY_SECONDS": "2",
            "ANTHROPIC_BASE_URL": model.url(),
            "ANTHROPIC_API_KEY": "none",
        }
        self._start([need("redis-server"), "--bind", "127.0.0.1", "--port", str(redis), "--save", ""])
        self._start([sys.executable, "-m", "uvicorn", "service:api", "--port", str(self._port)])
        wait_for(lambda: is_listening(redis) and is_listening(self._port))

    def _start(self, command, **more):
        process = subprocess.Popen(command, cwd=self.folder, env=self._environment | more, start_new_session=True)
        self._stack.callback(kill, process)
        return process

    def worker(self, name):
        """With a state folder of its own, as on another machine."""
        command = [sys.executable, "-m", "celery", "--app", "slow_service.celery", "worker", "--concurrency", "1"]
        command += ["--hostname", name, "--without-mingle", "--without-gossip"]
        return self._start(command, WORKER=name, XDG_STATE_HOME=str(self.folder / name))

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return self._stack.enter_context(httpx2.Client(base_url=f"http://127.0.0.1:{self._port}", headers=headers))


def events_of(client, ticket):
    with client.stream("GET", f"/tickets/{ticket}/events", timeout=60) as response:
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def ending(events):
    return next(event for event in events if event["type"] == "agent_finished")


def test_a_ticket_survives_its_workers_and_no_call_runs_twice(project):
    script = [call("refund", order="A8", amount=450), call("ship", order="B"), "Done."]
    shipped = project.write("shipped")
    with MockModel(script) as model, ExitStack() as stack:
        deployment = Deployment(stack, project.root, model)
        ann, bob, manager = map(deployment.client, "abm")

        def approve(paused):
            [approval] = paused["approvals"]
            assert [each["id"] for each in manager.get("/approvals").json()] == [approval["id"]]
            answers = [
                who.post(f"/approvals/{approval['id']}", json={"allow": True}) for who in (ann, manager, manager)
            ]
            assert [answer.status_code for answer in answers] == [403, 204, 404]

        first = deployment.worker("first")
        ticket = ann.post("/tickets", json={"message": "Send my orders."}).json()["ticket"]
        events = events_of(ann, ticket)
        paused = ending(events)
        kill(first)

        second = deployment.worker("second")
        approve(paused)
        while (paused := ending(events))["approvals"][0]["input"] != {"order": "B"}:
            pass  # the killed worker's job came again, and found the ticket still paused
        project.write("hold")
        approve(paused)
        wait_for(lambda: "B" in shipped.read_text())
        kill(second)

        deployment.worker("third")
        *_, last = events
        assert (last["outcome"], last["text"]) == ("done", "Done.")
        with bob.stream("GET", f"/tickets/{ticket}/events") as response:
            assert next(response.iter_lines()) == ": waiting"
        assert deployment.client("wrong").get("/approvals").status_code == 401

    assert shipped.read_text() == "B second\n"
    request = model.requests[-1]
    assert request.all_results[0].text.startswith("Refunded 450")
    assert "Send my orders." in request.text and "may have had" in request.result.text
    lines = [json.loads(line) for log in project.root.rglob("audit.jsonl") for line in log.read_text().splitlines()]
    assert [(line["principal"], line["approved_by"]) for line in lines if "approved_by" in line] == [("ann", "max")] * 2
