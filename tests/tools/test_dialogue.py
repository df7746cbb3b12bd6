from types import SimpleNamespace

import pytest

from capgraph import ToolResult
from capgraph.core.agents import Launch
from capgraph.core.ports import Approval, Question


class Person:
    def __init__(self, approval=None):
        self.approval, self.heard = approval, []

    async def answer(self, question):
        self.heard.append(question)
        return "Blue"

    async def review_plan(self, plan):
        self.heard.append(plan)
        return self.approval


async def test_the_todo_list_is_replaced(bench):
    todos = [{"content": "Read", "status": "completed"}, {"content": "Fix", "status": "in_progress"}]
    assert await bench.text("TodoWrite", todos=todos) == "[x] Read\n[>] Fix"
    await bench.text("TodoWrite", todos=todos[1:])
    assert list(bench.facts.todos) == todos[1:]


@pytest.mark.spec("R26")
async def test_questions_reach_the_user_but_never_from_the_background(bench):
    questions = [{"question": "Colour?", "options": [{"label": "Blue", "description": "calm"}], "multiSelect": True}]
    assert "nobody to ask" in await bench.error("AskUserQuestion", questions=questions)
    bench.user = Person()
    assert await bench.text("AskUserQuestion", questions=questions) == "Q: Colour?\nA: Blue"
    bench.launch = Launch("background")
    await bench.error("AskUserQuestion", questions=questions)
    assert bench.user.heard == [Question("Colour?", (("Blue", "calm"),), True)]


async def test_only_approval_ends_plan_mode(bench):
    bench.user = Person(Approval(False, message="Add tests."))
    assert "not in plan mode" in await bench.error("ExitPlanMode", plan="Do it")
    await bench.text("EnterPlanMode")
    bench.launch = Launch(mode="plan")
    assert "Add tests." in await bench.error("ExitPlanMode", plan="Do it")
    assert bench.modes == ["plan"]
    bench.user = Person(Approval(True))
    await bench.text("ExitPlanMode", plan="Do it, with tests")
    assert bench.modes == ["plan", None]


@pytest.mark.spec("R19", "R26")
@pytest.mark.parametrize("role", ["main", "subagent", "background", "teammate", "fork"])
async def test_without_a_user_of_its_own_an_agent_hands_the_plan_back(bench, role):
    bench.user = None if role == "main" else Person(Approval(True))
    bench.launch = Launch(role)
    await bench.error("EnterPlanMode")
    bench.launch = Launch(role, "plan")
    assert (await bench.text("ExitPlanMode", plan="1. Look")).endswith("1. Look")
    assert not bench.modes


async def test_null_stands_for_a_field_left_out(bench):
    async def output(task_id, wait):
        return ToolResult.of(f"{task_id} after {wait:g} s")

    bench.tasks = SimpleNamespace(output=output)
    assert await bench.text("TaskOutput", task_id="t1", block=None, timeout=None) == "t1 after 30 s"
