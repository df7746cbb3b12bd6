"""A confined command's environment: secrets are removed, and settings are added so that common tools still work."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache

from capgraph.core.encoding import decode
from capgraph.core.paths import within_any
from capgraph.core.secrets import is_secret
from capgraph.policy.protections import PIP_SETTINGS
from capgraph.policy.rules.domains import DomainMatcher
from capgraph.sandbox.layout import TEMP, Layout
from capgraph.sandbox.run.job import Job
from capgraph.system.reading import start_of

_CACHES = {
    "npm_config_cache": ".npm",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "GOCACHE": ".cache/go-build",
    "PRE_COMMIT_HOME": ".cache/pre-commit",
}
"""Caches that their programs must write, each with the variable that moves it and its usual place in the home."""
_NAMES_A_REGISTRY = ("INDEX", "REGISTRY", "FIND_LINKS", "GOPROXY", "MIRROR")
_LOGIN = r"(?<=://)[^/\s]*@"
_BUNDLER_SETTING = (
    r"BUNDLE_(?:PATH|BIN|CACHE_PATH|GEMFILE|WITH|WITHOUT|ONLY|SSL_CA_CERT): .*"
    r"|BUNDLE_LOCAL__\S+: \W?[/~].*"
    r"|\S+: \W?(?:true|false|\d{1,3}|\w+://.*|--.*)\W?"
)
"""A line of Bundler's settings that is no login. A login has any host's name as its key, so the rest is left out."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_MOST_SKIPPED = 100
_LARGEST_SETTINGS = 1 << 20

_LineTest = Callable[[str], bool]

_is_secret = lru_cache(1024)(is_secret)
"""Every command brings the same variables."""


def confined_environment(job: Job) -> dict[str, str]:
    plan, layout, session, boundary = job.plan, job.plan.layout, job.sandbox.session, job.sandbox.boundary
    kept, home = _without_secrets(job) | {"CAPGRAPH_SANDBOX": job.sandbox.backend.name}, boundary.workspace.home
    temp = session.temp if layout.shared_temp is None else TEMP
    kept |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temp)
    for name, usual in _CACHES.items():
        cache = kept.get(name) or os.path.join(home, usual)
        if layout.zone(os.path.realpath(cache)).access != "write":
            kept[name] = os.path.join(temp, usual)
    for name, path, is_kept in _registry_settings(kept, home, layout):
        kept.pop(name.lower(), None)  # npm would prefer that spelling
        kept[name] = os.path.join(temp, session.provide(name.lower(), _without_logins(path, is_kept)))
    if plan.git_ignores:
        count = int(kept["GIT_CONFIG_COUNT"]) if kept.get("GIT_CONFIG_COUNT", "").isdecimal() else 0
        kept[f"GIT_CONFIG_KEY_{count}"], kept["GIT_CONFIG_COUNT"] = "core.excludesFile", str(count + 1)
        kept[f"GIT_CONFIG_VALUE_{count}"] = os.path.join(temp, session.provide("gitignore", plan.git_ignores))
    return kept | _pytest_variables(job, kept.get("PYTEST_ADDOPTS", ""))


def _pytest_variables(job: Job, options: str) -> dict[str, str]:
    layout, session, boundary, added = job.plan.layout, job.sandbox.session, job.sandbox.boundary, {}
    if any(top.startswith(f"{TEMP}/pytest-of-") for top in layout.shared_temp or ()):
        # The project is in pytest's usual temp folder, which is therefore mounted read-only from the real /tmp.
        with suppress(FileExistsError):
            os.mkdir(os.path.join(session.temp, ".pytest"))
        added["PYTEST_DEBUG_TEMPROOT"] = f"{TEMP}/.pytest"
    # pytest gives up at a folder that it may not enter. Showing it as empty would make its files look deleted to git.
    closed = (zone.path for zone in layout.zones if zone.access == "none")
    if folders := [at for at in closed if within_any(at, boundary.working_dirs) and os.path.isdir(at)][:_MOST_SKIPPED]:
        skips = shlex.join(f"--ignore={folder}" for folder in folders)
        added["PYTEST_ADDOPTS"] = f"{skips} {options}".strip()
    return added


def proxy_variables(job: Job, address: tuple[str, int], password: str) -> dict[str, str]:
    """Loopback goes direct, unless only the proxy can take the command to a local server that a rule names."""
    backend, allowed = job.sandbox.backend, job.sandbox.boundary.allowed_domains
    is_named = any(host in DomainMatcher.of(rule).host for rule in allowed for host in _LOOPBACK)
    direct = "" if is_named and (backend.name == "seatbelt" or not backend.filters_sockets) else ",".join(_LOOPBACK)
    url = f"http://capgraph:{password}@{address[0]}:{address[1]}"
    values = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), url) | {"NO_PROXY": direct}
    return values | {name.lower(): value for name, value in values.items()} | {"NODE_USE_ENV_PROXY": "1"}


def _without_secrets(job: Job) -> dict[str, str]:
    settings, kept = job.sandbox.boundary.settings, {}
    for name, value in job.env.items():
        if any(fnmatchcase(name, glob) for glob in settings.hidden_env):
            continue
        is_passed = name in job.passed or any(fnmatchcase(name, glob) for glob in settings.pass_env)
        if is_passed or not _is_secret(name, value):
            kept[name] = value
        elif any(word in name.upper() for word in _NAMES_A_REGISTRY):
            # Without the address, a package manager would quietly install from the public registry.
            if not is_secret(name, address := re.sub(_LOGIN, "", value)):
                kept[name] = address
        elif name.startswith("GIT_CONFIG_VALUE_"):  # git stops if one of the numbered values is missing
            kept[name] = ""
    return kept


def _registry_settings(env: Mapping[str, str], home: str, layout: Layout) -> Iterator[tuple[str, str, _LineTest]]:
    """The hidden settings of the package managers that would go on without them, and use the public registry.

    Each comes with the variable that names a copy, and the test for the lines that the copy keeps.
    """
    npm = env.get("npm_config_userconfig") or env.get("NPM_CONFIG_USERCONFIG") or os.path.join(home, ".npmrc")
    if _is_hidden(npm, layout):
        yield "NPM_CONFIG_USERCONFIG", npm, _is_ini_setting
    pip = [path for name in PIP_SETTINGS if _is_hidden(path := os.path.join(home, name), layout)]
    if pip and not os.path.exists(env.get("PIP_CONFIG_FILE", "")):  # pip reads that file in place of the user's
        yield "PIP_CONFIG_FILE", pip[-1], _is_ini_setting
    bundler = env.get("BUNDLE_USER_CONFIG") or os.path.join(env.get("BUNDLE_USER_HOME") or f"{home}/.bundle", "config")
    if _is_hidden(bundler, layout):
        yield "BUNDLE_USER_CONFIG", bundler, _is_bundler_setting


def _is_hidden(path: str, layout: Layout) -> bool:
    return os.path.exists(path) and layout.zone(os.path.realpath(path)).access == "none"


def _without_logins(settings: str, is_kept: _LineTest) -> str:
    text = re.sub(_LOGIN, "", decode(start_of(settings, _LARGEST_SETTINGS) or b""))
    return "".join(f"{line}\n" for line in text.splitlines() if is_kept(line))


def _is_ini_setting(line: str) -> bool:
    key, _, value = map(str.strip, line.partition("="))
    return not (key.startswith(("//", "_", "#", ";")) or key in ("key", "otp") or is_secret(key, value or line))


def _is_bundler_setting(line: str) -> bool:
    return bool(re.fullmatch(_BUNDLER_SETTING, line)) and not is_secret("", line.partition(": ")[2])
