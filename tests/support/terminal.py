"""A real terminal: tmux, on a socket of its own. Tests wait for what is on the screen."""

import os
import shlex
import subprocess
import tempfile
import time

from tests.support.components import need

ENDED = "[ended with"


def hasty(command):
    """A `python -m capgraph` command, without the pause that capgraph makes before it shows a question."""
    code = "import capgraph.cli.terminal.screen as s; s.QUIET = 0; from capgraph.__main__ import main; main()"
    return [command[0], "-c", code, *command[3:]]


class Terminal:
    """When the command ends, the screen shows its status and whether the terminal's settings are as before."""

    def __init__(self, command, *, cwd, columns=80, rows=24, **variables):
        self._tmux = need("tmux")
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self._environment = {**os.environ, "LC_ALL": "C.UTF-8", **variables}
        self._environment.pop("TMUX", None)
        settings = os.path.join(self._folder.name, "tmux.conf")
        with open(settings, "w") as file:
            file.write("set -g status off\nset -g history-limit 50000\nset -g default-shell /bin/sh\n")
        script = (
            f'before=$(stty -g); {shlex.join(map(str, command))}; status=$?; [ "$(stty -g)" = "$before" ] && '
            f'state=restored; echo "{ENDED} $status, ${{state:-not restored}}]"; exec cat'
        )
        self.tmux("-f", settings, "new-session", "-d", "-x", columns, "-y", rows, "-c", os.fspath(cwd), script)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shown = self.text(history=True)
        self.tmux("kill-server")
        self._folder.cleanup()
        assert "Traceback" not in shown, shown

    def tmux(self, *arguments, stdin=None):
        command = [self._tmux, "-u", "-S", os.path.join(self._folder.name, "socket"), *map(str, arguments)]
        options = {"env": self._environment, "input": stdin, "capture_output": True, "encoding": "utf-8"}
        return subprocess.run(command, check=True, **options).stdout

    def text(self, *, history=False, styled=False):
        return self.tmux("capture-pane", "-p", *["-S", "-"] * history, *["-e"] * styled).rstrip("\n")

    def wait(self, *wanted, gone=None, seconds=40):
        """Gives the screen once it holds all of `wanted`, and not `gone`."""
        deadline = time.monotonic() + seconds
        while True:
            shown = self.text()
            if all(text in shown for text in wanted) and not (gone and gone in shown):
                return shown
            assert time.monotonic() < deadline, f"waited for {wanted} without {gone!r}:\n{self.text(history=True)}"
            time.sleep(0.03)

    def type(self, text):
        self.tmux("send-keys", "-l", "--", text)

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, text):
        self.type(text + "\r")

    def paste(self, text):
        self.tmux("load-buffer", "-", stdin=text)
        self.tmux("paste-buffer", "-p")

    def resize(self, columns, rows):
        self.tmux("resize-window", "-x", columns, "-y", rows)

    def ask(self, variable):
        return self.tmux("display-message", "-p", f"#{{{variable}}}").strip()
