"""The expressions of `when` and `of`: CEL, or a Python function.

The CEL library is an extra, and is imported when the first expression is compiled. CEL has no recursion or I/O, and
matches regular expressions in linear time. The library stops at 10,000 iterations, which leaves only the size of a
value to bound here.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, cast
from unicodedata import is_normalized

from msgspec import json

from capgraph.core.diagnostics import MissingExtra, cause_of
from capgraph.core.facts import Principal
from capgraph.core.secrets import is_secret_name
from capgraph.core.tables import Expression
from capgraph.core.text import composed, elided, encodable, printable, redecoded
from capgraph.core.tools import Json
from capgraph.policy.rules.matcher import RuleError

if TYPE_CHECKING:
    from cel_expr_python import cel  # type: ignore[import-untyped]

VARIABLES = ("input", "principal", "agent", "labels")
Result = Literal["condition", "amount"]

_LONGEST = 2_000
_FEWEST_BATCHED = 8
_LARGEST_VALUE = 10**7
_LOOP = r"\.\s*(?:all|exists|exists_one|filter|map)\s*\([\s(]*(\w+)"
_INSERTS = r"""\.\s*(?:replace|join)\s*\((?:(?:"x*",\s*)?"(x*)"\)|\))?"""
"""Group 1 is the text that is put in, if the call spells it out."""
_STRING = r"""(?s:[rR](?P<raw>\"{3}|'{3}|["']).*?(?P=raw)|(?P<quote>\"{3}|'{3}|["'])(?:\\.|[^\\])*?(?P=quote))"""
_PATH = r"(?<![\w.])(?:input|principal|agent|labels)\b(?:\.\w+\b(?!\s*\())*"
_ANONYMOUS = Principal("")


class Failed(Exception):
    """The expression has no value for this call. The text says why."""


class Bindings:
    """The values of the variables for one call."""

    def __init__(self, input: Json, principal: Principal | None, agent: str, labels: Mapping[str, str]) -> None:
        self.input = input
        self.principal = principal or _ANONYMOUS
        self.agent = agent
        self.labels = frozenset(labels)

    @cached_property
    def plain(self) -> dict[str, Any]:
        who = {"name": self.principal.name, "groups": self.principal.groups, "claims": self.principal.claims}
        values = {"input": self.input, "principal": who, "agent": self.agent, "labels": sorted(self.labels)}
        return {name: _for_cel(value, redecoded) for name, value in values.items()}

    @cached_property
    def activation(self) -> "cel.Activation":
        return _environment(VARIABLES).Activation(self.plain)

    @cached_property
    def composed_activation(self) -> "cel.Activation":
        """The same object as `activation`, unless some text has another Unicode form."""
        if is_normalized("NFC", json.encode(self.plain).decode()):
            return self.activation
        return _environment(VARIABLES).Activation(_for_cel(self.plain, composed))

    def describe(self, path: str) -> str | None:
        """Such as `input.amount is 500`. None if nothing is there."""
        value: Any = self.plain
        for name in path.split("."):
            if not isinstance(value, dict) or name not in value:
                return None
            value = value[name]
        if isinstance(value, dict) or is_secret_name(path.rpartition(".")[2]):
            return None
        return f"{path} is {printable(json.encode(value).decode(), 80)}"


class Compiled:
    """An expression that is ready to evaluate."""

    text: str
    uses: frozenset[str]
    """The variables that it reads."""
    paths: tuple[str, ...] = ()
    """The values that it names, such as `input.amount`."""

    def value(self, bindings: Bindings) -> object:
        """Raises `Failed`."""
        raise NotImplementedError

    def holds(self, bindings: Bindings) -> bool:
        value = self.value(bindings)
        if not isinstance(value, bool):
            raise Failed(f"it gave {elided(repr(value), 60)}, not true or false")
        return value

    def evidence(self, bindings: Bindings) -> str:
        return ", ".join(filter(None, map(bindings.describe, self.paths)))


class _Cel(Compiled):
    def __init__(self, source: str, result: Result) -> None:
        self.source = source = redecoded(source)
        self.text = re.sub(rf"({_STRING})|\s+", lambda found: found[1] or " ", source.strip())
        if len(source) > _LONGEST:
            raise RuleError(f"an expression may have at most {_LONGEST:,} characters", "split it over several rules")
        code = re.sub(rf"({_STRING})|//[^\n]*", lambda found: f'"{"x" * len(found[1])}"' if found[1] else "", source)
        if _largest_value(code) > _LARGEST_VALUE:
            remedy = "split it over several rules, with fewer loops and uses of replace and join in each"
            raise RuleError(f"`{elided(self.text, 80)}` could build a value that exhausts memory", remedy)
        try:
            self._program = _environment(VARIABLES).compile(encodable(source))
            self._composed_program = self._program
            if composed(source) != source:
                self._composed_program = _environment(VARIABLES).compile(encodable(composed(source)))
        except ImportError:
            raise RuleError(str(MissingExtra("conditions", "CEL")), "or remove the expression") from None
        except RuntimeError as error:
            fault = re.sub(r"^.*?<input>:\d+:(\d+): | \(in container ''\)", "", str(error).partition("\n")[0])
            remedy = "write CEL over input, principal, agent and labels, such as input.amount > 100 && agent == 'x'"
            raise RuleError(f"`{elided(self.text, 80)}` does not compile: {fault}", remedy) from None
        wanted = ("BOOL", "DYN") if result == "condition" else ("INT", "UINT", "DOUBLE", "DYN")
        if (kind := self._program.return_type().name()) not in wanted:
            example = "input.amount > 100" if result == "condition" else "input.amount"
            raise RuleError(f"`{self.text}` gives {kind.lower()}, which is no {result}", f"write one such as {example}")
        self.paths = tuple(dict.fromkeys(re.findall(_PATH, code)))
        self.uses = frozenset(name for name in VARIABLES if name in source and self._needs(name))

    def _needs(self, variable: str) -> bool:
        try:
            _environment(tuple(name for name in VARIABLES if name != variable)).compile(encodable(self.source))
        except RuntimeError:
            return True
        return False

    def value(self, bindings: Bindings) -> object:
        """Unicode normalisation can make or break a match, so the expression fails if the two forms disagree."""
        value = _evaluate(self._program, bindings.activation)
        is_composed = self._composed_program is self._program and bindings.composed_activation is bindings.activation
        if not is_composed and value != _evaluate(self._composed_program, bindings.composed_activation):
            raise Failed("its result depends on the Unicode form of the text")
        return value


class _PythonFunction(Compiled):
    """A function's parameters name the variables that it needs. A lone parameter of another name gets the input."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from inspect import iscoroutinefunction, signature  # slow to import

        self._function = function
        self.text = f"{getattr(function, '__name__', type(function).__name__)}()"
        parameters = signature(function).parameters.values()
        needed = [each.name for each in parameters if each.name in VARIABLES or each.default is each.empty]
        self._given_input = len(needed) == 1 and needed[0] not in VARIABLES
        self.uses = frozenset(["input"] if self._given_input else needed)
        if iscoroutinefunction(function) or not self.uses <= set(VARIABLES):
            remedy = f"write a plain function whose parameters are among {', '.join(VARIABLES)}"
            raise RuleError(f"{self.text} cannot be used in a policy: {remedy}", remedy)

    def value(self, bindings: Bindings) -> object:
        from copy import deepcopy  # slow to import, and no file can hold a function

        given = {name: getattr(bindings, name) for name in self.uses}
        if "input" in given:
            given["input"] = deepcopy(given["input"])  # the value that is judged must be the value that runs
        try:
            return self._function(given["input"]) if self._given_input else self._function(**given)
        except Exception as error:
            raise Failed(f"{type(error).__name__}: {printable(cause_of(error), 120)}") from None


class ConditionBatch:
    """Many conditions as one CEL list, since most of an evaluation's cost is a fixed overhead."""

    def __init__(self, conditions: Sequence[Compiled | None]) -> None:
        self._members = [each for each in conditions if isinstance(each, _Cel) and each.source == composed(each.source)]
        self._program = None
        if len(self._members) >= _FEWEST_BATCHED:
            source = ",".join(f"({each.source}\n)" for each in self._members)  # a source may end in a comment
            with suppress(RuntimeError):  # too large
                self._program = _environment(VARIABLES).compile(encodable(f"[{source}]"))

    def unmet(self, bindings: Bindings) -> set[Compiled]:
        """The conditions known to be false. The caller evaluates the rest singly. Empty if the batch fails."""
        if self._program and bindings.composed_activation is bindings.activation:
            with suppress(Failed):
                values = cast("list[cel.Value]", _evaluate(self._program, bindings.activation))
                return {each for each, value in zip(self._members, values, strict=True) if value.value() is False}
        return set()


@lru_cache(maxsize=4096)
def compiled(expression: Expression, result: Result = "condition") -> Compiled:
    """Raises `RuleError`."""
    if isinstance(expression, str):
        return _Cel(expression, result)
    if not callable(expression):
        raise RuleError(f"{expression!r} is neither CEL nor a function", "give the expression as text")
    return _PythonFunction(expression)


def _largest_value(code: str) -> float:
    """How large a value could grow from the expression's own text. In `code`, each string holds only x's.

    A loop multiplies a value by the uses of its variable, and `replace` and `join` by the text that they put in.
    """
    size = float(max(map(len, re.findall('"x*"', code)), default=2))
    for name, loops in Counter(re.findall(_LOOP, code)).items():
        uses = len(re.findall(rf"\b{name}\b", code)) - loops
        size *= max(1, *((uses / nested) ** nested for nested in range(1, loops + 1)))
    inserted = [len(found[1] or "x") if found[0].endswith(")") else 0 for found in re.finditer(_INSERTS, code)]
    for length in sorted(inserted, reverse=True):
        size *= length or size
    return size


@cache
def _environment(variables: tuple[str, ...]) -> "cel.Env":
    from cel_expr_python import cel
    from cel_expr_python.ext import ext_strings  # type: ignore[import-untyped]

    table = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
    types = {"input": table, "principal": table, "agent": cel.Type.STRING, "labels": cel.Type.List(cel.Type.STRING)}
    return cel.NewEnv(variables={name: types[name] for name in variables}, extensions=[ext_strings.ExtStrings()])


def _evaluate(program: "cel.Expression", activation: "cel.Activation") -> object:
    try:
        result = program.eval(activation)
        value = result.value()
    except RuntimeError as error:
        raise Failed(_plain_fault(str(error))) from None
    if isinstance(value, str) and result.type().name() == "ERROR":
        raise Failed(_plain_fault(value))
    return value


def _for_cel(value: object, spelt: Callable[[str], str]) -> Any:
    """The value in a form that the library cannot misread.

    The library would cut a string at a NUL, refuse an input for one huge number, and let NaN pass every limit.
    """
    if isinstance(value, str):
        return encodable(spelt(value)).replace("\0", "\ufffd")
    if isinstance(value, Mapping):
        return {_for_cel(str(key), spelt): _for_cel(item, spelt) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_for_cel(item, spelt) for item in value]
    if isinstance(value, int) and abs(value) >= 2**63:
        return float(max(-(10**308), min(value, 10**308)))
    if isinstance(value, float) and math.isnan(value):
        return "NaN"
    return value if isinstance(value, int | float | None) else str(value)


def _plain_fault(message: str) -> str:
    if missing := re.search(r'Key not found in map : "(.*)"', message):
        return f"there is no field {printable(missing[1], 60)}"
    if mismatch := re.search(r"No matching overloads found : _?(.*?)_?\((.*)\)", message):
        return f"{mismatch[1]} does not apply to {mismatch[2].replace(', ', ' and ')}"
    return printable(re.sub(r"^[A-Z_]+: | \[[A-Z_]+\]$", "", message), 120)
