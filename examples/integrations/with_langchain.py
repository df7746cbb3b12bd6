import asyncio

from langchain.agents import create_agent
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from capgraph import Policy, Session
from capgraph.integrations.langchain import CapgraphMiddleware


async def main() -> None:
    async with Session.from_project(".", policy=Policy(deny=["Read(.env)"])) as session:
        middleware = CapgraphMiddleware(await session.agent())
        agent = create_agent("openai:gpt-5.4", middleware=[middleware], checkpointer=InMemorySaver())
        thread = {"configurable": {"thread_id": "1"}}
        result = await agent.ainvoke({"messages": ["Summarise README.md in NOTES.md."]}, thread)
        while "__interrupt__" in result:
            calls = result["__interrupt__"][0].value["action_requests"]
            decisions = [{"type": "approve" if input(f"{c['name']} {c['args']}? ") == "y" else "reject"} for c in calls]
            result = await agent.ainvoke(Command(resume={"decisions": decisions}), thread)
        print(result["messages"][-1].text)


asyncio.run(main())
