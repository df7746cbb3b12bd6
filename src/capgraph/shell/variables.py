"""Reading and setting variables: where bash evaluates a value as code, and which variables change what runs."""

import re
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES, Reads, ReadsVariable
from capgraph.shell.ledger import Ledger
from capgraph.shell.parser import BashParser, parse
from capgraph.shell.state import ANYTHING, State, Value
from capgraph.shell.syntax import CaseStatement, Node, NotUnderstood, Part
from capgraph.shell.words import NAME, NUMBER, known, numeric, word_set

NUMBERS = word_set("? $ ! # RANDOM SRANDOM SECONDS LINENO BASHPID PPID UID EUID EPOCHSECONDS PIPESTATUS OPTIND")
"""Variables that hold numbers. Bash evaluates a value that is assigned to them as arithmetic."""
VOLATILE = word_set("_ REPLY OPTARG MAPFILE FUNCNAME DIRSTACK GROUPS HISTCMD EPOCHREALTIME PWD OLDPWD")
"""Variables whose values we cannot track: bash overwrites them with the script's text, or ignores assignments."""
TERM = rf"(?:[A-Za-z_]\w*|0|[1-9][0-9]*|{NUMBER})"
SAFE_MATH = rf"\s*(?:[A-Za-z_]\w*\s*[-+]?=\s*)?{TERM}(?:\s*(?:[-+*<>,]\s*{TERM}|[/%]\s*[1-9][0-9]*))*+\s*"
"""Arithmetic that cannot fail."""
IDENTIFIER = r"(?<![\w#])[A-Za-z_]\w*"


class Scope:
    """The variables as one command sees them. An assignment replaces `state`."""

    def __init__(self, state: State, ledger: Ledger, substitute: Callable[[Node, State], str], aborts: list[State]):
        self.state = state
        self.ledger = ledger
        self.substitute = substitute
        """Walks a script in a subshell, and gives what it prints."""
        self.aborts = aborts
        """The states in which an error may abandon the line."""
        self.only_tested: list[Part] = []
        """The expansions that `-n` or `-z` looks at, whose values never show."""
        self.tainted = False
        """Whether an expansion has given computed text that is not simply the environment's."""

    def lookup(self, name: str) -> Value:
        if name in NUMBERS:
            return (NUMBER,)
        if name in self.state.variables and (name not in VOLATILE or name in ("PWD", "OLDPWD")):
            return self.state.variables[name]
        given = {"HOME": self.ledger.workspace.home, "PWD": self.state.cwd, "IFS": " \t\n", "USER": NAME}.get(name)
        return ANYTHING if given is None else (given,)

    def is_inherited(self, name: str) -> bool:
        """Whether a variable's value is the environment's, in which the script has had no say."""
        return name.isidentifier() and name not in self.state.variables and name not in VOLATILE and name[:5] != "BASH_"

    def note_read(self, name: str) -> None:
        """Record the use of a variable whose value may be the environment's."""
        if not name.isidentifier() or name in NUMBERS or name == "USER" or all(map(known, self.lookup(name))):
            return
        # Where states were merged, a variable that the script sets in only some of them looks computed.
        if self.is_inherited(name) or name in self.ledger.workspace.files.environment():
            self.ledger.add(ReadsVariable(name))

    def assign(self, name: str, value: Value, *, export: bool = False) -> None:
        self.ledger.spend(len(value) // 16 + len(self.state.variables) // 64)
        text = value[0] if value else ""
        if name in NUMBERS or name == "HISTCMD":
            self.calculate(text)
        risk = risk_of(name, text)
        if risk == "hijacks" or name == "DIRSTACK":
            self.scan(text, as_script=name in COMMANDS)
            self.ledger.unknown(f"{name}={text}", f"{name} changes what commands run")
        if name in self.state.readonly:
            self.aborts.append(self.state)
        self.state = self.state.having(name, ANYTHING if name in self.state.readonly else value)
        if export or "allexport" in self.state.options:
            self.state = replace(self.state, exported=self.state.exported | {name})
            if known(text) and not numeric(text):
                self.ledger.touch(Reads(text, guess=True), self.state.cwd)
        if risk and (risk != "may steer" or name in self.state.exported):
            others = (setting for setting in self.state.settings if not setting.startswith(f"{name}="))
            self.state = replace(self.state, settings=(*others, f"{name}={text}"))

    def assign_named(self, word: str, value: Value) -> None:
        """Assign to the variable that an argument names, as `read` does."""
        if self.check_name(word):
            self.assign(word.partition("[")[0], ANYTHING if "[" in word else value)

    def check_name(self, word: str) -> bool:
        """An argument that names a variable may have a subscript, and bash evaluates that."""
        if not known(word):
            self.mark_unknown(word, "the name of a variable is computed")
        elif "[" in word:
            self.calculate(word.partition("[")[2])
        return known(word)

    def calculate(self, expression: str) -> None:
        """Arithmetic evaluates each variable's value in turn, and a subscript in one can hold a command."""
        names = re.findall(IDENTIFIER, expression)
        for name in names:  # an error message would show the value
            self.note_read(name)
        values = [value for name in names for value in self.state.variables.get(name, ())]
        if re.search(rf"[$`{HOLE}{HOLES}{NAME}]|[A-Za-z_]{NUMBER}", expression):
            self.mark_unknown(expression, "arithmetic on computed text can run commands")
        elif not all(map(numeric, values)) or any(name in VOLATILE or name.startswith("BASH_") for name in names):
            self.scan(" ".join(values))
            self.ledger.unknown(expression, "arithmetic on a variable that may not be a number can run commands")
        if not re.fullmatch(SAFE_MATH, expression) or not all(re.fullmatch(f"-?{TERM}|", value) for value in values):
            self.aborts.append(self.state)
        if re.search(r"(?<![=!<>])=(?!=)|<<=|>>=|\+\+|--", expression):
            for name in set(names) - NUMBERS:
                self.assign(name, (NUMBER,) if len(self.state.variables.get(name, "_")) == 1 else ANYTHING)

    def mark_unknown(self, text: str, why: str) -> None:
        self.scan(text)
        self.ledger.unknown(text, why)

    def scan(self, text: str, *, as_script: bool = False) -> None:
        """Walk the commands in text that bash may evaluate later, so that deny rules see them."""
        if as_script or "$(" in text or "`" in text:
            self.ledger.spend(len(text) // 16)
            with suppress(NotUnderstood):
                self.substitute(
                    parse(text) if as_script else CaseStatement(BashParser(text).text(), ()), State(self.state.cwd)
                )


# Variables that change what a command runs

COMMANDS = word_set("""
    PAGER EDITOR VISUAL BROWSER MANPAGER LESSOPEN LESSCLOSE PROMPT_COMMAND SSH_ASKPASS SUDO_ASKPASS SUDO_EDITOR
    GIT_PAGER GIT_EDITOR GIT_SEQUENCE_EDITOR GIT_SSH GIT_SSH_COMMAND GIT_ASKPASS GIT_EXTERNAL_DIFF GIT_PROXY_COMMAND
    GH_PAGER GH_EDITOR BAT_PAGER SYSTEMD_PAGER AWS_PAGER PSQL_PAGER RSYNC_RSH
""")
"""Variables whose value is run as a command line."""
HARMLESS_COMMANDS = frozenset({"", "cat", "true", "false", ":", "less", "more"})

HIJACKING = word_set("""
    PATH HOME SHELL CDPATH GLOBIGNORE EXECIGNORE SHELLOPTS BASHOPTS POSIXLY_CORRECT PS0 PS1 PS2 PS4 ZDOTDIR
    XDG_CONFIG_HOME GCONV_PATH LOCPATH GLIBC_TUNABLES TAR_OPTIONS TAPE GREP_OPTIONS RIPGREP_CONFIG_PATH LESS AWKPATH
    HISTFILE TEXTDOMAIN TEXTDOMAINDIR GIT_DIR GIT_WORK_TREE GIT_COMMON_DIR GIT_EXEC_PATH GIT_TEMPLATE_DIR
    GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_ALLOW_PROTOCOL GIT_PROTOCOL_FROM_USER
""")
"""Variables that change which program a name means, or what the shell or a read-only program does."""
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
"""Variables that point a known program at other code, settings or servers."""
SUSPECT = word_set("""
    *PATH *OPT *OPTS *OPTIONS *FLAGS *ARGS *CMD *COMMAND *CONFIG* *CONF *HOME *RC *RCFILE *SHELL *WRAPPER *PLUGIN*
    *PRELOAD *LIB *_BIN *EXEC* *RUNNER *LINKER *COMPILER *REGISTRY* *_MODULE *CERT* *ASKPASS *EDITOR *PAGER *TOOLCHAIN
    GIT_* AS FC RM INSTALL
""")
"""Variables whose names suggest that they do the same to an unknown program."""
SWITCHES = ("true", "false", "ignore", "error")
DATA = ("_DIR", "_FILE", "_URL", "_NAME", "MESSAGE", "_MSG", "_KEY", "_TOKEN", "PASSWORD", "SECRET", "HOST")
"""Endings of names whose values are not run."""
PLAIN_VALUE = r"[\w.,:+@%][\w.,:+@%=-]*|[a-z+0-9]+://[^\s;&|`$]*"
HARMLESS_OPTIONS = {
    "NODE_OPTIONS": r"--(?:max.old.space.size=\d+|no-warnings|enable-source-maps|experimental-vm-modules)",
    "RUSTFLAGS": r"-[ADW] ?[\w:-]++",
    "GOFLAGS": r"-(?:mod|count|tags)=[\w,]+",
    **dict.fromkeys(("JAVA_OPTS", "JAVA_TOOL_OPTIONS", "MAVEN_OPTS", "GRADLE_OPTS"), r"-X(?:mx|ms|ss)\d+[kmgKMG]?"),
}
"""Variables that hold options, and the options that run nothing."""

Risk = Literal["hijacks", "steers", "may steer"]


def risk_of(name: str, value: str) -> Risk | None:
    """How a variable bears on later commands.

    `hijacks` makes later commands unknown. With `steers`, an allow rule must spell out the assignment. Both apply
    without `export`, as the variable may be in the environment already. `may steer` counts only once exported.
    """
    if name in COMMANDS:
        return None if value in HARMLESS_COMMANDS else "hijacks"
    if name.startswith(("GIT_TRACE", "GIT_CONFIG_NOSYSTEM")) and numeric(value):
        return None
    if name in HIJACKING or name.startswith(HIJACKING_PREFIXES):
        return "hijacks"
    if name in HARMLESS_OPTIONS and re.fullmatch(rf"(?:\s*{HARMLESS_OPTIONS[name]})+", value):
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
