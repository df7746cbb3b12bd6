"""One way to drive each real framework against the mock model, so that every test runs on all three.

`await host.run(prompt)` and `await host.answer(True, False)` each give the calls that wait for approval.
`host.attach(agent)` puts another capgraph agent under the same conversation, as a new process would.
"""

import json

from tests.support.models import MockModel

MODEL = "gpt-4.1"
FORMAT = "openai-responses"


def mock_model(script=()):
    """Frameworks keep HTTP clients for the life of the process, and a connection must not outlive its event loop."""
    return MockModel(script, keep_alive=False)


def own_tool() -> str:
    """A tool of the framework's own."""
    return "the framework ran it"


class PydanticAI:
    def __init__(self, agent, model, own=()):
        self.url, self.own, self.history = model.url(FORMAT), own, None
        self.attach(agent)

    def attach(self, agent):
        from pydantic_ai import Agent, DeferredToolRequests
        from pydantic_ai.models.openai import OpenAIResponsesModel
        from pydantic_ai.providers.openai import OpenAIProvider

        from capgraph.integrations.pydantic_ai import CapgraphToolset

        model = OpenAIResponsesModel(MODEL, provider=OpenAIProvider(base_url=self.url, api_key="none"))
        toolsets = [CapgraphToolset(agent)]
        self.agent = Agent(model, tools=self.own, toolsets=toolsets, output_type=[str, DeferredToolRequests])

    async def run(self, prompt="Go.", **more):
        self.result = await self.agent.run(prompt, message_history=self.history, **more)
        self.history = self.result.all_messages()
        self.waiting = getattr(self.result.output, "approvals", [])
        return [(call.tool_name, call.args_as_dict()) for call in self.waiting]

    async def answer(self, *answers):
        from pydantic_ai import DeferredToolResults

        approvals = {call.tool_call_id: answer for call, answer in zip(self.waiting, answers, strict=True)}
        return await self.run(None, deferred_tool_results=DeferredToolResults(approvals=approvals))


class OpenAIAgents:
    def __init__(self, agent, model, own=()):
        self.url, self.own, self.result = model.url(FORMAT), own, None
        self.attach(agent)

    def attach(self, agent):
        from agents import OpenAIResponsesModel, function_tool
        from openai import AsyncOpenAI

        from capgraph.integrations.openai_agents import CapgraphAgent

        model = OpenAIResponsesModel(MODEL, AsyncOpenAI(base_url=self.url, api_key="none"))
        own = [function_tool(each, strict_mode=False) for each in self.own]
        self.agent = CapgraphAgent(name="test", model=model, tools=own, capgraph=agent)

    async def run(self, prompt="Go."):
        history = self.result.to_input_list() if self.result else []
        return await self.go([*history, {"role": "user", "content": prompt}])

    async def answer(self, *answers, **options):
        from agents import RunState

        state = await RunState.from_string(self.agent, self.result.to_state().to_string())
        for item, answer in zip(state.get_interruptions(), answers, strict=True):
            (state.approve if answer else state.reject)(item, **options)
        return await self.go(state)

    async def go(self, input):
        from agents import RunConfig, Runner

        config = RunConfig(tracing_disabled=True, tool_not_found_behavior="return_error_to_model")
        self.result = await Runner.run(self.agent, input, run_config=config)
        return [(item.name, json.loads(item.arguments)) for item in self.result.interruptions]


class LangChain:
    def __init__(self, agent, model, own=()):
        from langgraph.checkpoint.memory import InMemorySaver

        self.url, self.own, self.saver = model.url(FORMAT), own, InMemorySaver()
        self.attach(agent)

    def attach(self, agent, *others):
        from langchain.agents import create_agent
        from langchain_openai import ChatOpenAI

        from capgraph.integrations.langchain import CapgraphMiddleware

        model = ChatOpenAI(model=MODEL, base_url=self.url, api_key="none", use_responses_api=True)
        middleware = [*others, CapgraphMiddleware(agent)]
        self.agent = create_agent(model, self.own, middleware=middleware, checkpointer=self.saver)

    async def run(self, prompt="Go."):
        return await self.go({"messages": [prompt]})

    async def answer(self, *answers):
        from langgraph.types import Command

        decisions = [{"type": "approve" if answer else "reject"} for answer in answers]
        return await self.go(Command(resume={"decisions": decisions}))

    async def go(self, input):
        self.result = await self.agent.ainvoke(input, {"configurable": {"thread_id": "1"}})
        self.waiting = [each for stop in self.result.get("__interrupt__", ()) for each in stop.value["action_requests"]]
        return [(action["name"], action["args"]) for action in self.waiting]


HOSTS = (PydanticAI, OpenAIAgents, LangChain)

QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OTEL_SDK_DISABLED": "true",
}
"""With these in the environment, no framework sends anything anywhere but to the model."""
