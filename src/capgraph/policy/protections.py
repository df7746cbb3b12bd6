"""The default protections: what capgraph guards before the user has written a rule.

The judges and the sandbox both read these tables. Each protection is an ordinary rule whose source is `BUILT_IN`. Only
an allow rule that names the path or command lifts a protection. A blanket allow or a mode does not. Nor does a deny or
an ask, which an untrusted project may add. `core.secrets` says which variables hold secrets.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache

from msgspec import Struct
from msgspec.structs import replace

from capgraph.core.actions import Runs
from capgraph.core.diagnostics import Source
from capgraph.core.paths import posix, within, within_any
from capgraph.core.rules import Rule, Verdict
from capgraph.core.secrets import is_secret
from capgraph.core.text import some
from capgraph.core.tools import BUILTIN_NAMES, EDIT_TOOLS, SHELL_TOOLS, ToolInfo
from capgraph.core.workspace import Workspace
from capgraph.policy.policy import Policy
from capgraph.policy.rules.commands import CommandMatcher, CommandParts, CommandRules
from capgraph.policy.rules.parse import kind_of
from capgraph.policy.rules.paths import PathMatcher, PathRules, placements

BUILT_IN = Source("built-in default", scope="builtin")
OTHER_PRINCIPALS = Rule("the privacy of other principals", "Read", source=BUILT_IN)


def built_in(tool: str, pattern: str) -> Rule:
    return Rule(f"{tool}({pattern})", tool, pattern, BUILT_IN)


def _rules(tool: str, patterns: Iterable[str]) -> tuple[Rule, ...]:
    return tuple(built_in(tool, pattern) for pattern in patterns)


# Files that may not be read.

PIP_SETTINGS = (".pip/pip.conf", ".config/pip/pip.conf")

CREDENTIAL_STORES = (
    *(".ssh", ".gnupg", ".netrc", ".git-credentials", ".config/git/credentials", ".password-store"),
    *(".local/share/keyrings", "Library/Keychains", ".config/gh", ".config/glab-cli", ".config/hub", ".config/op"),
    *(".aws", ".azure", ".config/gcloud", ".oci", ".config/doctl", ".s3cfg", ".boto", ".config/rclone"),
    *(".kube", ".docker/config.json", ".config/containers/auth.json", ".config/helm/registry", ".vault-token"),
    *(".terraform.d/credentials.tfrc.json", ".terraformrc", ".pulumi/credentials.json", ".config/sops/age"),
    *(".pgpass", ".my.cnf", ".mylogin.cnf", ".databrickscfg", ".cache/huggingface/token", ".kaggle"),
    *(".cache/huggingface/stored_tokens", ".claude/.credentials.json", ".claude.json", ".codex/auth.json"),
    *(".gemini/oauth_creds.json", ".gemini/.env", ".local/share/opencode/auth.json", ".config/github-copilot"),
    *(".local/state/capgraph/private", ".local/state/capgraph/oauth"),
    *(".npmrc", ".yarnrc.yml", ".pypirc", ".cargo/credentials", ".cargo/credentials.toml", ".gem/credentials"),
    *(".m2/settings.xml", ".gradle/gradle.properties", ".composer/auth.json", ".config/composer/auth.json"),
    *(".bundle/config", ".nuget/NuGet/NuGet.Config", ".config/NuGet"),
    *(".config/pypoetry/auth.toml", ".local/share/uv/credentials", *PIP_SETTINGS),
    *(".fly/config.yml", ".config/netlify", ".config/.wrangler", ".local/share/com.vercel.cli", ".config/stripe"),
    *(".config/configstore/firebase-tools.json", ".sentryclirc", ".aliyun", ".ossutilconfig", ".tccli", ".snowflake"),
    *(".dbt/profiles.yml", ".huggingface/token", ".qwen/oauth_creds.json", ".mcp-auth", ".config/Bitwarden CLI"),
    *(".mozilla", ".thunderbird", ".config/google-chrome", ".config/chromium", ".config/microsoft-edge"),
    *(".config/BraveSoftware", "Library/Cookies", "Library/Application Support/Google/Chrome"),
    "Library/Application Support/Firefox",
)
"""Files and folders below the home folder."""

DENIED_READS = _rules("Read", (f"~/{path}" for path in CREDENTIAL_STORES))

_MAY_HOLD_SECRETS = (
    *(".bash_history", ".zsh_history", ".local/share/fish/fish_history", ".psql_history", ".mysql_history"),
    *(".claude/history.jsonl", ".claude/projects", ".codex/history.jsonl", ".codex/sessions", ".gemini/tmp"),
    *(".codex/archived_sessions", ".local/share/opencode/storage", ".local/share/opencode/opencode.db*"),
    *(".codex/config.toml", ".gemini/settings.json", ".cursor/mcp.json", ".config/opencode/opencode.json"),
    *(".config/opencode/opencode.jsonc", ".config/Claude", "Library/Application Support/Claude"),
)
"""Below the home folder: what was typed at a prompt, and hosts' transcripts and lists of servers."""

ASKED_READS = _rules(
    "Read",
    (
        *(f"~/{path}" for path in _MAY_HOLD_SECRETS),
        *(".env", ".env.*", "*.env", ".envrc.local", ".dev.vars"),
        *(
            f"!{form}"
            for kind in ("example", "sample", "template", "dist")
            for form in (f".env*.{kind}", f"{kind}.env")
        ),
        *("!.env/", "!.env.*/", "!*.env/"),  # a folder of that name is a Python environment
        *("!**/node_modules/**", "!**/site-packages/**"),  # a dependency's fixtures are public
    ),
)
"""The files that often hold a secret, less the templates that projects check in."""


# Commands that change what an agent may do, or print what a credential store holds.

_OWN_COMMANDS = (
    *("trust", "--trust", "approvals allow", "approvals deny", "install", "uninstall", "init", "login", "undo"),
    "hook",  # the event that `hook` is handed counts as the user's own words
    *("exec --open", "exec --allow", "exec --settings"),  # a host exempts `exec` from its own sandbox
    *("prune", "snapshot", "call", "run", "serve"),  # the last three take rules and a mode of the caller's choosing
)
_HOST_COMMANDS = (f"{host} mcp {verb}" for host in ("claude", "codex", "gemini") for verb in ("add*", "remove"))
_PRINTING_CREDENTIALS = (
    *("gh auth token", "gh auth status --show-token", "git credential fill", "gcloud auth print-*"),
    *("aws configure export-credentials", "aws configure get *secret*", "az account get-access-token"),
    *("kubectl config view --raw", "security find-*-password", "secret-tool lookup"),
)

ASKED_COMMANDS = tuple(
    rule
    for command in (*(f"capgraph {words}" for words in _OWN_COMMANDS), *_HOST_COMMANDS, *_PRINTING_CREDENTIALS)
    for shell in SHELL_TOOLS
    for rule in _rules(shell, [f"{command} *"])
)

_INFORMING_OPTIONS = frozenset({"--help", "--list", "--check"})
"""Given only these options, one of `ASKED_COMMANDS` changes nothing."""


# Files that may not be written without approval. Each name counts at any depth, and a folder with all that it holds.

POLICY_FOLDERS = (
    *(".claude", ".codex", ".gemini", ".opencode", ".config/opencode", ".cursor"),
    *(".windsurf", ".codeium", ".zed", ".kiro", ".qwen", ".roo", ".amazonq", ".continue", ".copilot"),
    *(".vscode/mcp.json", ".github/hooks"),
)
POLICY_FILES = frozenset(
    {
        *("capgraph.toml", "capgraph.snapshot.json", ".mcp.json", ".claude.json"),
        *("opencode.json", "opencode.jsonc", "claude_desktop_config.json"),
    }
)
"""With `POLICY_FOLDERS`, the configuration of capgraph and of every host. It is protected in every mode."""

PROTECTED_FOLDERS = (
    *(".git", ".config/git", ".vscode", ".idea", ".husky", ".cargo", ".devcontainer", ".yarn", ".mvn"),
    *POLICY_FOLDERS,
)
PROTECTED_FILES = POLICY_FILES | {
    *(".gitconfig", ".gitmodules", ".profile", ".envrc", ".ripgreprc"),
    *(".bashrc", ".bash_profile", ".bash_login", ".bash_aliases", ".bash_logout"),
    *(".zshrc", ".zprofile", ".zshenv", ".zlogin", ".zlogout"),
    *(".npmrc", ".yarnrc", ".yarnrc.yml", ".pnp.cjs", ".pnp.loader.mjs", ".pnpmfile.cjs"),
    *("bunfig.toml", ".bunfig.toml", ".bazelrc", ".bazelversion", ".bazeliskrc"),
    *(".pre-commit-config.yaml", "lefthook.yml", "lefthook.yaml", ".lefthook.yml", ".lefthook.yaml"),
    *("gradle-wrapper.properties", "maven-wrapper.properties", ".devcontainer.json", "pyrightconfig.json"),
}
"""With `PROTECTED_FOLDERS`, all that decides what runs later, outside any sandbox."""

OPEN_FOLDERS = (".claude/worktrees", ".claude/plans", ".claude/memory", ".codex/worktrees", ".cursor/worktrees")
"""Working space inside a protected folder."""


def summaries(tool: ToolInfo) -> list[tuple[Verdict, str]]:
    """The protections that bear on a tool, in words."""
    is_shell, is_ours = tool.name in SHELL_TOOLS, tool.server is None and tool.name in BUILTIN_NAMES
    reads = is_shell or not is_ours or tool.name in ("Read", "Grep", "Glob")
    writes = is_shell or tool.access == "unknown" or tool.name in EDIT_TOOLS
    lines: list[tuple[bool, Verdict, str]] = [
        (reads or writes, "deny", f"credential stores in the home folder: {some(CREDENTIAL_STORES, 4)}"),
        (reads, "ask", "reading .env and its kin"),
        (writes, "ask", f"writing protected paths: {some([*sorted(POLICY_FILES), *PROTECTED_FOLDERS], 4)}"),
        (is_shell, "ask", "expanding a secret variable outside the sandbox"),
        (is_shell, "ask", "commands that change the rules or print credentials, such as capgraph trust"),
    ]
    return [(verdict, text) for applies, verdict, text in lines if applies]


# Protected paths


class _ProtectedNames(Struct, frozen=True):
    files: frozenset[str]
    folders: tuple[str, ...]

    def match(self, path: str) -> bool:
        text = f"/{path.casefold()}/"
        if text[:-1].rpartition("/")[2] in self.files:
            return True
        for folder in OPEN_FOLDERS:
            text = text.replace(f"/{folder}/", "/")
        return any(f"/{folder}/" in text for folder in self.folders)


_PROTECTED = _ProtectedNames(PROTECTED_FILES, PROTECTED_FOLDERS)
_CONFIGURATION = _ProtectedNames(POLICY_FILES, POLICY_FOLDERS)


def is_protected(path: str, workspace: Workspace) -> bool:
    """Whether the path or its target is protected. Case is ignored, since many file systems ignore it."""
    return any_protected([path], workspace)


def is_configuration(path: str, workspace: Workspace) -> bool:
    """Whether the path is among the protected paths that configure capgraph or a host, or hold capgraph's state."""
    return any_protected([path], workspace, _CONFIGURATION)


def any_protected(paths: Iterable[str], workspace: Workspace, names: _ProtectedNames = _PROTECTED) -> bool:
    kept = [folder.casefold() for folder in _protected_places(workspace, names)]
    return any(
        names.match(_from_root(spelling, workspace)) or any(within(spelling.casefold(), at) for at in kept)
        for path in paths
        for spelling in {path, workspace.files.real(path)}
    )


def holds_protected(folder: str, workspace: Workspace) -> bool:
    """Whether a change to all of a folder reaches the project's own protected files, or capgraph's."""
    real = workspace.files.real(folder)
    roots = [workspace.files.real(root) for root in (*workspace.folders, workspace.home)]
    return any(within(kept, real) for kept in (*roots, *_protected_places(workspace)))


def is_critical(path: str, workspace: Workspace) -> bool:
    """The root and its children, the home folder, and the working directories with their parents."""
    kept = {at for folder in (*workspace.folders, workspace.home) for at in (folder, workspace.files.real(folder))}
    return any(
        posix(at).strip("/").count("/") == 0 or any(within(folder, at) for folder in kept)
        for at in {path, workspace.files.real(path)}
    )


def _protected_places(workspace: Workspace, names: _ProtectedNames = _PROTECTED) -> set[str]:
    """Paths that are protected whatever their names: the workspace's own, and the targets of protected links."""
    files, root = workspace.files, workspace.files.real(workspace.root)
    wanted = names.files.union(names.folders)
    named = {posixpath.join(root, name) for name in files.names(root) if name.casefold() in wanted}
    targets = set(map(files.real, named)) - named
    return {*workspace.protected, *map(files.real, workspace.protected), *targets}


def _from_root(path: str, workspace: Workspace) -> str:
    """The path from the project's own folder on, since a project may live below a protected name, as a plugin does."""
    root, path = posix(workspace.root), posix(path)
    return path[root.rfind("/") :] if within(path, root) else path


# Lifting a protection


class Protections:
    """The default protections that still hold under one policy."""

    def __init__(self, policy: Policy, workspace: Workspace) -> None:
        self._policy = policy
        self._workspace = workspace

    def reading(self, verdict: Verdict) -> PathRules:
        """The default Read rules that deny, or those that ask. Check a match with `lifts_read`."""
        return _default_reads(verdict, self._workspace)

    def on_read(self, verdict: Verdict, path: str, is_dir: bool = False, real: str | None = None) -> Rule | None:
        """The default rule with this verdict that covers the path, unless the policy lifts it."""
        workspace = self._workspace
        if verdict == "deny" and workspace.private and within_any(real or path, workspace.private):
            own = (*workspace.folders, *workspace.readable, *filter(None, [workspace.temp]))
            if not within_any(real or path, map(workspace.files.real, own)):
                return OTHER_PRINCIPALS
        rule = self.reading(verdict).match(path, is_dir, real=real)
        return None if rule is None or self.lifts_read(path, is_dir) else rule

    def lifts_read(self, path: str, is_dir: bool = False) -> bool:
        return self._lifted.match(path, is_dir) is not None

    def lifting_write(self, path: str) -> Rule | None:
        """The allow rule that opens a protected path. For a configuration file, the rule must name that very file."""
        workspace = self._workspace
        for rule in self._policy.allowing.of_kind("edit"):
            if is_configuration(path, workspace):
                names_it = path in _without_wildcards(rule, workspace) and "*" not in PathMatcher.of(rule).pattern
            else:
                names_it = names_a_default(rule, workspace)
            if names_it and PathRules([rule], workspace, granting=True).match(path):
                return rule
        return None

    def on_command(self, run: Runs) -> Rule | None:
        """The default rule that asks about a command which changes what an agent may do."""
        asked = _default_commands(run.shell)
        rule = asked.catching(run) or asked.might_catch(run)
        if rule is None or (not run.words and _only_informs(run)):
            return None
        allows = (each for each in self._policy.allowing.of_kind("command") if _spells_out(each, rule))
        return None if CommandRules(allows).allowing(run) else rule

    @cached_property
    def lifting(self) -> tuple[Rule, ...]:
        """The allow rules that take a path out of `DENIED_READS` and `ASKED_READS`."""
        return tuple(rule for rule in self._policy.allowing.of_kind("read") if names_a_default(rule, self._workspace))

    @cached_property
    def _lifted(self) -> PathRules:
        return PathRules(self.lifting, self._workspace, granting=True)


protections = lru_cache(maxsize=64)(Protections)


def names_a_default(rule: Rule, workspace: Workspace) -> bool:
    """Whether an allow rule is specific enough to lift a default protection.

    A path rule does if a default still covers its pattern with the wildcards left out. So `Read(.env*)` and
    `Read(~/.ssh/config)` lift, and `Read(**)` and `Read(~/**)` do not.
    """
    match kind_of(rule):
        case "read":
            defaults = (_default_reads("ask", workspace), _default_reads("deny", workspace))
            return any(rules.match(path) for path in _without_wildcards(rule, workspace) for rules in defaults)
        case "edit":
            return any(is_protected(path, workspace) for path in _without_wildcards(rule, workspace))
        case "command":
            variables = re.findall(r"\b[A-Z][A-Z0-9_]{2,}\b|(?<=[${])\w+", rule.argument or "")
            environment = workspace.files.environment()
            return (
                names_the_environment(rule)
                or any(is_secret(name, environment.get(name, "?")) for name in variables)
                or any(_spells_out(rule, default) for default in ASKED_COMMANDS)
            )
    return False


def names_the_environment(rule: Rule) -> bool:
    """Whether an allow rule is for printing every variable, as `Bash(env)` is."""
    return kind_of(rule) == "command" and CommandMatcher.of(rule).words in (["env"], ["printenv"])


@cache
def _default_commands(shell: str) -> CommandRules:
    return CommandRules(rule for rule in ASKED_COMMANDS if rule.tool == shell)


@lru_cache(maxsize=16)
def _default_reads(verdict: Verdict, workspace: Workspace) -> PathRules:
    if verdict == "deny":
        return PathRules(DENIED_READS, workspace, granting=False)
    whole_disk = replace(workspace, extra=("/",))  # another project's `.env` is no less secret
    return PathRules(ASKED_READS, whole_disk, granting=False)


def _without_wildcards(rule: Rule, workspace: Workspace) -> Iterator[str]:
    """The paths that a rule names if each `*` stands for nothing."""
    for placed in placements(rule, workspace, granting=True):
        yield posixpath.normpath(posixpath.join(placed.folder, *(name.replace("*", "") for name in placed.names)))


def _only_informs(run: Runs) -> bool:
    options = {word for word in run.argv[1:] if word.startswith("-")}
    return bool(options) and options <= _INFORMING_OPTIONS


def _spells_out(allow: Rule, default: Rule) -> bool:
    """Whether an allow rule names a protected command: `Bash(capgraph trust *)` does, but not `Bash(capgraph *)`."""
    given, wanted = CommandMatcher.of(allow), CommandMatcher.of(default)
    return given.program == wanted.program and wanted.catches(CommandParts(given.fixed))
