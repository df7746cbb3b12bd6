"""The builtins that change the shell's state or evaluate their arguments. The others are in the table of programs."""

import re
from collections.abc import Callable
from functools import cache
from posixpath import join, normpath

from msgspec.structs import replace

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell.control_flow import ControlFlow
from capgraph.shell.expansion import Expander
from capgraph.shell.programs.entries import Program
from capgraph.shell.programs.invocation import Invocation
from capgraph.shell.programs.options import Arguments, without_dashes
from capgraph.shell.programs.roles import read_by_table
from capgraph.shell.programs.wrappers import script_file
from capgraph.shell.state import ANYTHING, PLAIN_SETTINGS, Flow, ShellContext, Value, union
from capgraph.shell.words import NUMBER, Listed, known, may_be_option, several, single, word_set

SETTINGS = (*PLAIN_SETTINGS, "functrace", "monitor", "notify", "allexport")
GLOB_SETTINGS = ("dotglob", "nullglob", "globstar", "nocaseglob")
IDLE_SETTINGS = ("inherit_errexit", "checkwinsize", "histappend")
LISTING_OPTIONS = {
    **dict.fromkeys(("hash", "compgen"), "-r -l -t -a -c -b"),
    **dict.fromkeys(("bind", "complete", "history"), ""),
    "jobs": "-r -l -p",
}


class BuiltinCall:
    """One call of a builtin. Each method returns a `Flow`, or None to go on with the expander's state."""

    def __init__(self, shell: ControlFlow, scope: Expander, call: Invocation, declared: dict[int, Value]) -> None:
        self.shell = shell
        self.scope = scope
        self.call = call
        self.declared = declared
        """The values of the arguments that are assignments, by position."""
        self.name, *self.words = call.words

    def arguments(self, valued: str = "") -> Arguments:
        """`valued` lists the options that take a value."""
        return Arguments(_taking(valued), self.words, ordered=True)

    def run(self) -> Flow | None:
        if self.name in ("break", "continue", "return", "exit", "shift") and len(self.words) > 1:
            self.scope.aborts.append(self.scope.state)  # too many arguments
        return BUILTINS[self.name](self)

    def cd(self) -> Flow:
        """Also `pushd` and `popd`. Unless the folder surely exists, `cd` may fail and leave the script in place."""
        self.call.nature = "reads"
        state, ledger = self.scope.state, self.shell.ledger
        arguments = self.arguments()
        target, stack = self._destination(arguments)
        self.call.read(target)
        places: list[str | None] = [*ledger.resolve(target or ".", state.cwd)[:1]] or [None]
        if places[0] and arguments.has("-P"):
            places = [ledger.workspace.files.real(places[0])]
        elif places[0] and ".." in target:  # bash tries the path as text first
            places.append(normpath(join(state.cwd or "/", target)))
        variables = {name: value for name, value in state.variables.items() if name != "PWD"}
        variables["OLDPWD"] = self.scope.lookup("PWD")
        moved = union([replace(state, cwd=place, variables=variables, folders=stack) for place in places])
        plain = target and known(target) and len(arguments.operands) < 2 and arguments.only("-L -P")
        is_there = plain and ledger.workspace.files.kind(join(state.cwd or "/", target, ".")) == "folder"
        return Flow(moved, () if is_there and not ledger.may_have_removed else [state])

    def _destination(self, arguments: Arguments) -> tuple[str, tuple[str | None, ...]]:
        """The folder to change to, and the stack of `pushd` afterwards."""
        target, stack = single((arguments.operands or self.scope.lookup("HOME"))[0]), self.scope.state.folders
        if target == "-":
            target = single(self.scope.lookup("OLDPWD")[0])
        if self.name == "cd":
            return target, stack
        if self.name == "pushd" and len(self.words) == 1 and not arguments.options and not target.startswith("+"):
            return target, (*stack, self.scope.state.cwd)
        if self.name == "pushd" or self.words:  # this rotates the stack
            return HOLE, (None,)
        if not stack:
            return "", ()
        return (stack[-1], stack[:-1]) if stack[-1] else (HOLE, stack[:-1] or (None,))

    def declare(self) -> None:
        letters = "".join(word for word in self.words if word.startswith(("-", "+")))
        names = [(at, word) for at, word in enumerate(self.words, 1) if not word.startswith(("-", "+"))]
        if not names or "p" in letters:
            self.call.nature = "other"  # it prints variables
            self.call.variables += [word if known(word) else None for _, word in names] or [None]
        elif "f" in letters.lower():
            return
        if letters.strip("-xraAgp"):
            self.call.unknown("it gives a variable an attribute that changes what assigning to it does")
        for at, word in names:
            self._declare(word, self.declared.get(at), letters)

    def _declare(self, word: str, value: Value | None, letters: str) -> None:
        name, equals, text = word.partition("=")
        if HOLES in word or not self.scope.check_name(name):
            self.call.unknown("it sets variables whose names are computed")
            return
        if (value is None or len(value) == 1) and (text[:1] == "(" or (text[:1] == HOLE and "a" in letters.lower())):
            self.scope.mark_unknown(text, "it may read a value as a list and expand that")
        whole = re.split(r"[\[+]", name)[0]
        local = self.name not in ("export", "readonly") and bool(self.shell.locals) and "g" not in letters
        if local:
            self.shell.locals[-1].add(whole)
        if whole != name or (local and not equals) or (self.name == "local" and not local):
            value = ANYTHING
        exports = self.name == "export" or "x" in letters
        if equals or value or whole in self.scope.state.variables:
            self.scope.assign(whole, value or ((text,) if equals else self.scope.lookup(whole)), export=exports)
        state = self.scope.state
        readonly = state.readonly | {whole} if self.name == "readonly" or "r" in letters else state.readonly
        exported = state.exported | {whole} if exports else state.exported
        self.scope.state = replace(state, readonly=readonly, exported=exported)

    def unset(self) -> Flow:
        arguments = self.arguments()
        for word in arguments.operands if not arguments.has("-f") else ():
            if word in ("PATH", "IFS", "HOME") or word in self.scope.state.variables or not word.isidentifier():
                self.scope.assign_named(word, ANYTHING if self.shell.locals or word == "IFS" else ("",))
        state = self.scope.state
        kept = {name: body for name, body in state.functions.items() if name not in arguments.operands}
        if not all(map(known, self.words)):
            self.call.unknown("what it unsets is computed")
        return Flow.either(union([state, replace(state, functions=kept)]))

    def set(self) -> None:
        words = list(self.words)
        self.call.nature = "wrapper" if words else "other"
        self.call.variables += [] if words else [None]
        while words and words[0].startswith(("-", "+")) and words[0] not in ("-", "--"):
            option = words.pop(0)
            setting = words.pop(0) if option.endswith("o") and words else "errexit"
            if not re.fullmatch(r"[-+][euxvCETmba]*o?", option) or setting not in SETTINGS:
                self.call.unknown("it changes how the shell reads commands")
            self.shell.ledger.traces |= "x" in option or setting == "xtrace"
            if "a" in option or setting == "allexport":
                self._switch("allexport", on=option[0] == "-")
        if words and may_be_option(words[0]):
            self.call.unknown("a computed word may change how the shell reads commands")
        if words and words != ["-"]:
            self.scope.state = self.scope.state.having("@", tuple(words[1:] if words[0] in ("-", "--") else words))

    def shopt(self) -> None:
        arguments = self.arguments()
        for name in arguments.operands if arguments.has("-s", "-u") or arguments.computed else ():
            if name in GLOB_SETTINGS and arguments.only("-s -u") and len(arguments.options) == 1:
                self._switch(name, on=arguments.has("-s"))
            elif name not in IDLE_SETTINGS:
                self.call.unknown("it changes how the shell reads commands")

    def _switch(self, option: str, *, on: bool) -> None:
        options = self.scope.state.options
        self.scope.state = replace(self.scope.state, options=options | {option} if on else options - {option})

    def shift(self) -> None:
        values, count = self.scope.lookup("@"), " ".join(self.words) or "1"
        sure = re.fullmatch("[0-9]", count) and int(count) <= len(values) and HOLES not in "".join(values)
        self.scope.state = self.scope.state.having("@", values[int(count) :] if sure else ANYTHING)

    def read(self) -> None:
        arguments = self.arguments("-a -d -i -n -N -p -t -u")
        whole_lines = arguments.only("-r -d") and arguments.values("-d") in ([], [""]) and len(arguments.operands) == 1
        trims_blanks = self.scope.lookup("IFS") in (("",), (" \t\n",), ("\n",))
        listed = isinstance(self.call.stdin, Listed) and whole_lines and trims_blanks
        for name in arguments.operands:
            self.scope.assign_named(name, (single(self.call.stdin or HOLE) if listed else HOLE,))
        self._fill(arguments.values("-a"), arguments)

    def mapfile(self) -> None:
        arguments = self.arguments("-d -n -O -s -u -c -C")
        for script in arguments.values("-C"):
            self.scope.scan(script, as_script=True)
            self.call.unknown("it runs a command on what it reads")
        if isinstance(self.call.stdin, Listed) and self.words[:-1] == ["-t"] and not arguments.computed:
            self.scope.assign_named(self.words[-1], (several(self.call.stdin),))
        else:
            self._fill(arguments.operands, arguments)

    def _fill(self, arrays: list[str], arguments: Arguments) -> None:
        """Forget the values of these arrays. A computed word may name one more array."""
        for name in [*arrays, HOLE] if arguments.computed else arrays:
            self.scope.assign_named(name, ANYTHING)

    def getopts(self) -> None:
        for name in self.words[1:2] if known("".join(self.words[:1])) else [HOLE]:
            self.scope.assign_named(name, (HOLE,))

    def printf(self) -> None:
        self.call.nature = "reads"
        arguments = self.arguments("-v")
        names = arguments.values("-v")
        if arguments.computed and (len(self.words) > 1 or HOLES in self.words[0]):  # may expand to `-v name`
            names.append(HOLE)
        if arguments.operands and re.search(r"%[-+ #0-9.]*n", arguments.operands[0]):
            names += arguments.operands[1:]
        for name in names:
            self.scope.assign_named(name, (HOLE,))
        if not names:
            read_by_table(self.call)

    def wait(self) -> None:
        for name in self.arguments("-p").values("-p"):
            self.scope.assign_named(name, (NUMBER,))

    def let(self) -> None:
        for word in self.words:
            self.scope.calculate(word)

    def test(self) -> None:
        """`-v` evaluates a subscript in the next word."""
        for before, word in zip(self.call.words, self.words, strict=False):
            if before == "-v" or (before == HOLE and "[" in word) or (before == HOLE == word[:1]):
                self.scope.check_name(word)
            elif HOLES in word and self.scope.tainted and not isinstance(word, Listed):
                self.call.unknown("an unquoted computed word may make it evaluate a subscript")

    def eval(self) -> Flow:
        script = " ".join(without_dashes(self.words))
        self.call.check_script(script)
        mark = len(self.scope.aborts)
        with self.shell.deeper():
            flow = self.shell.script(script, [self.scope.state], replace(self.call.context, prefix=()))
        return Flow(flow.succeeded, union(flow.failed, self.scope.aborts[mark:]))

    def source(self) -> None:
        if words := without_dashes(self.words):
            script_file(self.call, words)
        state = self.scope.state
        self.scope.state = state.forgetting(state.variables.keys() - {"IFS"})

    def trap(self) -> None:
        script, *signals = without_dashes(self.words) or [""]
        if script.startswith("-") or not (signals or HOLES in script):
            return
        self.call.check_script(script)
        context, state = ShellContext(cover=self.call.context.cover), self.scope.state
        self.shell.traps.append((script, context))
        self.shell.since_trap = union(self.shell.since_trap, [state])
        with self.shell.deeper():
            after = self.shell.script(script, [state], context).states
        if any(signal not in ("EXIT", "0") for signal in signals) and any(each != state for each in after):
            self.call.unknown("its trap may change the shell's state between any two commands")

    def alias(self) -> None:
        for word in self.words:
            if "=" in word or not known(word):
                self.scope.scan(f"{word.partition('=')[2]} {HOLES}", as_script=True)
                self.call.unknown("an alias changes what a name runs")

    def rebind(self) -> None:
        """Builtins that can run commands or redefine names. They are unknown unless they only list things."""
        arguments = Arguments(_taking(""), self.words)
        if self.name not in LISTING_OPTIONS or not arguments.only(LISTING_OPTIONS[self.name]):
            self.call.start(arguments.operands, covered=True)
            self.call.unknown(f"{self.name} can run commands or change what a name runs")

    def command(self) -> None:
        arguments = self.arguments()
        if arguments.has("-v", "-V"):
            self.call.nature = "reads"
        else:
            self.call.rest = arguments.operands

    def exec(self) -> None:
        arguments = self.arguments("-a")
        self.call.start(arguments.operands)
        self.shell.input_replaced |= not arguments.operands and self.call.stdin is not None
        if arguments.options:
            self.call.unknown("it starts a program under another name or environment")

    def jump(self) -> None:
        self.shell.jumps.append(self.scope.state)

    def exit(self) -> Flow | None:
        return Flow.either(()) if re.fullmatch("[0-9]*", " ".join(self.words)) else None


@cache
def _taking(valued: str) -> Program:
    return Program(text=valued)


BUILTINS: dict[str, Callable[[BuiltinCall], Flow | None]] = {
    **dict.fromkeys(("cd", "pushd", "popd"), BuiltinCall.cd),
    **dict.fromkeys(("export", "declare", "typeset", "local", "readonly"), BuiltinCall.declare),
    **dict.fromkeys(("mapfile", "readarray"), BuiltinCall.mapfile),
    **dict.fromkeys(("test", "["), BuiltinCall.test),
    **dict.fromkeys(("source", "."), BuiltinCall.source),
    **dict.fromkeys(("enable", "fc", *LISTING_OPTIONS), BuiltinCall.rebind),
    **dict.fromkeys(("command", "builtin"), BuiltinCall.command),
    **dict.fromkeys(("break", "continue", "return"), BuiltinCall.jump),
    **{
        name: getattr(BuiltinCall, name)
        for name in word_set("unset set shopt shift read getopts printf wait let eval trap alias exec exit")
    },
}
