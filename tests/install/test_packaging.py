"""What the package holds, declares and imports. Nothing here needs a package registry."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

import pytest

from tests.support.components import REPOSITORY

SOURCE = REPOSITORY / "src"
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
EXTRA_OF = {
    "tools/search/embeddings.py": "semantic",
    "policy/expressions.py": "conditions",
    "gateway/metrics.py": "metrics",
    "gateway/pubsub.py": "redis",
    "store/redis.py": "redis",
    "cli/tracing.py": "otel",
    "integrations/otel.py": "otel",
    "providers/pydantic_ai.py": "pydantic-ai",
    "integrations/pydantic_ai.py": "pydantic-ai",
    "integrations/openai_agents.py": "openai-agents",
    "integrations/langchain.py": "langchain",
}
"""Every other module is core."""


def names(requirements):
    return {re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", each)[0]).lower() for each in requirements}


def imported(path):
    """The top-level names from outside the standard library, wherever in the file a run imports them."""
    found, module = set(), ast.parse(path.read_bytes())
    module.body = [node for node in module.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(module):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            found.update([node.module] if isinstance(node, ast.ImportFrom) else (alias.name for alias in node.names))
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"capgraph"}


def test_the_core_and_each_extra_declare_exactly_what_they_import():
    providers, used = packages_distributions(), {}
    for path in (SOURCE / "capgraph").rglob("*.py"):
        used.setdefault(EXTRA_OF.get(path.relative_to(SOURCE / "capgraph").as_posix()), set()).update(imported(path))
    core = names(PROJECT["dependencies"])
    for extra, modules in used.items():
        declared = names(PROJECT["optional-dependencies"][extra]) if extra else core
        needed = {module: names(providers[module]) for module in modules}
        assert [module for module in modules if not needed[module] & (declared | core)] == [], extra
        assert declared <= {"lxml"}.union(*needed.values()), extra  # Beautiful Soup loads lxml by its name


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
    files = (path for path in SOURCE.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    assert held == {path.relative_to(SOURCE).as_posix() for path in files}


ELSEWHERE = """
import importlib, pkgutil, sys
platform, *libraries = sys.argv[1:]
# Other people's modules choose by the platform too, and would find nothing of it here. So they load first.
for name in libraries:
    importlib.import_module(name)
import os, select, signal, socket, time

LINUX_ONLY = {
    os: "O_PATH O_TMPFILE O_NOATIME O_DIRECT memfd_create MFD_CLOEXEC pidfd_open eventfd pipe2 unshare setns splice "
    "sched_getaffinity getxattr listxattr getrandom fdatasync waitid",
    select: "epoll EPOLLIN",
    signal: "pidfd_send_signal SIGRTMIN SIGPWR sigtimedwait",
    socket: "SO_PEERCRED MSG_CMSG_CLOEXEC SOCK_CLOEXEC SOCK_NONBLOCK AF_NETLINK AF_PACKET AF_VSOCK",
    time: "CLOCK_BOOTTIME",
}
POSIX_ONLY = {
    os: "fork register_at_fork killpg setsid getpgid getuid geteuid getgid chown uname mkfifo pread pwrite statvfs "
    "posix_spawn openpty set_blocking sysconf O_NONBLOCK O_NOFOLLOW O_DIRECTORY O_CLOEXEC O_NOCTTY WNOHANG",
    select: "poll POLLIN",
    signal: "SIGKILL SIGHUP SIGQUIT SIGCHLD SIGPIPE SIGALRM SIGWINCH SIGTSTP SIGSTOP SIGCONT SIGUSR1 alarm setitimer",
    socket: "AF_UNIX SCM_RIGHTS recv_fds send_fds",
}
for table in (LINUX_ONLY, POSIX_ONLY) if platform == "win32" else (LINUX_ONLY,):
    for module, absent in table.items():
        for name in absent.split():
            vars(module).pop(name, None)
if platform == "win32":
    sys.modules.update(dict.fromkeys("fcntl termios tty pty pwd grp resource posix syslog readline curses".split()))
sys.platform = platform

import capgraph
for module in pkgutil.walk_packages(capgraph.__path__, "capgraph."):
    if not module.name.endswith(tuple(os.environ["LEFT_OUT"].split())):
        importlib.import_module(module.name)
        print(module.name)
"""


def at_import(path):
    """The modules that a file imports as it loads."""
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            yield from [node.module] if isinstance(node, ast.ImportFrom) else (alias.name for alias in node.names)


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_every_module_imports_without_the_names_that_only_linux_has(platform, monkeypatch):
    """The modules of extras are left out for their libraries' weight. They touch nothing of the system."""
    core = [path for path in SOURCE.rglob("*.py") if not path.as_posix().endswith(tuple(EXTRA_OF))]
    libraries = sorted({name for path in core for name in at_import(path) if not name.startswith("capgraph")})
    monkeypatch.setenv("LEFT_OUT", " ".join(name.removesuffix(".py").replace("/", ".") for name in EXTRA_OF))
    done = subprocess.run([sys.executable, "-c", ELSEWHERE, platform, *libraries], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.split()) == len(core) - 1
