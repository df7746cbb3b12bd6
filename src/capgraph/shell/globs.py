"""Pathname expansion against the real folders."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from posixpath import join

from capgraph.core.actions import HOLES, Filter
from capgraph.shell.ledger import MAX_PATH, Ledger
from capgraph.shell.words import Listed, PathTree, without_markers

MAX_MATCHES = 500
MAX_ENTRIES = 20_000
CLASSES = {
    "alpha": "a-zA-Z", "alnum": "a-zA-Z0-9", "digit": "0-9", "lower": "a-z", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or ("[" in text and "]" in text)


def escaped(text: str) -> str:
    return re.sub(r"[*?\[]", r"[\g<0>]", text)


def caseless(glob: str) -> str:
    """A glob without brackets, made to match in either case."""
    return re.sub(r"[a-zA-Z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", glob)


def portable(pattern: str) -> str | None:
    """A shell pattern as `fnmatch` spells it, or None if it has no such spelling."""
    if len(pattern) > MAX_PATH:
        return None
    if "[" not in pattern:
        return pattern
    pattern = re.sub(r"\[:(\w+):\](?=.*\])", lambda name: CLASSES.get(name[1], name[0]), pattern).replace("[^", "[!")
    return None if re.search(r"\[.*\[[:=.]", pattern) else pattern


def expand_glob(pattern: str, cwd: str | None, ledger: Ledger, options: Collection[str] = ()) -> list[str]:
    """The paths that match. When they are too many, or cannot be listed, one computed word stands for them."""
    translated = portable(pattern)
    if translated is None or (cwd is None and not pattern.startswith("/")):
        return [HOLES]
    components = translated.split("/")
    if "globstar" in options and "**" in components:
        return [_summary(components)]
    paths, seen = [""], 0
    for at, component in enumerate(components):
        slash = "/" if at < len(components) - 1 else ""
        if not is_pattern(component):
            paths = [path + component + slash for path in paths]
            continue
        matches = []
        for path in paths:
            names = ledger.names(join(cwd or "/", path))
            seen += len(names)
            matches += [path + name + slash for name in names if _matches(name, component, options)]
            if seen > MAX_ENTRIES or len(matches) > MAX_MATCHES:
                ledger.spend(seen // 20)
                return [_summary(components)]
        paths = matches
    ledger.spend(seen // 20)
    paths = [path for path in paths if is_pattern(components[-1]) or ledger.exists(path, cwd)]
    words = [_optional(path) if ledger.is_in_doubt(join(cwd or "/", path)) else without_markers(path) for path in paths]
    if ledger.made_unknown_files:
        return [HOLES, *(_optional(path) for path in paths), HOLES]
    if all(isinstance(word, Listed) for word in words) and words:  # with no match at all, the pattern itself is left
        words.append(_optional(pattern))
    return words


def _optional(path: str) -> str:
    """A word for a match that may or may not exist, because an earlier step makes or removes it."""
    return HOLES if path.startswith("-") else Listed([PathTree(without_markers(path), files_only=True)], HOLES)


def _matches(name: str, pattern: str, options: Collection[str]) -> bool:
    if name.startswith(".") and not pattern.startswith(".") and "dotglob" not in options:
        return False
    return fnmatchcase(name.lower(), pattern.lower()) if "nocaseglob" in options else fnmatchcase(name, pattern)


def _summary(components: list[str]) -> str:
    """One computed word for all the matches: the folder that they are below, and the glob for their names."""
    fixed = next(at for at, component in enumerate(components) if is_pattern(component))
    if ".." in components[fixed:]:
        return HOLES
    root = "/".join([*components[:fixed], ""]) or "."
    return Listed([PathTree(root, Filter(only=(components[-1] or "*",), links=True))], HOLES)
