"""Which environment variables change what a command runs."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from capgraph.shell.values import numeric, word_set

COMMANDS = word_set("""
    PAGER EDITOR VISUAL BROWSER MANPAGER LESSOPEN LESSCLOSE PROMPT_COMMAND SSH_ASKPASS SUDO_ASKPASS SUDO_EDITOR
    GIT_PAGER GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_SSH GIT_SSH_COMMAND GIT_ASKPASS GIT_EXTERNAL_DIFF GIT_PROXY_COMMAND
    GH_PAGER GH_EDITOR BAT_PAGER SYSTEMD_PAGER AWS_PAGER PSQL_PAGER RSYNC_RSH
""")
"""Their value is a command line."""
IDLE_COMMANDS = frozenset({"", "cat", "true", "false", ":", "less", "more"})

HIJACKING = word_set("""
    PATH HOME SHELL CDPATH GLOBIGNORE EXECIGNORE SHELLOPTS BASHOPTS POSIXLY_CORRECT PS0 PS1 PS2 PS4 ZDOTDIR
    XDG_CONFIG_HOME GCONV_PATH LOCPATH GLIBC_TUNABLES TAR_OPTIONS TAPE GREP_OPTIONS RIPGREP_CONFIG_PATH LESS AWKPATH
    HISTFILE TEXTDOMAIN TEXTDOMAINDIR GIT_DIR GIT_WORK_TREE GIT_COMMON_DIR GIT_EXEC_PATH GIT_TEMPLATE_DIR
    GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_ALLOW_PROTOCOL GIT_PROTOCOL_FROM_USER
""")
"""They change which program a name means, or what the shell or a program known as a reader does."""
HIJACKING_PREFIXES = ("LD_", "DYLD_", "BASH_", "GIT_CONFIG", "GIT_TRACE")

HARMLESS = word_set("""
    CI DEBUG TZ LANG LANGUAGE LC_* TERM COLUMNS LINES IFS TMPDIR *COLOR* *LOG_LEVEL RUST_LOG RUST_BACKTRACE NODE_ENV
    RAILS_ENV RACK_ENV APP_ENV FLASK_ENV MIX_ENV GOOS GOARCH GO111MODULE CGO_ENABLED PYTHONIOENCODING PYTHONHASHSEED
    GIT_AUTHOR_* GIT_COMMITTER_* GIT_MERGE_AUTOEDIT DEBIAN_FRONTEND CUDA_VISIBLE_DEVICES NPM_CONFIG_LOGLEVEL
    NODE_DEBUG CARGO_TARGET_DIR DJANGO_SETTINGS_MODULE
""")
STEERING = word_set("""
    PYTHON* PYTEST_* NODE NODE_* NPM_* YARN_* PNPM_* PIP_* UV_* CARGO* RUST* GOFLAGS GOPATH GOROOT GOPROXY GOENV
    GOTOOLCHAIN PERL* RUBY* GEM_* BUNDLE_* *JAVA* CLASSPATH GRADLE_* MAVEN_* DOCKER_* KUBECONFIG MAKE* *_PROXY CC CXX
    CPP LD AR CFLAGS CXXFLAGS CPPFLAGS LDFLAGS VIRTUAL_ENV SSL_*
""")
"""They point a known program at other code, settings or servers."""
SUSPECT = word_set("""
    *PATH *OPT *OPTS *OPTIONS *FLAGS *ARGS *CMD *COMMAND *CONFIG* *CONF *HOME *RC *RCFILE *SHELL *WRAPPER *PLUGIN*
    *PRELOAD *LIB *_BIN *EXEC* *RUNNER *LINKER *COMPILER *REGISTRY* *_MODULE *CERT* *ASKPASS *EDITOR *PAGER *TOOLCHAIN
    GIT_* AS FC RM INSTALL
""")
"""By their names, they do the same for some other program."""
SWITCHES = ("true", "false", "ignore", "error")
DATA = ("_DIR", "_FILE", "_URL", "_NAME", "MESSAGE", "_MSG", "_KEY", "_TOKEN", "PASSWORD", "SECRET", "HOST")
"""Endings of names whose values are not run."""
PLAIN_VALUE = r"[\w.,:+@%][\w.,:+@%=-]*|[a-z+0-9]+://[^\s;&|`$]*"
IDLE_OPTIONS = {
    "NODE_OPTIONS": r"--(?:max.old.space.size=\d+|no-warnings|enable-source-maps|experimental-vm-modules)",
    "RUSTFLAGS": r"-[ADW] ?[\w:-]++",
    "GOFLAGS": r"-(?:mod|count|tags)=[\w,]+",
    **dict.fromkeys(("JAVA_OPTS", "JAVA_TOOL_OPTIONS", "MAVEN_OPTS", "GRADLE_OPTS"), r"-X(?:mx|ms|ss)\d+[kmgKMG]?"),
}
"""Variables that hold options, and the options that run nothing."""

Risk = Literal["hijacks", "steers", "may steer"]


def risk_of(name: str, value: str) -> Risk | None:
    """`hijacks` and `steers` may hold even without `export`, as the variable may be in the environment already."""
    if name in COMMANDS:
        return None if value in IDLE_COMMANDS else "hijacks"
    if name.startswith(("GIT_TRACE", "GIT_CONFIG_NOSYSTEM")) and numeric(value):
        return None
    if name in HIJACKING or name.startswith(HIJACKING_PREFIXES):
        return "hijacks"
    if name in IDLE_OPTIONS and re.fullmatch(rf"(?:\s*{IDLE_OPTIONS[name]})+", value):
        return None
    family = _family(name.upper())
    if family == "harmless" or ((value in SWITCHES or value.isdigit()) and not re.search("PATH|HOME|TLS|SSL", name)):
        return None
    if family:
        return family if name.isupper() or name.endswith("_proxy") else "may steer"
    return None if numeric(value) or name.endswith(DATA) or re.fullmatch(PLAIN_VALUE, value) else "may steer"


@lru_cache(maxsize=256)
def _family(name: str) -> Risk | Literal["harmless"] | None:
    if any(_fits(name, pattern) for pattern in HARMLESS):
        return "harmless"
    if any(_fits(name, pattern) for pattern in STEERING):
        return "steers"
    return "may steer" if any(_fits(name, pattern) for pattern in SUSPECT) else None


def _fits(name: str, pattern: str) -> bool:
    """The substring test comes first because compiling every pattern would cost milliseconds."""
    return pattern.strip("*") in name and fnmatchcase(name, pattern)
