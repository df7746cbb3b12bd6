import asyncio

from pydantic_ai import Agent, DeferredToolRequests

from capgraph import Policy, Session
from capgraph.integrations.pydantic_ai import CapgraphToolset


async def main() -> None:
    async with Session.from_project(".", policy=Policy(deny=["Read(.env)"])) as session:
        toolset = CapgraphToolset(await session.agent())
        agent = Agent("openai:gpt-5.4", toolsets=[toolset], output_type=[str, DeferredToolRequests])
        result = await agent.run("Summarise README.md in NOTES.md.")
        while isinstance(asked := result.output, DeferredToolRequests):
            yes = {c.tool_call_id: input(f"{c.tool_name} {c.args}? ") == "y" for c in asked.approvals}
            answers = asked.build_results(approvals=yes)
            result = await agent.run(message_history=result.all_messages(), deferred_tool_results=answers)
        print(result.output)


asyncio.run(main())
