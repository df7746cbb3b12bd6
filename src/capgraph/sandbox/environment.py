"""The variables of a confined command: less the secrets, and plus what lets common programs work within the limits."""

import os
import shlex
from collections.abc import Mapping
from fnmatch import fnmatchcase

from capgraph.core.paths import within_any
from capgraph.sandbox.boundary import Boundary
from capgraph.sandbox.layout import Layout

_PROVIDERS = "ANTHROPIC OPENAI AZURE_OPENAI GEMINI GOOGLE MISTRAL GROQ DEEPSEEK XAI OPENROUTER TOGETHER COHERE CAPGRAPH"
_PROVIDER_KEYS = (
    *(f"{provider}_*{kind}" for provider in _PROVIDERS.split() for kind in ("KEY", "TOKEN")),
    *("ANTHROPIC_CUSTOM_HEADERS", "CLAUDE_CODE_OAUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK"),
)
_CACHES = {
    "npm_config_cache": ".npm",
    "PIP_CACHE_DIR": ".cache/pip",
    "UV_CACHE_DIR": ".cache/uv",
    "GOCACHE": ".cache/go-build",
}
"""Caches that their programs must write, each with the variable that moves it and its usual place in the home."""
_MOST_SKIPPED = 100


def confined_environment(env: Mapping[str, str], boundary: Boundary, layout: Layout, temp: str) -> dict[str, str]:
    hidden = (*_PROVIDER_KEYS, *boundary.settings.hidden_env)
    kept = {name: value for name, value in env.items() if not any(fnmatchcase(name, glob) for glob in hidden)}
    kept |= dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temp)
    for name, usual in _CACHES.items():
        cache = kept.get(name) or os.path.join(boundary.workspace.home, usual)
        if layout.zone(os.path.realpath(cache)).access != "write":
            kept[name] = os.path.join(temp, usual)
    # pytest gives up at a folder that it may not enter. Shown as empty, its files would look deleted to git.
    if folders := _hidden_folders(boundary, layout)[:_MOST_SKIPPED]:
        skips = shlex.join(f"--ignore={folder}" for folder in folders)
        kept["PYTEST_ADDOPTS"] = f"{skips} {kept.get('PYTEST_ADDOPTS', '')}".strip()
    return kept


def _hidden_folders(boundary: Boundary, layout: Layout) -> list[str]:
    hidden = (zone.path for zone in layout.zones if zone.access == "none")
    return [path for path in hidden if within_any(path, boundary.working) and os.path.isdir(path)]
