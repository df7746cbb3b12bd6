"""`capgraph doctor`."""

import os
import shlex
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

import click
from msgspec import Struct
from msgspec.structs import replace
from rich.console import RenderableType
from rich.text import Text

from capgraph.agents.servers import Servers
from capgraph.agents.setup import Setup
from capgraph.cli.event_loop import run_async
from capgraph.cli.inspection import showing_progress
from capgraph.cli.options import Options
from capgraph.cli.output import FAILED, display, print_json, sanitize
from capgraph.cli.parameters import json_option, with_agent_options
from capgraph.cli.terminal.paint import hanging
from capgraph.config.load import Config
from capgraph.core.diagnostics import Level
from capgraph.core.text import counted
from capgraph.core.tools import ServerStatus
from capgraph.executor.prepare import check
from capgraph.hosts.install import Installer
from capgraph.providers.environment import key_variable, with_environment
from capgraph.sandbox.probe import probe
from capgraph.system.folders import can_create, project_folder
from capgraph.wire.models import resolve_model

_MARKS = {"ok": ("✓", "green"), "note": ("·", "cyan"), "warning": ("!", "yellow"), "error": ("✗", "red")}
_STDERR_LINES = 10
_EVERY_COMMIT = ("log", "--all", "--format=", "--name-only", "--no-renames", "--relative")


class Finding(Struct, frozen=True):
    area: str
    level: Level | Literal["ok"]
    message: str
    remedy: str | None = None


@click.command()
@json_option
@with_agent_options
def doctor(options: Options, as_json: bool) -> None:
    """Read the configuration, start each server, check each host's wiring, and try to break the sandbox.

    Exits 1 if something that the configuration asks for does not work.
    """
    config = options.config(sound=False)
    findings = [*_configuration(config)]
    if all(finding.level != "error" for finding in findings):  # nothing is started on a broken policy
        findings += run_async(_servers(options, config))
    findings += [*_committed_secrets(config), *_hosts(config), *_sandbox(config), *_model(config), *_machine(config)]
    if as_json:
        print_json({"findings": findings})
    else:
        display(_page(findings))
    sys.exit(FAILED if any(finding.level == "error" for finding in findings) else 0)


def _configuration(config: Config) -> Iterator[Finding]:
    policy = config.policy
    rules = f"{len(policy.allow)} allow, {len(policy.ask)} ask and {len(policy.deny)} deny rules"
    agents, hooks = counted(len(config.agents), "agent"), counted(len(config.hooks), "hook")
    yield Finding("config", "ok", f"{rules}, {agents}, {hooks}")
    for found in config.diagnostics:
        where = f"{found.source}: " if found.source else ""
        yield Finding("config", found.level, where + found.message, found.remedy)


async def _servers(options: Options, config: Config) -> list[Finding]:
    setup = options.setup(config)
    chosen = setup.definition(options.agent)
    async with Servers(setup, offline=options.offline) as servers:
        with showing_progress(servers):
            setup = await servers.listed([chosen])
        graph = setup.graph(options.context(setup))
        offered = Counter(node.tool.server for node in graph.nodes if node.tool)
        pools = servers.pool, *servers.inline.values()
        stderr = {each.name: pool.output(each.name) for pool in pools for each in pool.catalogue.servers}
        findings = [_server(each, offered[each.name], stderr[each.name]) for each in graph.servers]
    noticed = (found for found in setup.diagnostics if found not in config.diagnostics)
    return findings + [Finding("servers", found.level, found.message, found.remedy) for found in noticed]


def _server(server: ServerStatus, tools: int, stderr: str) -> Finding:
    if server.state == "connected":
        state = "recorded" if server.recorded else "connected"
        return Finding("servers", "ok", f"{server.name}: {state}, {counted(tools, 'tool')}")
    more = [line for line in stderr.splitlines()[-_STDERR_LINES:] if line not in (server.detail or "")]
    message = "\n".join([f"{server.name}: {server.state}: {server.detail}", *more])
    return Finding("servers", "error" if server.state == "failed" else "warning", message, server.remedy)


def _committed_secrets(config: Config) -> Iterator[Finding]:
    """Warn of denied files that are in git's history, where any program that reads `.git` can still find them."""
    root, setup = config.workspace.root, Setup.of(replace(config, sandbox=replace(config.sandbox, enabled=False)))
    view = setup.view(setup.main())
    names = config.workspace.files.git_names(root, _EVERY_COMMIT) if config.policy.deny else ()
    for name in dict.fromkeys((*(names or ()), *(config.workspace.files.git_names(root, ("ls-files",)) or ()))):
        decision = check(view, "Read", os.path.join(root, name))
        if decision.verdict == "deny" and (rule := decision.deciding[0].rule) and rule.argument:
            remedy = f"`git rm --cached {shlex.quote(name)}`, and replace any secret in it, since history keeps it"
            yield Finding("git", "warning", f"{name} is denied by {rule}, but git holds it", remedy)


def _hosts(config: Config) -> Iterator[Finding]:
    for host, faults in Installer(config.workspace.root).check(config):
        if all(fault.level == "note" for fault in faults):
            yield Finding("hosts", "ok", f"{host.title}: wired")
        for fault in faults:
            where = f" ({fault.source})" if fault.source else ""
            yield Finding("hosts", fault.level, f"{host.title}: {fault.message}{where}", fault.remedy)


def _sandbox(config: Config) -> Iterator[Finding]:
    report, on = probe(config.sandbox, config.workspace, config.policy), config.sandbox.enabled
    backend = f"backend: {report.backend or 'none'}"
    failure: Level = "error" if on and not report.usable else "warning"
    if not on:
        yield Finding("sandbox", "note", f"off; {backend}", "set enabled = true under [sandbox]")
    elif report.usable:
        yield Finding("sandbox", "ok", f"on; {backend}")
    else:
        yield Finding("sandbox", "error", f"on, but it cannot be used, so every shell command is refused; {backend}")
    for probed in report.checks:
        if probed.holds:
            yield Finding("sandbox", "ok", probed.guarantee)
        else:
            yield Finding("sandbox", failure, f"Not so: {probed.guarantee} ({probed.problem})", probed.remedy)


def _model(config: Config) -> Iterator[Finding]:
    settings = with_environment(config.model)
    if not settings.id:
        yield Finding("model", "note", "none is set; only `run` needs one", "pass --model, or set id under [model]")
        return
    model = resolve_model(settings, config.search)
    yield Finding("model", "ok", f"{model.id} through {model.format}; deferral: {model.abilities.deferral}")
    variable = key_variable(model.format, settings)
    if variable and not settings.base_url and not os.environ.get(variable):
        yield Finding("model", "warning", f"{variable} is not set", f"export {variable}, or set base_url under [model]")


def _machine(config: Config) -> Iterator[Finding]:
    folder = project_folder(config.workspace.root)
    if can_create(folder):
        yield Finding("machine", "ok", f"trust, transcripts and the audit log go to {folder}")
    else:
        message = f"trust, transcripts and the audit log cannot be written to {folder}"
        yield Finding("machine", "error", message, "set XDG_STATE_HOME to a folder that you can write to")
    if not shutil.which("rg"):
        yield Finding("machine", "note", "Grep is slower without ripgrep", "install ripgrep")


def _page(findings: list[Finding]) -> Iterator[RenderableType]:
    for area, group in groupby(findings, lambda finding: finding.area):
        yield Text(area, "bold")
        for finding in group:
            mark, colour = _MARKS[finding.level]
            remedy = f"\n→ {sanitize(finding.remedy)}" if finding.remedy else ""
            yield hanging(Text(f"  {mark}", colour), Text.assemble(sanitize(finding.message), (remedy, "dim")))
