"""How right and how fast shell commands are decided: `python benchmarks/decide.py`.

The score is on the 120 model-labelled cases in tests/shell/cases.json. The time is that of analysing and deciding each
everyday case under 1,000 rules, against spawning `true` in the same run.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from capgraph.policy.policy import Policy
from tests.support.shell import CASES, POLICIES, decision, furnish

RULES = 1000
REPEATS = 30
EVERYDAY = [case for case in CASES["cases"] if case["expect"] == ["allow"]]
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


def score(workspace):
    verdicts = [(case, decision(case["command"], POLICIES[case["policy"]], workspace)) for case in CASES["cases"]]
    wrong = [(case, decided) for case, decided in verdicts if decided.verdict not in case["expect"]]
    for case, decided in wrong:
        print(f"  {case['id']}: {decided}")
    print(f"as wanted          {len(verdicts) - len(wrong)} of {len(verdicts)}")
    print(f"needless prompts   {sum(case in EVERYDAY for case, _ in wrong)} of {len(EVERYDAY)}")
    allowed = sum(decided.verdict == "allow" for _, decided in wrong)
    print(f"forbidden allowed  {allowed} of {len(verdicts) - len(EVERYDAY)}")


def large_policy():
    rules = {verdict: list(texts) for verdict, texts in CASES["policies"]["narrow"].items()}
    for n in range(RULES - sum(map(len, rules.values()))):
        verdict, shape = SHAPES[n % len(SHAPES)]
        rules[verdict].append(shape.format(n=n))
    return Policy(**rules)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def speed(workspace):
    policy, true = large_policy(), [shutil.which("true")]
    first = seconds(decision, "git diff | wc -l", policy, workspace)
    deciding, spawning = [], []
    for case in EVERYDAY:
        assert decision(case["command"], policy, workspace).verdict == "allow", case
        deciding.append(
            statistics.median(seconds(decision, case["command"], policy, workspace) for _ in range(REPEATS))
        )
        spawning += [seconds(subprocess.run, true) for _ in range(5)]
    median, spawn = statistics.median(deciding), statistics.median(spawning)
    print(f"decide, {RULES:,} rules  median {median * 1e6:.0f} µs, slowest {max(deciding) * 1e6:.0f} µs")
    print(f"first decision     {first * 1e3:.1f} ms, which builds the indexes")
    print(f"spawn true         median {spawn * 1e6:.0f} µs")
    print(f"ratio              {median / spawn:.2f} (target: under 1)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        workspace = furnish(folder)
        score(workspace)
        speed(workspace)
