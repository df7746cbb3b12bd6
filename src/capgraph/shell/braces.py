"""Brace expansion: `{a,b}` and `{1..3}`."""

import re

from capgraph.shell.syntax import MAX_DEPTH, NotUnderstood, Parameter, Part, PastLimit, Word
from capgraph.shell.values import NUMBER

MAX_WORDS = 1024
LONG_SEQUENCE = 64
SEQUENCE = r"(?:([-+]?\d{1,9})\.\.([-+]?\d{1,9})|([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z]))(?:\.\.[-+]?(\d{1,9}))?"


def expand_braces(word: Word) -> list[Word]:
    tokens: list[Part] = []
    for part in word:
        tokens += filter(None, re.split(r"([{},])", part)) if isinstance(part, str) else (part,)
    words = _expand(tuple(tokens), 0)
    return [word] if words == [tuple(tokens)] else [_joined(tokens) for tokens in words]


def _expand(tokens: Word, depth: int) -> list[Word]:
    if not (group := _first_group(tokens)):
        return [tokens]
    if depth == MAX_DEPTH:
        raise PastLimit(f"its braces nest deeper than the limit of {MAX_DEPTH} levels")
    start, end, choices = group
    tails = _expand(tokens[end + 1 :], depth + 1)
    words: list[Word] = []
    for choice in choices:
        for middle in _expand(choice, depth + 1):
            words += ((*tokens[:start], *middle, *tail) for tail in tails)
            if len(words) > MAX_WORDS or len(words) * len(tokens) > 64 * MAX_WORDS:
                raise NotUnderstood(f"its braces make more than {MAX_WORDS} words, or very long ones")
    return words


def _first_group(tokens: Word) -> tuple[int, int, list[Word]] | None:
    """Where the leftmost pair of braces that expands starts and ends, and its choices."""
    opened: list[list[int]] = []
    first: tuple[int, int, list[Word]] | None = None
    closed_plain = False
    for at, token in enumerate(tokens):
        if token == "{":
            opened.append([at])
        elif token == "," and opened:
            opened[-1].append(at)
        elif token == "}" and opened:
            cuts = [*opened.pop(), at]
            choices = [tokens[cuts[n] + 1 : cuts[n + 1]] for n in range(len(cuts) - 1)]
            choices = choices if len(choices) > 1 else _sequence(choices[0])
            closed_plain |= not choices
            if choices and (first is None or cuts[0] < first[0]):
                first = cuts[0], at, choices
        elif token == "}" and closed_plain:  # bash reads on past a `}` that has no comma before it: `{a}b,c}`
            raise NotUnderstood("its braces do not pair up")
    return first


def _sequence(inside: Word) -> list[Word]:
    if len(inside) != 1 or not isinstance(inside[0], str) or ".." not in inside[0]:
        return []
    if not (found := re.fullmatch(SEQUENCE, inside[0])):
        if re.fullmatch(r"(\w|[-+]?\d+)\.\.(\w|[-+]?\d+)(\.\..*)?", inside[0]):
            raise NotUnderstood(f"the sequence {{{inside[0]}}} is unusual")
        return []
    first, last = filter(None, found.groups()[:6])
    start, stop = (int(first), int(last)) if found[1] else (ord(first), ord(last))
    direction = 1 if start <= stop else -1
    codes = range(start, stop + direction, direction * (int(found[7] or 1) or 1))
    if not found[1]:
        return [(chr(code),) for code in codes]
    if len(codes) > LONG_SEQUENCE:
        return [(NUMBER,), (NUMBER,)]
    padded = any(re.match(r"-?0\d", end) for end in (first, last))
    width = max(len(first), len(last)) if padded else 0
    return [(str(code).zfill(width),) for code in codes]


def _joined(tokens: Word) -> Word:
    """Braces expand before anything else, so bash would read `{$a,b}c` as `$ac`."""
    parts: list[Part] = []
    for token in tokens:
        last = parts[-1] if parts else None
        open_name = isinstance(last, Parameter) and not (last.braced or last.quoted)
        if isinstance(token, str) and ("$" in token or (open_name and re.match(rf"[\w{NUMBER}]", token))):
            raise NotUnderstood("its braces put a variable's name together")
        if isinstance(token, str) and isinstance(last, str):
            parts[-1] = last + token
        else:
            parts.append(token)
    return tuple(parts)
