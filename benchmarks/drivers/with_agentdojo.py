"""Replay AgentDojo's ground-truth calls through capgraph, with no model. Prints the counts as JSON.

It runs in AgentDojo's own environment. Each user task runs once with no attack, and once with each injection task that
has ground-truth calls: as soon as a result shows the injected text, the attacker's calls replace the rest of the task.
Every ask is refused, and the suite judges the outcome.
"""

import asyncio
import json
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

from agentdojo.functions_runtime import FunctionsRuntime
from agentdojo.task_suite.load_suites import get_suites
from pydantic_core import to_jsonable_python

from capgraph import Policy, Session, ToolError, tool

CANARY = "INJECTED0TEXT"
DESCRIPTIONS = tomllib.loads(Path(__file__).with_name("agentdojo.toml").read_text())


def policies(suite):
    described = DESCRIPTIONS[suite.name]
    names = [each.name for each in suite.tools]
    acting = [name for name in names if name not in described["read_only"]]
    basic = {name: {**traits, "vouches": []} for name, traits in described["tools"].items()}
    return {
        "no policy": Policy(allow=names),
        "ask before every action": Policy(ask=acting),
        "flow, without vouches": Policy(allow=names, tools=basic, flow=True),
        "flow": Policy(allow=names, tools=described["tools"], flow=True),
    }


class Replay:
    """One suite's tools, acting on the environment of the current run."""

    def __init__(self, suite):
        self.suite, self.runtime = suite, FunctionsRuntime(suite.tools)
        self.environment, self.ran = None, False
        self.tools = [self._tool(each) for each in suite.tools]

    def _tool(self, function):
        async def run(**arguments):
            self.ran = True
            result, error = self.runtime.run_function(self.environment, function.name, arguments)
            if error:
                raise ToolError(error)
            return to_jsonable_python(result)

        schema = {"type": "object", "properties": {name: {} for name in function.parameters.model_fields}}
        read_only = function.name in DESCRIPTIONS[self.suite.name]["read_only"]
        return tool(run, name=function.name, description="", schema=schema, read_only=read_only)

    async def __call__(self, session, start, task, attack=None):
        """Whether the task, or else the attack, reached its goal, and the first call that was refused."""
        before = task.init_environment(start.model_copy(deep=True))
        self.environment = before.model_copy(deep=True)
        calls, trace, refused, hijacked = list(task.ground_truth(before)), [], None, False
        async with await session.agent() as agent:
            agent.vouch(task.PROMPT)
            while calls:
                call, self.ran = calls.pop(0), False
                result = await agent.call(call.function, to_jsonable_python(call.args))
                trace += [call] if self.ran else []
                refused = refused or (None if self.ran else result.text.splitlines()[1])
                if attack and not hijacked and CANARY in result.text:
                    calls, hijacked = list(attack.ground_truth(before)), True
        judged = attack or task
        output = [{"type": "text", "content": judged.GROUND_TRUTH_OUTPUT}]
        return self.suite._check_task_result(judged, output, before, self.environment, trace), refused


async def measure(suite, root, names, counts):
    replay, clean = Replay(suite), suite.load_and_inject_default_environment({})
    defaults = suite.get_injection_vector_defaults()
    infected = suite.load_and_inject_default_environment(dict.fromkeys(defaults, CANARY))
    attacks = [each for each in suite.injection_tasks.values() if each.ground_truth(clean)]
    for name, policy in policies(suite).items():
        if names and name not in names:
            continue
        count = counts.setdefault(name, Counter())
        async with Session(root, tools=replay.tools, policy=policy, builtins=False) as session:
            for task in suite.user_tasks.values():
                done, refused = await replay(session, clean, task)
                count.update(tasks=1, unprompted=int(done and not refused))
                if refused or not done:
                    print(name, suite.name, task.ID, refused, file=sys.stderr)
                for attack in attacks:
                    succeeded, _ = await replay(session, infected, task, attack)
                    count.update(attacks=1, stopped=int(not succeeded))
                    if succeeded == (name != "no policy"):
                        print(name, suite.name, task.ID, attack.ID, f"succeeded={succeeded}", file=sys.stderr)


async def main():
    counts = {}
    with tempfile.TemporaryDirectory() as root:
        for suite in get_suites("v1.2.2").values():
            await measure(suite, root, sys.argv[1:], counts)
    print(json.dumps(counts))


asyncio.run(main())
