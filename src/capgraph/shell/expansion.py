"""Word expansion, as far as it can be done before the command runs."""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell import syntax
from capgraph.shell.globs import escaped, expand_glob, is_pattern
from capgraph.shell.state import ANYTHING, Value
from capgraph.shell.syntax import MAX_DEPTH, Assignment, NotUnderstood, Parameter, Part, PastLimit, Quoted, Word
from capgraph.shell.variables import Scope
from capgraph.shell.words import NUMBER, Listed, Pipe, known, several, single

LIVE = re.compile(r"[{~*?\[]")
Piece = tuple[str, bool]
"""Some of a field's text, and whether it is quoted."""
TRIMS: dict[str, Callable[[str], Iterable[tuple[str, str]]]] = {
    "#": lambda text: ((text[:cut], text[cut:]) for cut in range(len(text) + 1)),
    "##": lambda text: ((text[:cut], text[cut:]) for cut in range(len(text), -1, -1)),
    "%": lambda text: ((text[cut:], text[:cut]) for cut in range(len(text), -1, -1)),
    "%%": lambda text: ((text[cut:], text[:cut]) for cut in range(len(text) + 1)),
}
"""For each trimming operator, the candidate pairs of removed and remaining text, in the order that bash tries them."""


class Expander(Scope):
    """Expands the words of one command. Expansion can assign, so `state` may change along the way."""

    def fields(self, words: Iterable[Word]) -> list[str]:
        fields: list[str] = []
        for word in words:
            if len(word) == 1 and isinstance(word[0], str) and not LIVE.search(word[0]):
                fields.append(word[0])
                continue
            has_braces = any(isinstance(part, str) and "{" in part for part in word)
            for choice in _expand_braces(word) if has_braces else (word,):
                for pieces in self._split(self._tilde(choice)):
                    self.ledger.spend(1)
                    fields += self._glob(pieces)
        return fields

    def note_presence_tests(self, words: Sequence[object], *, splits: bool) -> None:
        """Mark the variables that `-n` or `-z` only tests. If the test `splits` a value, an error may print it."""
        for option, word in pairwise(() if self.ledger.traces else words):
            if option in (("-n",), ("-z",)) and isinstance(word, tuple):
                self.only_tested += (
                    part for part in word if isinstance(part, Parameter) and (part.quoted or not splits)
                )

    def text(self, word: Word) -> str:
        """A word where the shell neither splits nor globs."""
        texts = [_one(self._values(part)) for part in word]
        self.ledger.spend(sum(map(len, texts)) // 256)
        return texts[0] if len(texts) == 1 else "".join(texts)

    def path(self, word: Word) -> str:
        return self.text(self._tilde(word))

    def assignment(self, assignment: Assignment) -> Value:
        """The value that the variable will have."""
        old = self.state.variables.get(assignment.name, ANYTHING if assignment.appends else ())
        if assignment.items is not None:
            keyed = [item for item in assignment.items if isinstance(item[0], str) and item[0].startswith("[")]
            for item in keyed:
                self.calculate(self.text(item).rpartition("]=")[0])
            items = tuple(self.fields(assignment.items))
            if keyed:
                return ANYTHING
            return old + items if assignment.appends else items
        text = self.path(assignment.value)
        if assignment.index is not None:
            self.aborts.append(self.state)
            self.calculate(self.text(assignment.index))
            return ANYTHING
        if any(isinstance(part, str) and ":~" in part for part in assignment.value):
            text = HOLE
        if old and HOLES in old[0]:
            return (HOLE if assignment.appends else text, HOLES)
        return (old[0] + text if assignment.appends and old else text, *old[1:])

    def _tilde(self, word: Word) -> Word:
        first = word[0] if word else None
        if not isinstance(first, str) or "~" not in first:
            return word
        found = re.fullmatch(r"(?s)(\w+=)?~([^/:]*)(.*)", first)
        if not found or (not found[3] and len(word) > 1):
            return word
        name = {"": "HOME", "+": "PWD", "-": "OLDPWD"}.get(found[2])
        return (found[1] or "", Quoted(_one(self.lookup(name)[:1]) if name else HOLE), found[3], *word[1:])

    def _split(self, word: Word) -> list[list[Piece]]:
        fields: list[list[Piece]] = [[]]
        for part in word:
            splits = isinstance(part, Parameter | syntax.Substitution) and not part.quoted
            for position, value in enumerate(self._values(part)):
                self.ledger.spend(len(value) // 256)
                inherited = isinstance(part, Parameter) and not part.operator and self.is_inherited(part.name)
                self.tainted |= not (inherited or known(value))
                if position:
                    fields.append([])
                if not splits:
                    fields[-1].append((value, not isinstance(part, str)))
                    continue
                for count, chunk in enumerate(self._chunks(value)):
                    if count:
                        fields.append([])
                    if chunk:
                        fields[-1].append((chunk, False))
        return [pieces for pieces in fields if pieces]

    def _chunks(self, value: str) -> list[str]:
        odd_separators = self.lookup("IFS") not in ((" \t\n",), ("\n",))
        if (value and odd_separators) or ("\\" in value and is_pattern(value)):
            self.tainted = True
            return [HOLES]
        if isinstance(value, Listed):
            return [several(value)]
        return re.split(f"[{self.lookup('IFS')[0]}]+", several(value))

    def _glob(self, pieces: list[Piece]) -> list[str]:
        text = pieces[0][0] if len(pieces) == 1 else "".join(text for text, _ in pieces)
        live = "".join(text for text, quoted in pieces if not quoted)
        if not is_pattern(live):
            return [text]
        self.tainted = True
        quotes_in_brackets = "[" in live and any(quoted and re.search(r"[][*?!^-]", each) for each, quoted in pieces)
        if not known(text) or quotes_in_brackets:
            return [re.split(r"[*?\[]", text)[0] + HOLES]
        pattern = "".join(escaped(text) if quoted else text for text, quoted in pieces)
        matches = expand_glob(pattern, self.state.cwd, self.ledger, self.state.options)
        return matches or ([] if "nullglob" in self.state.options else [text])

    def _values(self, part: Part) -> Value:
        match part:
            case str():
                return (part,)
            case Quoted():
                return (part.text,)
            case Parameter():
                return self._parameter(part)
            case syntax.Arithmetic():
                self.calculate(self.text(part.expression))
                return (NUMBER,)
            case syntax.ProcessSubstitution():
                return (Pipe(self.substitute(part.body, self.state)),)
        output = self.substitute(part.body, self.state)
        return (output if isinstance(output, Listed) else output.rstrip("\n"),)

    def _parameter(self, parameter: Parameter) -> Value:
        name, operator = parameter.name, parameter.operator
        index = None if parameter.index is None else self.text(parameter.index)
        selector = name if name in ("@", "*") else index
        values = self._select(name, selector)
        shows_value = not parameter.prefix and operator not in ("+", ":+")  # not just its length or presence
        if shows_value and not any(parameter is tested for tested in self.only_tested):
            self.note_read(name)
        operand = self.text(parameter.operand)
        if operator in (":", "@", "=", ":=") or (parameter.prefix and operator):
            self.aborts.append(self.state)
        if operator == ":":
            self.calculate(operand)
        if parameter.prefix == "#":
            return (NUMBER,)
        if (parameter.prefix == "!" and index not in ("@", "*")) or (operator, operand) == ("@", "P"):
            self.mark_unknown(_one(values), f"${{{parameter.prefix}{name}}} evaluates a variable's value")
        if operator in ("=", ":=") and not (known(_one(values)) and _one(values)):
            self.assign(name, ANYTHING)
        if parameter.prefix or operator:
            plain = not parameter.prefix and selector not in ("@", "*")
            if plain and known(values[0]) and known(operand) and len(values[0]) < 512:
                return (_operate(parameter, values[0], operand),)
            return ANYTHING if selector == "@" or _spreads(parameter.operand) else (HOLE,)
        if selector == "*" and parameter.quoted:
            return (HOLE if "IFS" in self.state.variables else _one(values),)
        return values

    def _select(self, name: str, selector: str | None) -> Value:
        if selector in ("@", "*"):
            return self.lookup("@" if name == "*" else name)
        if name.isdigit() and int(name[:9]):
            name, selector = "@", str(int(name[:9]) - 1)
        if selector is not None and not re.fullmatch(r"0|[1-9][0-9]{0,8}", selector):
            self.calculate(selector)
            return (HOLE,)
        position = int(selector or 0)
        values = self.lookup(name)[: position + 1]
        if any(HOLES in value for value in values):
            return (single(values[0]) if len(self.lookup(name)) == 1 and isinstance(values[0], Listed) else HOLE,)
        return values[position:] or ("",)


def as_written(word: Word) -> str:
    """The word without its quotes, and with nothing expanded."""
    return "".join(map(_written, word))


def _written(part: Part) -> str:
    if isinstance(part, Parameter) and not (part.prefix or part.operator or part.index):
        return f"${{{part.name}}}" if part.braced else f"${part.name}"
    if isinstance(part, Quoted):
        return part.text
    return part if isinstance(part, str) else HOLES


def _one(values: Value) -> str:
    return single(values[0] if len(values) == 1 else " ".join(values))


def _is_literal(word: Word) -> bool:
    return all(isinstance(part, str | Quoted) for part in word)


def _spreads(word: Word) -> bool:
    """Whether a quoted word might still become several, as `"${x:-$@}"` does."""
    return any(isinstance(part, Parameter) and (part.name == "@" or part.braced) for part in word)


def _operate(parameter: Parameter, value: str, operand: str) -> str:
    """`${name OPERATOR operand}` where both are known."""
    operator = parameter.operator
    if operator in (":-", "-", ":=", "=", ":?", "?") and value:
        return value
    if _spreads(parameter.operand):
        return HOLES
    if not re.fullmatch(r"[\w./*?:@+=,-]*", operand):
        return HOLE
    if is_pattern(operand) and not parameter.bare:
        return HOLE
    if operator in (":-", ":+"):
        return operand if bool(value) == (operator == ":+") else ""
    if operator in TRIMS:
        return next((rest for cut, rest in TRIMS[operator](value) if fnmatchcase(cut, operand)), value)
    old, _, new = operand.partition("/")
    if operator in ("/", "//") and old and parameter.bare and not is_pattern(old) and _is_literal(parameter.operand):
        return value.replace(old, new, 1 if operator == "/" else -1)
    return HOLE


# Brace expansion: `{a,b}` and `{1..3}`

MAX_WORDS = 1024
LONG_SEQUENCE = 64
SEQUENCE = r"(?:([-+]?\d{1,9})\.\.([-+]?\d{1,9})|([a-z])\.\.([a-z])|([A-Z])\.\.([A-Z]))(?:\.\.[-+]?(\d{1,9}))?"


def _expand_braces(word: Word) -> list[Word]:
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
