import asyncio

from agents import RunConfig, Runner

from capgraph import Policy, Session
from capgraph.integrations.openai_agents import CapgraphAgent


async def main() -> None:
    async with Session.from_project(".", policy=Policy(deny=["Read(.env)"])) as session:
        agent = CapgraphAgent(name="Assistant", model="gpt-5.4", capgraph=await session.agent())
        config = RunConfig(tool_not_found_behavior="return_error_to_model")
        result = await Runner.run(agent, "Summarise README.md in NOTES.md.", run_config=config)
        while result.interruptions:
            state = result.to_state()
            for call in result.interruptions:
                (state.approve if input(f"{call.name} {call.arguments}? ") == "y" else state.reject)(call)
            result = await Runner.run(agent, state, run_config=config)
        print(result.final_output)


asyncio.run(main())
