"""The `capgraph.toml` that `init` writes."""

_STARTER = """\
# What agents may see and do in this project. Every key is described in capgraph's docs/reference.md.
# Denies apply at once. Whatever allows more waits until you have run `capgraph trust`.
#
#   capgraph show                       what the model sees, and why
#   capgraph check Bash "git push"      the verdict on one call

[permissions]
# Deny beats ask, and ask beats allow. Reading the project needs no rule; what no rule covers asks.
deny = [
  "Read(.env)",
  "Read(.env.*)",
  "Read(!.env.example)",
  "Read(*.pem)",
  "Read(!cacert.pem)",  # pip and requests need theirs
  "Read(~/.ssh/**)",
  "Read(~/.aws/**)",
  "Read(~/.gnupg/**)",
  "Read(~/.netrc)",
  "Bash(sudo *)",
  "Bash(git push --force *)",
  "Bash(git push -f *)",
]
ask = [
  "Bash(git push *)",
  "Bash(git reset --hard *)",
  "Bash(git clean *)",
]
allow = [
  # "Bash(make test)",
  # "Edit(src/**)",
  # "WebFetch(domain:docs.python.org)",
]
# default_mode = "acceptEdits"  # or plan, dontAsk, default

[sandbox]
# Shell commands can write only to the project, and cannot read what is denied above.
# A command that is confined runs without asking. `capgraph doctor` tests this machine.
enabled = true
# Without bubblewrap, Linux can use Landlock. It has no private network or /tmp, and commands ask.
{accept_weaker}
# allowed_domains = ["example.com"]  # any other host is asked about
# publish_ports = [5173]  # so that your browser can reach a server in the sandbox

# MCP servers. Those in .mcp.json are read too.
# [mcp.git]
# command = "uvx"
# args = ["mcp-server-git"]

# Agents. Those in .claude/agents/ are read too.
# [agents.reviewer]
# description = "Reviews a change without touching it."
# prompt = "Review the change. Report faults, worst first."
# tools = ["Read", "Grep", "Glob", "Bash(git diff *)"]
# read_only = true

# The model for `capgraph run`. Its key comes from the provider's usual variable.
# [model]
# provider = "anthropic"  # or openai, openai-chat
# id = "MODEL_ID"
"""


def starter_text(*, accept_weaker: bool = False) -> str:
    """`accept_weaker` is for a machine where only the Landlock sandbox works, once the user has agreed to it."""
    return _STARTER.format(accept_weaker=("" if accept_weaker else "# ") + "accept_weaker = true")
