"""What the command of a hook or a server would run: which of a project's files, or capgraph itself.

Trust hashes the scripts. Even a hook or server that the user defined waits for trust if it would use project files.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from capgraph.core.paths import within
from capgraph.system.programs import SCRIPT_SUFFIXES

_ROOT_VARIABLE = r"""["']?(?:\$\{?(?:CLAUDE_PROJECT_DIR|CAPGRAPH_PROJECT_DIR|workspaceFolder|PWD)\}?|\$\(pwd\))["']?"""
_SHELL_WORD = r"""(?:"[^"]*"|'[^']*'|\$\(pwd\)|[^\s;&|()<>`"'])+"""
_PYTHON = r"python[\d.]*"
_INTERPRETER = rf"{_PYTHON}|(?:ba|z|da|k|fi)?sh|source|exec|node|tsx|bun|deno|ruby|perl|php|pwsh|java|dotnet"
_NPM = (".npmrc", "node_modules/.bin/{word}", "node_modules/{word}")
_MANIFESTS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("npx", "bunx", "pnpx"), _NPM),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), (*_NPM, "package.json")),
    **dict.fromkeys(("uv", "poetry", "pdm", "hatch"), ("pyproject.toml", "uv.toml", ".venv")),
    "node": ("node_modules/{word}",),
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile"),
    "deno": ("deno.json", "deno.jsonc"),
    "cargo": ("Cargo.toml",),
    "go": ("go.mod",),
    "bundle": ("Gemfile",),
    "pytest": ("conftest.py", "tests"),
    "pre-commit": (".pre-commit-config.yaml",),
}
"""For each program, the files in the working directory that supply code, or say where to fetch it.

`{word}` stands for each argument.
"""


def is_own_hook(command: str) -> bool:
    """Whether a shell command is `capgraph hook` and nothing more."""
    command = command.strip().removesuffix("|| exit 2")
    # Shell syntax could run something else, and `--deny` or `--settings` adds rules.
    if "capgraph" not in command or re.search(r"[;&|<>`\n]|\$\(|--deny|--settings", command):
        return False
    return _own_subcommand(shell_words(command))[0] == "hook"


def repeats_policy(command: str) -> bool:
    """Whether a hook would only apply this policy again: it is `capgraph hook`, with no rules or files of its own."""
    return is_own_hook(command) and not re.search(r"\s-(?!-host\b|m\s)", command)


def is_own_gateway(argv: Sequence[str], root: str) -> bool:
    """Whether a server is `capgraph serve` for this same project, which would duplicate every other server."""
    subcommand, folder = _own_subcommand(argv)
    folder = re.sub(_ROOT_VARIABLE, ".", folder)
    return subcommand == "serve" and os.path.realpath(os.path.join(root, folder)) == root


def _own_subcommand(argv: Sequence[str]) -> tuple[str | None, str]:
    """The subcommand of a capgraph command line, and its `-C`."""
    match [os.path.basename(argv[0]).removesuffix(".exe") if argv else "", *argv[1:]]:
        case ["capgraph", *rest] | [_, "-m", "capgraph", *rest]:
            folder, rest = (rest[1], rest[2:]) if rest[:1] == ["-C"] and rest[1:] else ("", rest)
            return next(iter(rest), None), folder
    return None, ""


def scripts_of(root: str, words: Sequence[str], cwd: str = "") -> list[str]:
    """The project's files that a command would run as scripts, relative to the root. They need not exist.

    `words` is an argument list, any word of which may itself be a shell command.
    """
    return list(dict.fromkeys([*explicit_scripts(root, words, cwd), *_inside(root, cwd, _implied_scripts(words))]))


def explicit_scripts(root: str, words: Sequence[str], cwd: str) -> Iterator[str]:
    """The scripts that a command starts by their path, or that have a script's suffix."""
    line = " ".join(words)
    starts = {word for word in (*words[:1], *re.findall(r"(?:^|[;&|(])\s*([^\s;&|()]+)", line)) if "/" in word}
    every = (*words, *re.split(r"[\s;&|()=]+", line))
    return _inside(
        root, cwd, [word for word in every if word in starts or word.rstrip("\"'").endswith(SCRIPT_SUFFIXES)]
    )


def _implied_scripts(words: Sequence[str]) -> Iterator[str]:
    """The scripts that a command names in quotes, sources, or hands to an interpreter."""
    line = " ".join(words)
    split = _all_words(line)
    yield from (word for at, word in enumerate(split) if word.endswith(SCRIPT_SUFFIXES) or (not at and "/" in word))
    yield from re.findall(r"(?:^|[;&|(])\s*\.\s+([^\s;&|()]+)", line)
    for before, word in pairwise(word for word in split if word == "-m" or not word.startswith("-")):
        if before == "-m":
            yield from (word.replace(".", "/") + suffix for suffix in (".py", "/__main__.py"))
        elif re.fullmatch(_INTERPRETER, os.path.basename(before)) and word != "-m":
            yield word


def files_reached(root: str, words: Sequence[str], cwd: str, env: Mapping[str, str], *more: str) -> list[str]:
    """Every existing file of the project that could decide what a command runs. `env` is what its entry sets."""
    split = _all_words(" ".join(words))
    names = [*more, *_by_convention(split, os.path.join(root, cwd))]
    for name, value in {"PATH": os.environ.get("PATH", ""), **env}.items():
        if name == "PATH":
            folders = (folder for folder in value.split(os.pathsep) if name in env or not os.path.isabs(folder))
            names += (os.path.join(folder, word) for folder in folders for word in split[:1])
        elif name in ("PYTHONPATH", "NODE_PATH"):
            names += value.split(os.pathsep)
        else:
            names += (word for word in re.split(r"[\s=]", value) if word.endswith(SCRIPT_SUFFIXES))
    found = dict.fromkeys([*scripts_of(root, words, cwd), *_inside(root, cwd, names)])
    return [name for name in found if os.path.lexists(os.path.join(root, name))]


def _by_convention(words: list[str], cwd: str) -> Iterator[str]:
    programs = [os.path.basename(word) for word in words]
    for manifest in (name for program in programs for name in _MANIFESTS.get(program, ())):
        yield from (manifest.format(word=re.sub(r"(?<=.)@.*", "", word)) for word in words if word.strip("./"))
    if any(re.fullmatch(_PYTHON, program) for program in programs) and {"-c", "-m", "-"} & set(words):
        imported = {*re.findall(r"\w+", " ".join(words)), *sys.stdlib_module_names}  # cwd is first on `sys.path`
        with suppress(OSError):
            for name in sorted(os.listdir(cwd)):
                if name.removesuffix(".py") in imported:
                    yield name if name.endswith(".py") else f"{name}/__init__.py"


def shell_words(line: str) -> list[str]:
    return [re.sub(r"""["']""", "", word) for word in re.findall(_SHELL_WORD, line)]


def _all_words(line: str) -> list[str]:
    """The words of a shell command, and then those inside its quotes, which may be commands too."""
    words = shell_words(line)
    return [*words, *(inner for word in words if " " in word for inner in shell_words(word))]


def _inside(root: str, cwd: str, names: Iterable[str]) -> Iterator[str]:
    def resolved(word: str) -> str:
        return re.sub(_ROOT_VARIABLE, lambda _: root, word).strip("\"'")

    for name in names:
        path = os.path.normpath(os.path.join(root, resolved(cwd), resolved(name)))
        if within(path, root):
            yield os.path.relpath(path, root)
