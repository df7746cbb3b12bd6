"""A whole program in conversation with a scripted model on loopback, which reads its clocks at every request.

The program carries no instruments, so capgraph and the peers are measured in the same way.
"""

import ctypes
import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from msgspec import Struct

from benchmarks.drivers.job import definition
from benchmarks.measure import DRIVERS, new_folder, peer_python
from tests.support.model_replies import WRITERS
from tests.support.models import Say, call

FRAMEWORKS = ("langchain", "openai-agents", "pydantic-ai")
USE = call(definition(0)[0], id="1")
"""A call of the tool that is always loaded."""

_ANY_REQUEST = SimpleNamespace(model="mock", body={}, schemas={}, tools={})


class Reading(Struct, frozen=True):
    """The program as one of its requests arrived: milliseconds since its launch, and its peak memory in MiB."""

    wall: float
    cpu: float
    memory: float


class _Model(BaseHTTPRequestHandler):
    """Unlike the tests' mock it never parses a request, which at 1,000 tools would take longer than the turn."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        turn, say = self.server.next_turn()
        write = WRITERS["openai-responses" if self.path.endswith("/responses") else "anthropic"]
        whole, events = write(_ANY_REQUEST, say, turn, tokens=10, cached=0)
        kind, reply = "application/json", json.dumps(whole)
        if b'"stream":true' in body[:200] + body[-200:]:
            kind = "text/event-stream"
            reply = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        self.wfile.write(
            f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(reply)}\r\n\r\n{reply}".encode()
        )


def converse(command_for, script, root=None):
    """Run the command for the model's URL. The model makes one call a turn. Gives the readings and the output."""
    readings, says = [], [*(Say(calls=[step], thinking=False) for step in script), Say("Done.", thinking=False)]

    def next_turn():
        readings.append(_read(program.pid, launched))
        return len(readings), says[len(readings) - 1]

    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        server.next_turn = next_turn
        command, root = command_for(f"http://127.0.0.1:{server.server_port}"), root or new_folder()
        launched = time.perf_counter()
        program = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            output, errors = program.communicate()
        finally:
            server.shutdown()
    if program.returncode or len(readings) != len(says):
        raise RuntimeError(f"{command} made {len(readings)} of {len(says)} requests:\n{errors[-2000:]}")
    return readings, output


def drive(who, tools, state, script, *, runs=None, root=None):
    """The readings of capgraph's or a framework's driver. `runs` tools must have run: by default, one a turn."""
    python = sys.executable if who == "capgraph" else peer_python(who)
    driver = DRIVERS / f"with_{who.replace('-', '_')}.py"
    readings, output = converse(lambda url: [python, driver, url, str(tools), state], script, root)
    if int(output) != (runs or len(script)):
        raise RuntimeError(f"{who} ran {int(output)} tools of {runs or len(script)}")
    return readings


def each(readings, clock="cpu", turns=1):
    """The median time from one request to the one so many turns later."""
    times = [getattr(reading, clock) for reading in readings[::turns]]
    return median(later - earlier for earlier, later in pairwise(times))


def _read(pid, launched):
    wall, clock = time.perf_counter() - launched, ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    peak = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return Reading(wall * 1e3, time.clock_gettime(clock.value) * 1e3, int(peak) / 1024)
