"""The time that the sandbox adds to `true`, beside what @anthropic-ai/sandbox-runtime (`srt`) adds in the same run.

    python benchmarks/sandbox.py [--runs N] [--files N]

Both deny `.env` and `*.pem` at any depth. "session" is one more command in a running session, "first" is a session's
first command in a project that capgraph has never seen, and "call" is a whole `capgraph call` process with the
sandbox on, less the same with it off, which is how `srt` is measured too. Figures are medians of interleaved runs.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from capgraph.core.ports import ToolError
from capgraph.core.settings import SandboxSettings
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.sandbox.host import SandboxHost
from capgraph.system.files import LocalFiles
from capgraph.system.processes import spawn

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
DENY = ["Read(.env)", "Read(**/*.pem)"]
FILES_A_FOLDER = 10
SETUPS = {
    "bubblewrap": SandboxSettings(backend="bubblewrap"),
    "bubblewrap, network": SandboxSettings(backend="bubblewrap", allowed_domains=("example.test",)),
    "landlock": SandboxSettings(backend="landlock"),
}


def make_project(root, files):
    subprocess.run(["git", "init", "-q", root], check=True)
    for number in range(files // FILES_A_FOLDER):
        folder = root / f"package{number // 400}" / f"part{number // 20 % 20}" / f"module{number % 20}"
        folder.mkdir(parents=True)
        for index in range(FILES_A_FOLDER):
            os.close(os.open(folder / f"file{index}.py", os.O_CREAT))
    for name in (".env", "package0/part0/key.pem"):
        (root / name).write_text("secret")
    return root


async def timed(argv, root, sandbox=None):
    start = time.perf_counter()
    if sandbox:
        async with sandbox.confine(argv, cwd=str(root), env=os.environ) as command:
            command.finish(await run(command.argv, root, command.env, command.pass_fds), "")
    else:
        await run(argv, root, os.environ)
    return time.perf_counter() - start


async def run(argv, root, env, pass_fds=()):
    async with spawn(argv, cwd=str(root), env=env, pass_fds=pass_fds) as process:
        output, errors = await process.communicate()
    if process.returncode:
        sys.exit(f"{argv} failed: {(output + errors).decode()}")
    return 0


async def added(runs, slow, fast):
    return median([await timed(*slow) - await timed(*fast) for _ in range(runs)])


async def ours(root, runs):
    for name, settings in SETUPS.items():
        host = SandboxHost(settings, Workspace(str(root), os.path.expanduser("~"), LocalFiles()))
        try:
            confined = (["true"], root, host.sandbox(Policy(deny=DENY)))
        except ToolError as error:
            print(f"  {name}: {error}")
            continue
        if name == next(iter(SETUPS)):
            yield f"{name}, first", await added(1, confined, (["true"], root))
        yield f"{name}, session", await added(runs * 3, confined, (["true"], root))
        await host.aclose()

    def call(enabled):
        file = root.parent / f"{enabled}.json"
        file.write_text(json.dumps({"sandbox": {"enabled": enabled}, "permissions": {"allow": ["Bash"], "deny": DENY}}))
        return [sys.executable, "-m", "capgraph", "call", "--settings", str(file), "Bash", "true"], root

    yield "call", await added(runs * 2, call(True), call(False))


async def theirs(root, runs):
    settings = root.parent / "srt.json"
    files = {"denyRead": ["**/.env", "**/*.pem"], "allowWrite": ["."], "denyWrite": []}
    settings.write_text(json.dumps({"filesystem": files, "network": {"allowedDomains": [], "deniedDomains": []}}))
    return await added(runs, (["srt", "--settings", str(settings), "true"], root), (["true"], root))


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--files", type=int, default=100_000)
    options = parser.parse_args()
    os.environ["PATH"] = os.pathsep.join([f"{TOOLS}/node/bin", f"{TOOLS}/node_modules/.bin", os.environ["PATH"]])
    if not shutil.which("srt"):
        sys.exit("srt is not installed; .ci/run installs it")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {f"XDG_{kind}_HOME": f"{scratch}/{kind}" for kind in ("STATE", "CACHE", "CONFIG")}
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        os.environ["PYTHONPYCACHEPREFIX"] = f"{scratch}/bytecode"
        for files in (100, options.files):
            root = make_project(Path(scratch, f"project{files}"), files)
            peer = await theirs(root, options.runs)
            print(f"{files:,} files, {FILES_A_FOLDER} a folder\n  {'srt':30}{peer * 1000:8.1f} ms")
            async for name, seconds in ours(root, options.runs):
                print(f"  {name:30}{seconds * 1000:8.1f} ms  {seconds / peer:6.3f} of srt")


if __name__ == "__main__":
    asyncio.run(main())
