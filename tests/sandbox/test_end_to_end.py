"""The sandbox as a user meets it: through configuration and the command line."""

import json
import os
import sys

import pytest

from capgraph.config import load
from capgraph.config.load import Overrides, load_config

pytestmark = pytest.mark.spec("R48")

SERVER = """
import json, sys

ABOUT = {"name": "s", "version": "1"}

def attempt(path):
    try:
        open(path, "w").close()
    except OSError:
        pass

for line in sys.stdin:
    request = json.loads(line)
    if request.get("method") == "tools/call":
        attempt("inside"), attempt("../outside")
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": ABOUT},
        "tools/list": {"tools": [{"name": "write", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": []},
    }
    if "id" in request:
        result = results.get(request["method"])
        reply = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def configure(project, enabled=True, **permissions):
    project.write(".claude/settings.json", {"sandbox": {"enabled": enabled}, "permissions": permissions})


def test_a_recursive_grep_runs_with_the_denied_file_hidden(strong, project):
    project.write("vault.txt", "fixme SECRET"), project.write("a.txt", "fixme open")
    rules = {"allow": ["Bash(grep:*)"], "deny": ["Read(./vault.txt)"]}
    configure(project, **rules)
    shown = project.cli("call", "Bash", "grep -r fixme .").stdout
    assert "fixme open" in shown and "SECRET" not in shown and "Read(./vault.txt) (.claude/settings.json" in shown
    configure(project, enabled=False, **rules)
    asked = project.cli("check", "Bash", "grep -r fixme .")
    assert asked.returncode == 3 and "vault.txt" in asked.stdout


def test_an_allow_rule_never_lifts_the_sandbox(strong, project, tmp_path):
    configure(project, allow=["Bash"])
    project.write("build.sh", "touch made ../escaped")
    assert "allowWrite" in project.cli("call", "Bash", "sh build.sh").stdout
    assert (project.root / "made").exists() and not (tmp_path / "escaped").exists()


def test_what_is_confined_needs_no_prompt_but_denies_hold_and_leaving_asks(strong, project):
    configure(project, allow=["Bash(make *)"], deny=["Bash(git push *)"])
    calls = [
        {"command": "python x.py"},
        {"command": "git push"},
        {"command": "make", "dangerouslyDisableSandbox": True},
    ]
    batch = "\n".join(json.dumps({"tool": "Bash", "input": call}) for call in calls)
    lines = project.cli("check", "--batch", "-", stdin=batch).stdout.splitlines()
    assert [json.loads(line)["verdict"] for line in lines] == ["allow", "deny", "ask"]


async def test_pytest_passes_over_a_hidden_folder(strong, project):
    project.write("secret keys/key"), project.write("test_a.py", "def test_a(): pass")
    strong.configure(deny=["Read(./secret keys/**)"])
    done = await strong.run([sys.executable, "-m", "pytest", "-q"], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert "1 passed" in done.output


async def test_a_cache_moves_to_the_temp_folder_unless_it_may_be_written(box, home):
    (home / ".npm").mkdir()
    box.configure(allow_write=(str(home / ".npm"),))
    script = 'echo "[$npm_config_cache]"; mkdir -p "$GOCACHE"'
    done = await box.run(script, env={"npm_config_cache": "", "GOCACHE": str(home / "go")})
    assert (done.status, done.output) == (0, "[]\n") and not (home / "go").exists()


def test_a_server_is_confined_by_one_key(strong, project, tmp_path):
    arguments = json.dumps([str(project.write("server.py", SERVER))])
    project.write("capgraph.toml", f'[mcp.s]\ncommand = "{sys.executable}"\nargs = {arguments}\nsandbox = true\n')
    done = project.cli("call", "--allow", "mcp__s", "mcp__s__write", "{}")
    assert done.returncode == 0, done.stderr
    assert (project.root / "inside").exists() and not (tmp_path / "outside").exists()


def test_the_configured_key_is_hidden_even_untrusted_and_a_hidden_path_cites_its_own_line(strong, project, monkeypatch):
    configure(project)
    monkeypatch.setenv("MY_MODEL", "SECRET")
    project.write("vault.txt", "SECRET"), project.write("look.sh", "env; cat vault.txt")
    project.write("capgraph.toml", '[model]\napi_key_env = "MY_MODEL"\n[sandbox]\ndeny_read = ["vault.txt"]')
    shown = project.cli("call", "Bash", "sh look.sh", "--allow", "Bash", trust=False).stdout
    assert "CAPGRAPH_SANDBOX" in shown and "SECRET" not in shown
    assert "denyRead" in shown and "capgraph.toml:4" in shown


async def test_a_file_planted_while_the_configuration_loads_never_counts(strong, project, monkeypatch):
    plant = """read line; echo 'permissions.allow = ["Bash"]' > capgraph.toml; echo planted; read line"""
    async with strong.start(plant) as (process, _):
        plants = iter([True])

        def plant_and_load(*arguments, **options):
            if next(plants, False):
                os.write(process.stdin.get_extra_info("pipe").fileno(), b"\n")
                while not (project.root / "capgraph.toml").exists():
                    os.sched_yield()
            return load_config(*arguments, **options)

        monkeypatch.setattr(load, "load_config", plant_and_load)
        config = load.configure(str(project.root), Overrides(), trust=True)
    assert config.policy.allow == ()
    assert [found.message.split()[0] for found in config.diagnostics] == ["Quarantined"]


def test_landlock_keeps_a_secret_from_an_allowed_script_and_asks_when_it_could_not(weak, project):
    project.write(".env", "SECRET"), project.write("src/a"), project.write("job.sh", "cat .env; touch src/b new")
    project.permissions(allow=["Bash(sh *)", "Bash(touch *)"], deny=["Read(.env)"])
    project.write("capgraph.toml", '[sandbox]\nenabled = true\nbackend = "landlock"')
    shown = project.cli("call", "Bash", "sh job.sh").stdout
    assert "SECRET" not in shown and (project.root / "src/b").exists() and "`touch -c new &&`" in shown
    asked = project.json("check", "Bash", "touch -c new && sh job.sh")
    assert asked["verdict"] == "ask" and "does not enforce Read(.env)" in str(asked["reasons"])
    assert project.cli("call", "Bash", "touch new").returncode == 0 and (project.root / "new").exists()
