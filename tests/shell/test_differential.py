"""The analysis against real bash and against shfmt's parser, on scripts from a grammar. FUZZ_ROUNDS scales it."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import suppress
from random import Random

import msgspec
import pytest

from capgraph.core.actions import HOLE, HOLES, Runs, Unknown, Writes
from capgraph.core.workspace import Workspace
from capgraph.shell import syntax
from capgraph.shell.analysis import follow
from capgraph.shell.builtins import BUILTINS
from capgraph.shell.ledger import Ledger
from capgraph.shell.parser import parse
from capgraph.shell.programs.entries import ProgramTable
from capgraph.shell.programs.table import TABLE
from capgraph.shell.words import MARKER
from capgraph.system.files import LocalFiles
from tests.support.components import need
from tests.support.scripts import FILES, PROGRAMS, damaged, script

pytestmark = pytest.mark.spec("R47")

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "100"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
STAND_IN = """#!/bin/sh
line=${0##*/}; for word; do line="$line\x1f$word"; done
printf '%s\x1e' "$line" >>LOG
exit STATUS
"""


def actions_of(text, folder):
    """Without the catch-all of `analyse`, so that a crash fails the test."""
    ledger = Ledger(Workspace(str(folder), str(folder), LocalFiles()))
    follow(text, str(folder), ledger, ProgramTable())
    return list(ledger.actions)


class Stage:
    """A scratch folder, and a PATH of recording stand-ins and a few real wrappers."""

    def __init__(self, root):
        self.bin, self.folder, self.log = root / "bin", root / "outer/work", root / "log"
        self.bin.mkdir()
        for number, name in enumerate(PROGRAMS):
            (self.bin / name).write_text(STAND_IN.replace("LOG", str(self.log)).replace("STATUS", str(number % 2)))
            (self.bin / name).chmod(0o755)
        for name in ("bash", "env", "timeout", "nice", "xargs", "find"):
            (self.bin / name).symlink_to(need(name))
        # A damaged script can name any path, so it sees a read-only system.
        self.confined = [need("bwrap"), "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--unshare-all"]
        self.confined += ["--bind", str(root), str(root), "--die-with-parent"]

    def reset(self):
        shutil.rmtree(self.folder.parent, ignore_errors=True)
        (self.folder / "d").mkdir(parents=True)
        for name in FILES:
            (self.folder / name).write_text("one\ntwo\n")
        self.log.write_text("")

    def run(self, text):
        """The commands that ran, and the files that were made."""
        command = [*self.confined, str(self.bin / "bash"), "-c", text]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        environment = {"PATH": str(self.bin), "HOME": str(self.folder), "LC_ALL": "C"}
        with subprocess.Popen(command, cwd=self.folder, env=environment, start_new_session=True, **quiet) as bash:
            with suppress(subprocess.TimeoutExpired):
                bash.wait(1)
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
        made = {path for path in self.folder.rglob("*") if path.is_file()} - {self.folder / name for name in FILES}
        return set(self.log.read_text(errors="replace").split("\x1e")[:-1]), made


def describes(run, ran):
    """Whether a command that was found is, word for word, the one that ran."""
    pattern = ""
    for word in run.words or run.argv:
        text = ".*".join(map(re.escape, MARKER.split(word)))
        one_word = text.replace(".*", "[^\x1f]*") if HOLE in word and HOLES not in word else text
        pattern += f"(?:\x1f{one_word})" + "?" * (text != re.escape(word) and HOLE not in word)
    return re.fullmatch(pattern, "\x1f" + ran, re.DOTALL)


@pytest.mark.timeout(0 if "FUZZ_ROUNDS" in os.environ else 120)
@pytest.mark.parametrize("damage", [False, True])
def test_whatever_bash_runs_or_writes_was_found(tmp_path, damage):
    stage, understood, commands = Stage(tmp_path.resolve()), 0, 0
    for seed in range(SEED, SEED + ROUNDS):
        random = Random(seed)
        text = damaged(random, script(random)) if damage else script(random)
        stage.reset()
        actions = actions_of(text, stage.folder)
        unknown = {action.kind for action in actions if isinstance(action, Unknown)}
        if "run" in unknown:
            continue
        ran, made = stage.run(text)
        understood, commands = understood + 1, commands + len(ran)
        for command in ran:
            assert any(describes(run, command) for run in actions if isinstance(run, Runs)), (seed, command, text)
        written = {action.path for action in actions if isinstance(action, Writes)}
        patterned = any(isinstance(action, Writes) and action.filter for action in actions)
        assert "write" in unknown or patterned or set(map(str, made)) <= written, (seed, text)
    print(f"{ROUNDS} scripts, {understood} understood, {commands} commands compared")
    assert understood > ROUNDS * (0.2 if damage else 0.6), "marking everything unknown would prove nothing"
    assert commands > understood


def ours(node):
    if isinstance(node, syntax.Simple):
        words = node.words[node.words[:1] == (("time",),) :]  # after a pipe, only shfmt takes `time` for a keyword
        yield from (name for name in PROGRAMS if words[:1] == ((name,),))
    children = msgspec.structs.astuple(node) if isinstance(node, msgspec.Struct) else node
    for child in children if isinstance(children, tuple) else ():
        yield from ours(child)


def theirs(node):
    if isinstance(node, dict) and node.get("Type") == "CallExpr" and node.get("Args"):
        parts = node["Args"][0]["Parts"]
        if len(parts) == 1 and parts[0]["Type"] == "Lit" and parts[0]["Value"] in PROGRAMS:
            yield parts[0]["Value"]
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from theirs(child)


@pytest.mark.timeout(0 if "FUZZ_ROUNDS" in os.environ else 120)
def test_shfmt_finds_the_same_commands():
    compared = 0
    for seed in range(SEED, SEED + ROUNDS):
        text = script(Random(seed))
        done = subprocess.run([need("shfmt"), "--to-json"], input=text, capture_output=True, text=True)
        with suppress(syntax.NotUnderstood):
            if done.returncode == 0:
                assert sorted(ours(parse(text))) == sorted(theirs(json.loads(done.stdout))), (seed, text)
                compared += 1
    assert compared > ROUNDS * 0.7


@pytest.mark.timeout(0 if "FUZZ_ROUNDS" in os.environ else 120)
def test_no_text_makes_it_raise(tmp_path):
    special = ["git", "find", "sed", "awk", "tar", "xargs", "rg", "cp", "ln", "env", "bash"]
    names = [*TABLE, *[*BUILTINS, *special] * 4, *(f"git {name}" for name in TABLE["git"]["commands"])]
    odd = [
        *"-+=.~/(!,",
        "--",
        "''",
        "$x",
        '"$x"',
        "-$x",
        "$(find d)",
        "{}",
        "\\;",
        "\\(",
        "-exec",
        "-name",
        "s/a/",
        "a:b",
    ]
    for seed in range(SEED, SEED + ROUNDS * 10):
        random = Random(seed)
        name = random.choice(names)
        words = [*odd, *ProgramTable().get(name.split()[0]).options, "-c", "-n", "x", "é\udc80", "²"]
        text = " ".join([name, *random.choices(words, k=random.randrange(5))])
        actions_of(damaged(random, script(random)) if seed % 10 == 0 else text, tmp_path)
