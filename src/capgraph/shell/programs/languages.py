"""`sed`, `awk` and `jq`, whose little languages can read, write and run."""

import re

from capgraph.core.actions import HOLE, HOLES
from capgraph.shell.programs.invocation import Invocation, Readers
from capgraph.shell.programs.roles import apply
from capgraph.shell.words import NAME, NUMBER, known

BRACKETS = r"\[\^?\]?(?:\[:\w+:\]|(?!\[[:.=])[^\]\n])*+\]"
SED_ADDRESS = (
    rf"(?:\d+(?:~\d+)?|\$|[+~]\d+|/(?:{BRACKETS}|\\.|[^/\\\n\[])*+/[IM]*|\\([|#%,@])(?:(?!\1)[^\\\n\[]|\\.)*+\1)"
)
SED_SECOND_ADDRESS = SED_ADDRESS.replace(r"\1", r"\2")
SED_COMMAND = (
    rf"[\s;]*+(?:{SED_ADDRESS}(?:\s*,\s*{SED_SECOND_ADDRESS})?)?[\s!]*+"
    r"(?:(?P<line>[rRwWe])[ \t]*(?P<rest>.*)|(?P<change>[sy])(?P<mark>[^\\\n\[])|#.*|[aic](?:\\[\s\S]|.)*+"
    r"|[:btT][ \t]*[\w-]*+(?=[\s;}]|\Z)|[lqQ][ \t]*\d*|[{}=dDgGhHnNpPxzF]|\Z)"
)
MAX_AWK = 8000
AWK_TOKEN = r'"(?:\\.|[^"\\\n])*+"|#.*|[\w.]+|\|\||\+\+|--|>>|\\\n|\S|\n'
AWK_STRING = r'\s?\(?\s?"((?:[^"\\\n]|\\")*+)"\s*+'


def sed(call: Invocation) -> None:
    words = list(call.words[1:])
    for at in range(len(words) - 1):  # BSD takes the backup's suffix as a word of its own
        if words[at : at + 2] == ["-i", ""]:
            del words[at + 1]
    arguments = apply(call, call.program, words)
    call.plain = call.words[1:]
    scripts = arguments.values("-e", "--expression")
    if arguments.has("read"):
        call.nature = "other"
    elif not scripts:
        scripts = arguments.operands[:1]
    for suffix in arguments.values("in_place"):
        for word in arguments.subjects:
            call.write(HOLE if "*" in suffix or "/" in suffix else word + suffix)
    script = "\n".join(scripts).replace(NUMBER, "1")
    if not (_read_sed(call, script) and known(script)):
        call.unknown("its script is computed or not understood, and sed can write files and run commands")


def _read_sed(call: Invocation, script: str) -> bool:
    at = 0
    while at < len(script):
        if not (command := re.compile(SED_COMMAND).match(script, at)):
            return False
        at, letter, rest = command.end(), command["line"], command["rest"]
        if command["change"]:
            if not (change := re.compile(_change(command["change"], command["mark"])).match(script, at)):
                return False
            at, letter, rest = change.end(), "w" if change["file"] else None, change["file"]
            if "e" in change["flags"]:
                return False
        if letter == "e":
            call.start_script(rest or HOLES)
        elif letter:
            (call.read if letter in "rR" else call.write)(rest)
    return True


def _change(letter: str, mark: str) -> str:
    """The rest of `s/a/b/flags`. The delimiter has no meaning inside brackets, which `y` does not have."""
    mark = re.escape(mark)
    text = rf"(?:\\[\s\S]|[^{mark}\\])*+"
    pattern = rf"(?:{BRACKETS}|\\[\s\S]|[^{mark}\\\n\[])*+" if letter == "s" else text
    return rf"{pattern}{mark}{text}{mark}(?P<flags>[gpiImMe\d \t]*)(?:w[ \t]*(?P<file>.+))?"


def jq(call: Invocation) -> None:
    words = list(call.words[1:])
    for at in reversed(range(len(words) - 2)):  # `--arg` and `--argjson` take two values
        if words[at] in ("--arg", "--argjson") and HOLES not in words[at + 1] + words[at + 2]:
            words[at + 1 : at + 3] = []
    arguments = apply(call, call.program, words)
    call.plain = call.words[1:]
    if any(re.search(r'\b(?:import|include)\s*["#]', word) for word in arguments.operands):
        call.unknown("its filter loads other files", "read")
    for word in arguments.operands[:1]:
        call.variables += [name or None for name in re.findall(r'(?:\$ENV|(?<![\w."$-])env)\b(?:\.(\w+))?', word)]


def awk(call: Invocation) -> None:
    """An awk program that only prints needs no rule. For any other, record the literal files and commands in it."""
    arguments = apply(call, call.program, call.words[1:])
    sources = arguments.values("-e", "--source")
    source = "\n".join(sources if arguments.has("instead") else arguments.operands[:1])
    if arguments.has("read") or not known(source.replace(NUMBER, "")):
        call.nature = "other"
    call.variables += [name or None for name in re.findall(r'\bENVIRON\b(?:\["(\w+)"\])?', source)]
    if "inplace" in arguments.values("read"):
        for word in arguments.subjects:
            call.write(word, incidental=True)
    if len(source) > MAX_AWK:
        call.unknown("its program is too long to read")
        return
    code = _without_literals(source)
    redirects = re.search(r"\bprintf?\b[^;{}]*[>|]", re.sub(r"\([^()]*\)", "", code)) or "|" in code
    if not redirects and not re.search(r"system|getline|ARGV|SYMTAB|@", code):
        return
    call.nature = "other"
    runs = len(re.findall(r"system|\|", code))
    if runs:
        _awk_commands(call, source, runs)
    for path, more in re.findall(rf"getline[^<;|]*<(?:{AWK_STRING}([^\s);>}}]?))?", source):
        call.read(HOLE if more or not path else path)
    if "ARGV" in code or "SYMTAB" in code:
        call.read(HOLE)
    targets = re.findall(rf">{AWK_STRING}([^\s);}}]?)", source) if redirects and ">" in code else []
    for path, more in targets:
        call.write(path + NAME if more else path, incidental=True)
    if redirects and not targets and not runs:
        call.write(HOLE, incidental=True)


def _awk_commands(call: Invocation, source: str, count: int) -> None:
    """Start each command that is a literal string. A character after the string means that more is joined on."""
    commands = [
        *re.findall(rf"(?:system|\|&?){AWK_STRING}([^\s);}}]?)", source),
        *re.findall(rf"{AWK_STRING}()\|&?\s*getline", source),
    ]
    for command, more in commands:
        call.start_script(command.replace('\\"', '"') + (HOLES if more else ""))
    if count > len(commands):
        call.unknown("its program computes a command")


def _without_literals(source: str) -> str:
    """The program without its strings, patterns, comments and `||`. Unchanged if a `/` is ambiguous."""
    code: list[str] = []
    at, last = 0, ""
    while token := re.compile(AWK_TOKEN).search(source, at):
        text, at = token[0], token.end()
        if text == "/":
            pattern = re.compile(rf"(?:{BRACKETS}|\\.|[^/\\\n\[])*+/").match(source, at)
            unclear = last in (")", "++", "--", "$") or re.fullmatch(r"print|printf|return|else|do|in|case", last)
            if pattern and (unclear or "/" in pattern[0][:-1].replace("\\/", "")) and re.search('["#]', pattern[0]):
                return source
            if pattern and not unclear and not re.match(r'[\w."\]]', last):
                text, at = '""', pattern.end()
        last = text
        if text == "\n" and code[-1:] != [","]:
            text = ";"
        code.append("" if text[0] in '"#' or text == "||" else text)
    return " ".join(code)


READERS: Readers = {"sed": sed, "awk": awk, "jq": jq}
