"""What the benchmarks share: the row that each reports, clocks, and the surroundings that they run in."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from msgspec import Struct

REPOSITORY = Path(__file__).resolve().parents[1]
TOOLS = REPOSITORY / ".tools"
DRIVERS = REPOSITORY / "benchmarks/drivers"
CAPGRAPH = (sys.executable, "-m", "capgraph")

PEERS = {
    "agentdojo": "agentdojo==0.1.35 charset-normalizer jsonschema-rs msgspec platformdirs",  # and what capgraph needs
    "fastmcp": "fastmcp==4.2.10",
    "langchain": "langchain==1.7.1 langchain-anthropic==1.9.3",
    "openai-agents": "openai-agents==0.28.0",
    "pydantic-ai": "pydantic-ai-slim[anthropic]==2.82.0",
    "srt": "@anthropic-ai/sandbox-runtime@0.0.84",
}

_USERS_ENVIRONMENT = dict(os.environ)
_KEPT = ("LANG", "LC_ALL", "LOCAL_MODEL_URL", "TMPDIR")
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_SHOW_SERVER_BANNER": "false",
    "FASTMCP_TELEMETRY_MODE": "off",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


class Row(Struct, frozen=True):
    """A figure of capgraph's, and the one from the same run that it is held against. Targets bound `ours / theirs`."""

    measure: str
    unit: str
    ours: float
    against: str
    theirs: float
    at_most: float | None = None
    at_least: float | None = None

    @property
    def ratio(self):
        return self.ours / self.theirs

    @property
    def missed(self):
        # Noise can make a difference of two times negative, and the ratio to it would then meet any target.
        too_high = self.at_most is not None and self.ours > self.at_most * self.theirs
        return too_high or (self.at_least is not None and self.ratio < self.at_least)


class Skip(Exception):
    """A program or data that a benchmark needs is absent. The text says how to get it."""


@contextmanager
def clean_slate():
    """An empty home, and an environment with no key, proxy or setting of the user's. Bytecode is written and used."""
    with tempfile.TemporaryDirectory() as scratch:
        path = (Path(sys.executable).parent, TOOLS / "node/bin", TOOLS / "node_modules/.bin", os.environ["PATH"])
        kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
        os.environ.clear()
        os.environ.update(kept | _NO_TELEMETRY, HOME=scratch, PATH=os.pathsep.join(map(str, path)))
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(_USERS_ENVIRONMENT)


def new_folder():
    """An empty folder, which goes when the benchmark ends."""
    return Path(tempfile.mkdtemp(dir=Path.home())).resolve()


def need(program):
    if found := shutil.which(program):
        return found
    raise Skip(f"{program} is not installed; .ci/run installs it")


def peer_python(name):
    """The interpreter of a peer's own environment."""
    home = TOOLS / "peers" / name
    create = [sys.executable, "-m", "venv", "--clear", "--without-pip", home]
    install = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--quiet", *PEERS[name].split()]
    return _installed(name, "bin/python", create, install)


def peer_from_npm(name):
    install = [need("npm"), "install", "--no-package-lock", "--prefix", TOOLS / "peers" / name, PEERS[name]]
    return _installed(name, f"node_modules/.bin/{name}", install)


def _installed(name, program, *commands):
    """A program in a peer's folder, which the commands fill on first use."""
    program, stamp = TOOLS / "peers" / name / program, TOOLS / "peers" / name / "installed"
    if stamp.exists() and stamp.read_text() == PEERS[name] and program.exists():
        return program
    print(f"installing {PEERS[name]}", file=sys.stderr)
    for command in commands:
        environment = _USERS_ENVIRONMENT | {"PATH": os.environ["PATH"]}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise Skip(f"{name} could not be installed: {done.stderr.strip()[-300:]}")
    stamp.write_text(PEERS[name])
    return program


def finish(command, *, status=0, **options):
    """Run a command and give what it printed. One that fails must not pass for a fast one."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode != status:
        raise RuntimeError(f"{command} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def milliseconds(work, *arguments, **options):
    started = time.perf_counter()
    work(*arguments, **options)
    return (time.perf_counter() - started) * 1e3


def in_turn(rounds, *measures):
    """The median of each measure. They take turns, so that they share any noise, after a round that warms caches."""
    figures = [[measure() for measure in measures] for _ in range(1 + rounds)]
    return [median(column) for column in zip(*figures[1:], strict=True)]
