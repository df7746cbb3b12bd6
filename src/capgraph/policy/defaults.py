"""The table of default protections: what capgraph guards before the user has written a rule.

The judge and the sandbox both read this table. Each protection is an ordinary rule whose source is `BUILT_IN`. The user
lifts one by naming the thing (see `lifting`), never by a blanket allow or a mode. `core.secrets` says which variables
hold secrets.
"""

from collections.abc import Iterable

from capgraph.core.diagnostics import Source
from capgraph.core.rules import Rule, Verdict
from capgraph.core.text import some
from capgraph.core.tools import BUILTIN_NAMES, EDIT_TOOLS, SHELL_TOOLS, ToolInfo

BUILT_IN = Source("built-in default", scope="builtin")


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
"""Those, and `.env` and its kin, less the templates that projects check in."""


# Commands that change what an agent may do, or print what a credential store holds.

_OWN_COMMANDS = (
    *("trust", "--trust", "approvals allow", "approvals deny", "install", "uninstall", "init", "login", "undo"),
    "hook",  # an event that it is handed counts as the user's own words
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

INFORMING_OPTIONS = frozenset({"--help", "--list", "--check"})
"""With one of these as its only option, such a command changes nothing."""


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
