"""A strict recursive-descent parser for bash. It either accounts for every character or raises `NotUnderstood`."""

import re
from collections.abc import Callable

from capgraph.shell import syntax
from capgraph.shell.lexer import Lexer
from capgraph.shell.syntax import Assignment, Block, Node, Redirect, Word

END = r"(?=[ \t\n;&|()]|[<>](?!\()|\\\n[ \t]|\Z)"
KEYWORD = re.compile(
    r"(?:if|then|elif|else|fi|while|until|for|select|do|done|case|esac|in|function|time|coproc|[{}!]|\[\[|\]\])" + END
)
REDIRECT = re.compile(r"([0-9]{1,9}|\{\w+\}|)(<<<|<<-?|<[>&]|>[>&|]|[<>](?!\())|()(&>>?)")
ASSIGNED = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(\+?=|\[)")
FUNCTION_NAME = r"[\w.:+@/-]+"
CLOSERS = frozenset({"then", "elif", "else", "fi", "do", "done", "esac", "}"})
DECLARERS = tuple((name,) for name in ("export", "declare", "typeset", "local", "readonly"))
ARGUMENTS: Word = (syntax.Parameter("@", quoted=True),)


def parse(source: str, depth: int = 0) -> Node:
    return BashParser(source, depth).script()


class BashParser(Lexer):
    def script(self, closer: str = "") -> Node:
        body = self._lines()
        if not (self.take(closer) if closer else self.at == len(self.source)):
            self.refuse()
        return body

    def _keyword(self) -> str:
        found = KEYWORD.match(self.source, self.at)
        return found[0] if found else ""

    def _accept(self, keyword: str) -> bool:
        self.blanks()
        return self._keyword() == keyword and self.take(keyword)

    def _until(self, keyword: str) -> Node:
        body = self._list()
        return body if self._accept(keyword) else self.refuse(f"`{keyword}` is missing")

    def _lines(self) -> Node:
        lines = [self._list(one_line=True)]
        while self.blanks() == "\n" and self.newlines() not in ("", ")"):
            lines.append(self._list(one_line=True))
        return lines[0] if len(lines) == 1 else syntax.Lines(tuple(lines))

    def _list(self, *, one_line: bool = False) -> Node:
        steps: list[Node] = []
        while not (one_line and steps and self.blanks() == "\n"):
            if self.newlines() in ("", ")", ";") or self._keyword() in CLOSERS:
                break
            step = self._chain()
            steps.append(syntax.Subshell(step) if (background := self.take("&")) else step)
            if self.source.startswith((";;", ";&"), self.at):
                break
            if not (background or self.take(";") or self.blanks() == "\n"):
                break
        return steps[0] if len(steps) == 1 else Block(tuple(steps))

    def _chain(self) -> Node:
        first, rest = self._pipeline(), []
        while (operator := self.source[self.at : self.at + 2]) in ("&&", "||"):
            self.at += 2
            self.newlines()
            rest.append((operator, self._pipeline()))
        return syntax.Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Node:
        negated = False
        while (keyword := self._keyword()) in ("!", "time"):
            if not self.match(r"!|time(?:[ \t]+-p(?=[ \t]))?+(?:[ \t]+--(?=[ \t]))?+(?![ \t]+-)"):
                break  # with other options, a plain `sh` runs the program named time
            self.blanks()
            negated ^= keyword == "!"
        stages = [self._command()]
        while self.blanks() == "|" and not self.source.startswith("||", self.at):
            self.at += 1
            if self.take("&"):
                stages[-1] = syntax.Redirected(stages[-1], (Redirect("2", ">&", ("1",)),))
            self.newlines()
            stages.append(self._command())
        body = stages[0] if len(stages) == 1 else syntax.Pipeline(tuple(stages))
        return syntax.Negation(body) if negated else body

    def _command(self) -> Node:
        opener = "(" if self.source.startswith("(", self.at) else self._keyword()
        if opener in ("", "time"):
            return self._simple()
        if opener not in COMPOUNDS:
            self.refuse()
        body: Node | None = self.arithmetic()
        if body is None:
            self.descend()
            self.take(opener)
            body = COMPOUNDS[opener](self)
            self.depth -= 1
        redirects = []
        while self.blanks() and (redirect := self._redirect()):
            redirects.append(redirect)
        return syntax.Redirected(body, tuple(redirects)) if redirects else body

    def _simple(self) -> Node:
        assignments: list[Assignment] = []
        words: list[Word | Assignment] = []
        redirects: list[Redirect] = []
        start = self.at
        while self.blanks():
            if redirect := self._redirect():
                redirects.append(redirect)
            elif (not words or words[0] in DECLARERS) and (assignment := self._assignment()):
                (words if words else assignments).append(assignment)
            elif word := self.word():
                words.append(word)
            else:
                break
        if self.source.startswith("(", self.at):
            self.at = start
            return self._function(parentheses=r"[ \t]*\([ \t]*\)")
        if not (assignments or words or redirects):
            self.refuse()
        return syntax.Simple(tuple(assignments), tuple(words), tuple(redirects))

    def _assignment(self) -> Assignment | None:
        if not (found := self.match(ASSIGNED)):
            return None
        name, operator = found.groups()
        index = None
        if operator == "[":
            index = self.text("]", "[")
            operator = (self.match(r"\+?=") or self.refuse())[0]
        if not self.take("("):
            return Assignment(name, self.word(), None, index, operator == "+=")
        items = []
        while self.newlines() != ")":
            items.append(self.word() or self.refuse())
        self.match(r"\)" + END) or self.refuse()
        return Assignment(name, (), tuple(items), index, operator == "+=")

    def _redirect(self) -> Redirect | None:
        if not (found := self.match(REDIRECT)):
            return None
        redirect = Redirect(found[1] or "", found[2] or found[4], ())
        self.blanks()
        if redirect.operator in ("<<", "<<-"):
            self.expect_document(redirect)
        elif redirect.operator.endswith("&") and self.take("-"):  # a token of its own: `>&-ls` runs ls
            redirect.target = ("-",)
        else:
            redirect.target = self.word() or self.refuse()
        return redirect

    def _function(self, parentheses: str = r"(?:[ \t]*\([ \t]*\))?") -> Node:
        self.blanks()
        name = (self.match(f"({FUNCTION_NAME}){parentheses}") or self.refuse("a `(` is out of place"))[1]
        if self.newlines() != "(" and self._keyword() not in COMPOUNDS.keys() - {"function"}:
            self.refuse()
        return syntax.FunctionDefinition(name, self._command())

    def _if(self) -> Node:
        branches = [(self._until("then"), self._list())]
        while self._accept("elif"):
            branches.append((self._until("then"), self._list()))
        otherwise = self._list() if self._accept("else") else None
        return syntax.If(tuple(branches), otherwise) if self._accept("fi") else self.refuse("`fi` is missing")

    def _while(self) -> Node:
        return syntax.While(self._until("do"), self._until("done"))

    def _for(self) -> Node:
        self.blanks()
        if header := self.arithmetic():
            return syntax.While(header, self._loop_body())
        name = (self.match(r"[A-Za-z_][A-Za-z0-9_]*" + END) or self.refuse())[0]
        self.newlines()
        if not self._accept("in"):
            return syntax.For(name, (ARGUMENTS,), self._loop_body())
        items = []
        while self.blanks() not in (";", "\n"):
            items.append(self.word() or self.refuse())
        return syntax.For(name, tuple(items), self._loop_body())

    def _loop_body(self) -> Node:
        self.blanks()
        self.take(";")
        self.newlines()
        return self._until("done") if self._accept("do") else self.refuse("`do` is missing")

    def _case(self) -> Node:
        self.blanks()
        subject = self.word() or self.refuse()
        self.newlines()
        if not self._accept("in"):
            self.refuse("`in` is missing")
        arms = []
        while self.newlines() and self._keyword() != "esac":
            arms.append((self._patterns(), self._list()))
            if not self.match(r";;&?|;&"):
                break
        return syntax.CaseStatement(subject, tuple(arms)) if self._accept("esac") else self.refuse("`esac` is missing")

    def _patterns(self) -> tuple[Word, ...]:
        self.take("(")
        patterns: list[Word] = []
        while not patterns or self.take("|"):
            self.blanks()
            patterns.append(self.word() or self.refuse())
            self.blanks()
        return tuple(patterns) if self.take(")") else self.refuse()

    def _test(self) -> Node:
        words: list[Word] = []
        while self.newlines() and not self._accept("]]"):
            if words and words[-1] == ("=~",):
                words.append(self._regular_expression())
            elif word := self.word():
                words.append(word)
            else:
                words.append(((self.match(r"&&|\|\||[()<>]") or self.refuse())[0],))
        return syntax.Test(tuple(words)) if self.source.endswith("]]", 0, self.at) else self.refuse("`]]` is missing")

    def _regular_expression(self) -> Word:
        """After `=~`, parentheses and `|` belong to the word, and so does anything inside the parentheses."""
        parts, unclosed = list(self.word()), 0
        while found := self.match(r"[()|; \t&<>]" if unclosed else r"[(|]"):
            unclosed += (found[0] == "(") - (found[0] == ")")
            parts += (found[0], *self.word())
        return tuple(parts) if parts and not unclosed else self.refuse()


COMPOUNDS: dict[str, Callable[[BashParser], Node]] = {
    "(": lambda parser: syntax.Subshell(parser.script(")")),
    "{": lambda parser: parser._until("}"),
    "[[": BashParser._test,
    "if": BashParser._if,
    "while": BashParser._while,
    "until": BashParser._while,
    "for": BashParser._for,
    "case": BashParser._case,
    "function": BashParser._function,
}
