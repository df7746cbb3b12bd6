"""A day's coding under the starter policy, with real pip, pytest, npm, Vite and git."""

import asyncio
import os
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from capgraph import Approval
from tests.sandbox.day import Day, free_port
from tests.sandbox.registry import MODULES, registry
from tests.support.components import missing, need

pytestmark = [pytest.mark.day, pytest.mark.spec("R48"), pytest.mark.timeout(600)]

PYTHON_PROJECT = {
    "shop/__init__.py": "def total(prices):\n    return max(prices)\n",
    "shop/__main__.py": "from shop import total\nprint(total([1, 2]))\n",
    "tests/test_shop.py": """
        from concurrent.futures import ProcessPoolExecutor
        from shop import total

        def test_total(tmp_path):
            (tmp_path / "scratch").touch()
            assert total([1, 2]) == 3

        def test_in_parallel():
            with ProcessPoolExecutor(1) as pool:
                assert pool.submit(total, [5]).result() == 5
    """,
    "requirements.txt": "pytest\n",
}
NPM_PROJECT = {
    "package.json": {
        "name": "shop",
        "type": "module",
        "scripts": {"test": "node --test", "build": "vite build", "dev": "vite --strictPort --port"},
        "devDependencies": {"vite": "*"},
    },
    "index.html": '<h1>Shop</h1><script type="module" src="/src/main.js"></script>',
    "src/main.js": "import { total } from './total.js'\ndocument.title = total([1, 2]) + import.meta.env.VITE_X\n",
    "src/total.js": "export const total = (prices) => Math.max(...prices)\n",
    "test/total.test.js": """
        import assert from 'node:assert'
        import { total } from '../src/total.js'
        assert.equal(total([1, 2]), 3)
    """,
}
COMMON = {".gitignore": ".env\n.venv\nnode_modules\ndist\n__pycache__\n.wt\n", ".claude/commands/ship.md": "Ship it."}


@pytest.fixture
def working(day, home, monkeypatch):
    """A user whose package managers are set up for a registry, with a login, and who approves what is asked."""
    for name in [name for name in os.environ if name.upper().startswith(("PIP_", "NPM_", "UV_"))]:
        monkeypatch.delenv(name)
    with registry() as url:
        (home / ".npmrc").write_text(f"registry={url}/npm/\n{url[5:]}/npm/:_authToken=SECRET\nupdate-notifier=false\n")
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull), monkeypatch.setenv("PIP_INDEX_URL", f"{url}/simple")
        monkeypatch.setenv("PIP_DISABLE_PIP_VERSION_CHECK", "1")
        day.answer, day.registry = Approval(True, remember=True), url.removeprefix("http://")
        yield day


def begin(day, files):
    day.commit(files | COMMON)
    day.commit({".claude/commands/ship.md": "Ship it twice."}, branch="policy")
    day.project.write(".env", "VITE_X=SECRET")


async def edit(day, path, old, new):
    result = await day.agent.call("Edit", {"file_path": path, "old_string": old, "new_string": new})
    assert not result.is_error, result.text


async def serve_and_fetch(day, command, port, text):
    task = await day.in_background(command)
    assert text in await day.works(f"until curl -s localhost:{port}/ > /tmp/page; do sleep 0.2; done; cat /tmp/page")
    with await asyncio.to_thread(build_opener(ProxyHandler({})).open, f"http://127.0.0.1:{port}/") as browser:
        assert text in browser.read().decode()
    await day.agent.call("TaskStop", task)


async def branch_merge_wreck_and_undo(day, source):
    await day.works("git switch -qc fix && git add -A && git commit -qm 'Add up prices'")
    await day.works("git switch -q main && git merge -q fix && git branch -qd fix")
    await day.works("git worktree add -q .wt/next -b next && git -C .wt/next diff --quiet")
    await day.works("git worktree remove .wt/next")
    assert len(day.asked) == 1 and day.registry in day.asked[0]
    await day.works("git merge -q --no-edit policy")
    assert len(day.asked) == 2 and ".claude" in day.asked[1] and day.git("status", "--short") == ""

    day.project.write("notes.txt", "not committed"), day.project.write("wreck.sh", "rm -rf .git/objects")
    history, status = day.git("log"), day.git("status", "--short")
    await day.works(f"rm -rf {source} notes.txt && sh wreck.sh")
    assert not (day.root / source).exists() and len(day.asked) == 2
    assert (await asyncio.to_thread(day.project.cli, "undo")).returncode == 0
    assert (day.git("log"), day.git("status", "--short")) == (history, status)


async def test_a_python_project(working):
    day, port = working, free_port()
    need("curl"), day.configure(f"publish_ports = [{port}]"), begin(day, PYTHON_PROJECT)
    async with day.session():
        await day.works(f"{os.path.realpath(sys.executable)} -m venv .venv")
        await day.works(".venv/bin/pip install -q -r requirements.txt")
        assert "1 failed, 1 passed" in await day.bash(".venv/bin/python -m pytest -q")
        await edit(day, "shop/__init__.py", "max", "sum")
        assert "2 passed" in await day.works(".venv/bin/python -m pytest -q")
        await day.works("mkdir -p dist /tmp/app && cp -r shop /tmp/app")
        await day.works(".venv/bin/python -m zipapp /tmp/app -m shop.__main__:total -o dist/shop.pyz")
        await serve_and_fetch(day, f".venv/bin/python -m http.server -d dist {port}", port, "shop.pyz")
        await branch_merge_wreck_and_undo(day, "shop")


async def test_an_npm_project(working):
    day, port = working, free_port()
    need("npm"), (MODULES / "vite").exists() or missing("vite")
    day.configure(f"publish_ports = [{port}]"), begin(day, NPM_PROJECT)
    async with day.session():
        await day.works("npm install --no-audit")
        assert (await day.agent.call("Bash", "npm test")).is_error
        await edit(day, "src/total.js", "Math.max(...prices)", "prices.reduce((a, b) => a + b)")
        await day.works("npm test")
        assert "tried .env, which the sandbox hides" in await day.works("npm run build")
        assert not any("SECRET" in file.read_text() for file in day.root.glob("dist/assets/*"))
        await serve_and_fetch(day, f"npm run dev -- {port}", port, "<h1>Shop</h1>")
        await day.works("NO_PROXY= no_proxy= npm view --prefer-online vite version")  # as a public registry is reached
        await branch_merge_wreck_and_undo(day, "src")


async def test_with_nobody_to_ask_pip_is_told_the_host_and_the_setting(working):
    day = working
    day.answer = Approval(False)
    shown = day.project.cli("call", "Bash", f"{sys.executable} -m pip download --retries 0 -d /tmp/w pytest").stdout
    assert f'add "{day.registry}" to sandbox.network.allowedDomains' in shown
    day.configure(f'allowed_domains = ["{day.registry}"]')
    assert day.project.cli("call", "Bash", f"{sys.executable} -m pip download -d /tmp/w pytest").returncode == 0


async def test_without_bubblewrap_each_step_works_or_says_why_it_cannot(working, weak, monkeypatch):
    day, port = Day(working.project, weak.backend), free_port()
    day.answer = working.answer
    begin(day, PYTHON_PROJECT)
    venv, serve = f"{os.path.realpath(sys.executable)} -m venv .venv", f".venv/bin/python -m http.server {port}"
    async with day.session():
        assert "`touch -c .venv &&`" in await day.bash(venv)
        await day.works(f"touch -c .venv && {venv}")
        assert "does not enforce Read(.env)" in day.asked[-1]
        await day.works(".venv/bin/pip install -q -r requirements.txt")
        await edit(day, "shop/__init__.py", "max", "sum")
        assert "1 passed" in await day.works(".venv/bin/python -m pytest -q -k test_total")
        assert 'add "/dev/shm" to sandbox.filesystem.allowWrite' in await day.bash(
            ".venv/bin/python -m pytest -q -k parallel"
        )
        assert "use $TMPDIR" in await day.bash("echo x > /tmp/capgraph-day")
        assert "allowLocalBinding" in await day.bash(serve)
        await day.works(
            "git switch -qc fix && git commit -qam 'Add up prices' && git switch -q main && git merge -q fix"
        )
    day.configure('allow_local_binding = true\nallow_write = ["/dev/shm"]')
    async with day.session():
        assert "2 passed" in await day.works(".venv/bin/python -m pytest -q")
        await day.in_background(serve)
        assert "requirements.txt" in await day.works(f"until curl -s localhost:{port}; do sleep 0.2; done")
        await day.works("rm -rf shop")
    assert day.project.cli("undo").returncode == 0 and (day.root / "shop").exists()
