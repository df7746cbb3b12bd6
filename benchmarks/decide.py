"""How fast everyday shell commands are analysed and decided under 1,000 rules, against spawning `true`."""

import shutil
import subprocess
from functools import partial
from statistics import median

from benchmarks.measure import Row, finish, in_turn, milliseconds, need, new_folder
from capgraph import Policy, Session
from tests.support.shell import CASES, furnish

ROUNDS = 15
EVERYDAY = [case["command"] for case in CASES["cases"] if case["expect"] == ["allow"]]
SHAPES = [
    ("allow", "Bash(tool{n} run *)"),
    ("allow", "Bash(npm run task{n}:*)"),
    ("allow", "Bash(git verb{n} *)"),
    ("allow", "Bash(make target{n})"),
    ("allow", "Edit(./generated{n}/**)"),
    ("ask", "Bash(deploy{n} * production)"),
    ("deny", "Bash(git danger{n} --force *)"),
    ("deny", "Bash(program{n} *)"),
    ("deny", "Read(./private{n}/**)"),
    ("deny", "Edit(./frozen{n}.yaml)"),
]


def many_rules(count):
    """The policy that the cases were labelled under, padded to this many rules."""
    rules = {verdict: list(texts) for verdict, texts in CASES["policies"]["narrow"].items()}
    for n in range(count - sum(map(len, rules.values()))):
        verdict, shape = SHAPES[n % len(SHAPES)]
        rules[verdict].append(shape.format(n=n))
    return rules


def commit_everything(root):
    """Only in a real repository does a verdict ask git which files a command would print."""
    shutil.rmtree(f"{root}/.git")
    author = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Start"]):
        finish([need("git"), *command], cwd=root)


async def rows():
    spawning = partial(milliseconds, subprocess.run, [need("true")])
    root = furnish(new_folder()).root
    commit_everything(root)
    async with Session(root, policy=Policy(**many_rules(1_000))) as session:
        agent = await session.agent()
        refused = [command for command in EVERYDAY if agent.check("Bash", command).verdict != "allow"]
        assert not refused, refused
        pairs = [in_turn(ROUNDS, partial(milliseconds, agent.check, "Bash", text), spawning) for text in EVERYDAY]
    deciding, spawn = [pair[0] * 1e3 for pair in pairs], median(pair[1] * 1e3 for pair in pairs)
    yield Row("Deciding the median command, 1,000 rules", "µs", median(deciding), "spawning `true`", spawn, at_most=1)
    yield Row(f"Deciding the slowest of the {len(EVERYDAY)}", "µs", max(deciding), "spawning `true`", spawn)
