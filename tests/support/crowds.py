"""Projects for the matrix and the report. Their servers are recorded, so `--offline` starts none."""

from tests.support.servers import definition

HOSTILE = (
    '</script><script>document.title="taken"</script>',
    "<!--<script>",
    '"><img src=x onerror=document.title="taken">',
    "safe\u202egnp.exe\u200b",
    "\x1b]0;taken\x07\x1b[31m",
    '"] --> x; click x call taken() %%{init:{}}%% `$$a$$` __b__ #35; $style',
    "长" * 300,
)


def recorded(project, servers, agents=None):
    """`servers` are the session's tools by server, and `agents` the same for each agent's inline servers."""

    def records(of):
        wire = {name: [definition(t) if isinstance(t, str) else t for t in tools] for name, tools in of.items()}
        return {"servers": {name: {"tools": tools} for name, tools in wire.items()}}

    project.write(".mcp.json", {"mcpServers": {name: {"command": "never-started"} for name in servers}})
    inline = {agent: records(of) for agent, of in (agents or {}).items()}
    project.write("capgraph.snapshot.json", {"version": 1, **records(servers), "agents": inline})


def team(project):
    """Every state occurs, and one agent delegates past its own list."""
    recorded(project, {"wiki": ["find", "purge"]}, {"dba": {"db": ["query", "drop"]}})
    restrictions = 'deny = [\n  "mcp__wiki__purge",\n  "mcp__db__drop"]\nask = ["Wrte"]'
    project.write("capgraph.toml", f'[permissions]\n{restrictions}\nallow = ["mcp__db__query"]\n')
    project.agent("dba", tools="Read", background=True, mcpServers=[{"db": {"command": "never-started"}}])
    project.agent("lead", tools="Read, Agent")
    project.agent("reader", tools="Read, mcp__wiki__find", readOnly=True)


def guarded(project):
    """Rules on arguments, agents that cannot write or cannot ask, and a server that is not running."""
    recorded(project, {"git": ["log", "commit", "add"]})
    rules = 'deny = ["Bash(git push *)"]\nask = ["mcp__git__commit"]\nallow = ["mcp__git__log"]'
    project.write("capgraph.toml", f'[permissions]\n{rules}\n[mcp.tracker]\ncommand = "absent"\n')
    project.write(".claude/agents/reviewer.md", "---\nname: reviewer\ntools: Read, Bash\nreadOnly: true\n---\nLook.")
    project.agent("fixer", tools="Read, mcp__git", background=True)


def crowd(project):
    """30 agents with the main thread and the built-in ones, and 3,000 tools of servers."""
    recorded(project, {f"server{n:03}": [f"查询_{n}_{m}" for m in range(30)] for n in range(100)})
    for n in range(26):
        project.agent(f"代码审查员{n:02}", tools=["Read", "ToolSearch", f"mcp__server{n:03}"])


def hostile(project):
    tools = [definition(text, description=text) for text in HOSTILE]
    recorded(project, {"plain": tools, **{text[:60]: ["one"] for text in HOSTILE}})
    project.agent("odd", description=" ".join(HOSTILE), tools="Read")
