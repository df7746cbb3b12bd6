"""Random bash scripts from a grammar. They run only the stand-ins p0 to p5, and touch only relative paths."""

PROGRAMS = [f"p{number}" for number in range(6)]
FILES = ["f1", "f2", "d/f3", ".h"]

WORDS = r"""
a¦b¦-x¦--k=v¦'a b'¦"c d"¦a\ b¦''¦""¦\;¦'$(p0 no)'¦"\$(p0 no)"¦a#b¦$'t\tu'¦{a,b}¦x{1..3}¦{a,b{c,d}}e¦{}¦f*¦d/*¦?1¦[fg]2
.*¦no*¦"f*"¦$v¦"$v"¦${v}¦$w¦"$w"¦a$v"$w"¦${v:-z}¦"${w:+y}"¦${v%b}¦"${v#?}"¦${w##*.}¦"$@"¦$1¦"$*"¦${#v}¦"${r[@]}"
${r[1]}¦${r[*]}¦$((1+2))¦"$PWD"¦a=b¦]¦!¦$¦"'"¦'"'¦if¦done¦~¦~/x¦"x$@y"¦$v*
""".strip().replace("\n", "¦").split("¦")  # fmt: skip
VALUES = ["a", "ab", "'x y'", "''", "f1", "'f*'", "p1", "'p2 q'", "a.b.c", "$w", '"$v"z', "d"]
NAMES = ["{p}", "{p}", "{p}", "{p}", "\\{p}", "'{p}'", '{p}""', "$'{p}'", "{{{p},z}}", "$c"]
WRAPPERS = ["command", "env", "env A=1", "timeout 9", "nice -n 1", "time", "!", "v=t", "eval", "2>&1", "xargs <f1"]
REDIRECTS = [">o1", ">>d/o2", "2>o3", "<f1", ">/dev/null", "&>o4", '>"o$v"', "<<<x", "<>o5", ">|o6", ">no/o7"]
STATE = [
    "v={value}", "w={value}", "v+={value}", "c={p}", "export v", "export w={value}", "unset v", "r=({word} {word})",
    "r+=(k)", "set -- {word} {word}", "shift", "cd d", "cd d/..", "cd missing", "read v <f1", "printf -v w %s k",
    "local v={value}", "declare w={value}", "readonly w", "IFS=b", "true", "false", "break", "continue", "return",
    "exit", ": ${{v:=q}}", "shopt -s dotglob", "shopt -s nullglob", "g {word}", "((n++))", "pushd d", "popd",
]  # fmt: skip
COMPOUNDS = [
    "{s}; {s}", "{s}\n{s}", "{s}; {s}; {s}", "{s} && {s}", "{s} || {s}", "{s} && {s} || {s}", "{s} | {s}", "{s} |& {s}",
    "{{ {s}; }} & wait", "( {s} )", "{{ {s}; }}", "{{ {s}; }} {redirect}", "if {s}; then {s}; fi",
    "if {s}; then {s}; elif {s}; then {s}; else {s}; fi", "for v in {word} {word}; do {s}; done",
    "for ((i = 0; i < 2; i++)); do {s}; done", "while read w; do {s}; done <f1", "until {s}; true; do :; done",
    "case {word} in a) {s};; f*|b) {s};& *) {s};; esac", "g() {{ {s}; }}; g {word}",
    "function h {{ {s}; }}; h; h {word}",
    "[[ -n {sub} ]] && {s}", "eval {quoted}", "bash -c {quoted} z {word}", "trap {quoted} EXIT", "{s} # {p} no\n:",
    "{{ {p} <<E\n {sub} \\$({p} no)\nE\n}}", "{{ {p} <<'E'; {p}\n$({p} no)\nE\n}}",
    "{{ {p} <<-A <<B\n\t{sub}\n\tA\nb\nB\n}}",
    "v={sub}", "{p} {sub}", "{p} \\\n {word}", "echo {word} | xargs {p}", "find d -name 'f*' -exec {p} {{}} \\;",
]  # fmt: skip
SUBSTITUTIONS = [
    "$( {s} )", '"$( {s} )"', "`{p} {word}`", '"`{p} b`"', "${{u:-$( {s} )}}", '"${{u:-`{p}`}}"', "${{PWD#$( {s} )}}",
    "$(( $({p}) + 0 ))", "$(echo {word})", "<( {s} )",
]  # fmt: skip
NOISE = [*"\\'\"`$(){};&|<#\n =!*", "\\\n", "$(", "${", "<<", "((", "]]"]


class Grammar:
    """A mapping for `str.format_map`, in which each look-up is a fresh random choice."""

    def __init__(self, random, depth):
        self.random = random
        self.depth = depth

    def __getitem__(self, symbol):
        choose = self.random.choice
        terminals = {"p": PROGRAMS, "word": WORDS, "value": VALUES, "redirect": REDIRECTS}
        if symbol in terminals:
            return choose(terminals[symbol])
        if symbol == "quoted":
            return "'" + self["s"].replace("'", "'\\''") + "'"
        below = Grammar(self.random, self.depth - 1)
        if symbol == "sub":
            return choose(SUBSTITUTIONS).format_map(below)
        if self.depth > 0 and self.random.random() < 0.75:
            return choose(COMPOUNDS).format_map(below)
        return (choose(STATE) if self.random.random() < 0.4 else self._simple()).format_map(below)

    def _simple(self):
        random = self.random
        wrapper = [random.choice(WRAPPERS)] * (random.random() < 0.2)
        redirect = ["{redirect}"] * (random.random() < 0.2)
        return " ".join([*wrapper, random.choice(NAMES), *["{word}"] * random.randrange(3), *redirect])


def script(random):
    return "v=ab w=c.d c=p5 r=(i 'j k'); set -- m; {s}\n{s}\n{p} $v \"$w\" f* >o8".format_map(Grammar(random, 3))


def damaged(random, text):
    """The text with a few characters put in or taken out, which is where a parser and bash come to disagree."""
    for _ in range(random.randint(1, 2)):
        at = random.randrange(len(text))
        text = text[:at] + (random.choice(NOISE) if random.random() < 0.7 else "") + text[at + random.randrange(2) :]
    return text
