"""The four real hosts, from our own npm install, each pointed at a model on loopback.

A host gets a cleared environment, a scratch home and a made-up key, and starts only in a network namespace that has
nothing but loopback. `make test-hosts` provides the install and the namespace.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.hosts.model import Model
from tests.support.components import TOOLS
from tests.support.project import Project

KEY = "made-up-key"
PROGRAMS = TOOLS / "hosts/node_modules/.bin"


class Rig:
    """A user's machine with one host on it. Each subclass says how to start its host and how to call its tools."""

    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this with `make test-hosts`"
        self.home, self.project, self.model = Project(folder / "home"), Project(folder / "my project"), Model()
        self.output = folder / "output"
        for made in (self.home.root, self.project.root, folder / "tmp"):
            made.mkdir(parents=True)
        path = [Path(sys.executable).parent, PROGRAMS, TOOLS / "node/bin", "/usr/local/bin", "/usr/bin", "/bin"]
        self.environment = {
            "PATH": os.pathsep.join(map(str, path)),
            "HOME": str(self.home.root),
            "TMPDIR": str(folder / "tmp"),
            "PWD": str(self.project.root),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            "DO_NOT_TRACK": "1",
        }
        self.environment |= self.configure(self.model.url)
        self.run("git", "init", "--quiet")

    def run(self, *command):
        done = subprocess.run(
            command, cwd=self.project, env=self.environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    @contextmanager
    def running(self, *options):
        """The host at work on one prompt, with nobody at the terminal."""
        command = [PROGRAMS / self.name, *self.headless, *options]
        with self.output.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            host = subprocess.Popen(command, cwd=self.project, env=self.environment, start_new_session=True, **streams)
        try:
            yield self
            self.model.finish()
            with suppress(subprocess.TimeoutExpired):  # it may be waiting for a background server
                host.wait(5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(host.pid, signal.SIGKILL)
            host.wait()
            self.model.close()
            self._end_leftovers()

    def _end_leftovers(self):
        """Background servers and the hook's resident process have left the host's group, but keep its scratch home."""
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("HOME") == str(self.home.root):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def path(self, name):
        return str(self.project.root / name)

    def delegate(self):
        """Start a subagent. From here on the test plays that agent."""
        name, given = self.subagent()
        self.shell("echo said-by-the-parent")
        self.model.parent_mark = "said-by-the-parent"
        self.model.send(name, given)

    def search(self, pattern):
        return self.shell(f"grep -r {pattern} --exclude-dir=.git .")

    def finds(self, tool):
        """Search as this host's model would for a tool of the server `db`, and give its name if that loads it."""
        self.model.call(self.model.named("ToolSearch$"), {"query": f"select:db__{tool}"})
        return self.model.named(f"db__{tool}$")

    def mcp(self, tool, given):
        """A tool that cannot be found is called by its name all the same."""
        return self.model.call(self.finds(tool) or self.gateway_prefix + f"db__{tool}", given)


class Claude(Rig):
    name, gateway_prefix = "claude", "mcp__capgraph__"
    headless = (
        "-p",
        "go",
        "--output-format",
        "stream-json",
        "--verbose",
        "--model",
        "claude-sonnet-4-5",
        "--allowedTools",
        "Grep,Glob",
    )

    def configure(self, url):
        state = {"hasCompletedOnboarding": True, "theme": "dark", "customApiKeyResponses": {"approved": [KEY]}}
        self.home.write(".claude.json", state | {"projects": {self.path(""): {"hasTrustDialogAccepted": True}}})
        quiet = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "DISABLE_AUTOUPDATER": "1"}
        return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, **quiet}

    def shell(self, command, **more):
        return self.model.call("Bash", {"command": command, **more})

    def read(self, name):
        return self.model.call("Read", {"file_path": self.path(name)})

    def write(self, name, text):
        return self.model.call("Write", {"file_path": self.path(name), "content": text})

    def search(self, pattern):
        return self.model.call("Grep", {"pattern": pattern, "output_mode": "content", "glob": "*"})

    def subagent(self):
        return "Agent", {"description": "d", "prompt": "Work.", "subagent_type": "general-purpose"}

    def background(self, command):
        return self.shell(command, run_in_background=True)

    def finds(self, tool):
        self.model.call("ToolSearch", {"query": f"select:{self.gateway_prefix}db__{tool}"})
        return self.model.named(f"db__{tool}$")


class Codex(Rig):
    name, gateway_prefix = "codex", "mcp__capgraph/"
    headless = ("exec", "--json", "--dangerously-bypass-hook-trust", "go")

    def configure(self, url):
        settings = f"""
            model = "gpt-5.5"
            model_provider = "mock"
            check_for_update_on_startup = false
            analytics.enabled = false
            features.daemon_auto_start = false

            [model_providers.mock]
            name = "mock"
            base_url = "{url}/v1"
            env_key = "MOCK_KEY"
            wire_api = "responses"

            [projects.{json.dumps(self.path(""))}]
            trust_level = "trusted"
            """
        self.home.write(".codex/config.toml", settings)
        return {"MOCK_KEY": KEY}

    def shell(self, command, **more):
        return self.model.call("exec_command", {"cmd": command, **more})

    def read(self, name):
        return self.shell(f"cat {name}")

    def write(self, name, text):
        return self.model.call("apply_patch", f"*** Begin Patch\n*** Add File: {name}\n+{text}\n*** End Patch\n")

    def subagent(self):
        self.model.call("tool_search", {"query": "spawn agent"})
        return self.model.named("spawn_agent$"), {"message": "Work."}

    def background(self, command):
        return self.shell(command, yield_time_ms=500)

    def finds(self, tool):
        self.model.call("tool_search", {"query": f"db {tool}"})
        return self.model.named(f"db__{tool}$")


class Gemini(Rig):
    name, gateway_prefix = "gemini", "mcp_capgraph_"
    headless = ("-p", "go", "-o", "stream-json", "-m", "gemini-2.5-pro", "--approval-mode", "yolo")

    def configure(self, url):
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "model": {"disableLoopDetection": True},  # after 30 turns it asks a second model for an opinion
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        self.home.write(".gemini/settings.json", settings)
        self.home.write(".gemini/trustedFolders.json", {self.path(""): "TRUST_FOLDER"})
        return {"GEMINI_API_KEY": KEY, "GOOGLE_GEMINI_BASE_URL": url}

    def shell(self, command, **more):
        return self.model.call("run_shell_command", {"command": command, **more})

    def read(self, name):
        return self.model.call("read_file", {"file_path": name})

    def write(self, name, text):
        return self.model.call("write_file", {"file_path": name, "content": text})

    def search(self, pattern):
        return self.model.call("grep_search", {"pattern": pattern, "no_ignore": True})

    def subagent(self):
        return "invoke_agent", {"agent_name": "generalist", "prompt": "Work."}

    def background(self, command):
        return self.shell(command, is_background=True)


class OpenCode(Rig):
    name, gateway_prefix = "opencode", "capgraph_"
    headless = ("run", "--format", "json", "--title", "t", "go")

    def configure(self, url):
        options = {"baseURL": f"{url}/v1", "apiKey": KEY}
        provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"m": {"tool_call": True}}}
        settings = {"model": "mock/m", "autoupdate": False, "share": "disabled", "provider": {"mock": provider}}
        self.home.write(".config/opencode/opencode.json", settings)
        off = ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        return {f"OPENCODE_DISABLE_{part}": "1" for part in off} | {"npm_config_offline": "true"}

    def shell(self, command, **more):
        return self.model.call("bash", {"command": command, "description": "A command", **more})

    def read(self, name):
        return self.model.call("read", {"filePath": self.path(name)})

    def write(self, name, text):
        return self.model.call("write", {"filePath": self.path(name), "content": text})

    def search(self, pattern):
        return self.model.call("grep", {"pattern": pattern})

    def subagent(self):
        return "task", {"description": "d", "prompt": "Work.", "subagent_type": "general"}

    def background(self, command):
        return self.shell(f"{command} > /dev/null 2>&1 &")


RIGS = {rig.name: rig for rig in (Claude, Codex, Gemini, OpenCode)}
