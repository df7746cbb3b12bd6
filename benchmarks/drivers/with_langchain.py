"""langchain's `create_agent`. It defers by `dispatch`, the fastest of its three ways."""

import asyncio

import job
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import StructuredTool


async def main(url, definitions, deferred):
    tools = [
        StructuredTool(name=name, description=description, args_schema=schema, coroutine=job.work)
        for name, description, schema in definitions
    ]
    middleware = []
    if deferred:
        from langchain.agents.middleware.tool_search import ToolSearchMiddleware

        middleware = [ToolSearchMiddleware(searchable_tools=[tool.name for tool in tools[1:]], loading="dispatch")]
    model = ChatAnthropic(model="claude-opus-5", base_url=url, api_key="mock", max_tokens=1024)
    agent = create_agent(model, tools, system_prompt="Be brief.", middleware=middleware)
    await agent.ainvoke({"messages": [{"role": "user", "content": "Go."}]}, {"recursion_limit": job.MAX_TURNS})
    print(len(job.calls))


asyncio.run(main(*job.arguments()))
